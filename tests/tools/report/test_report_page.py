"""The page in Chromium, with the network off. Every test also fails on a console message or a request."""

import csv
import json
import re

import pytest

import maxtrn
from maxtrn.tools.report.results import Cell, Curve, Metric, Results, RunCard
from maxtrn.tools.report.writing import write_report
from reports import CONTROLS, KEYS, MARKUP, validation, worded, write_run
from servers import needs

pytestmark = pytest.mark.slow

QUIET = "gpu quic background-networking component-update sync"
LOSS = '[data-curve="loss"]'
BF16, FP8 = "PRECISION=BF16", "PRECISION=FP8"


@pytest.fixture(scope="module")
def browser():
    program = needs("chromium")
    from playwright.sync_api import sync_playwright

    flags = ["--no-first-run", *(f"--disable-{name}" for name in QUIET.split())]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=flags)


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    """The files of a passing and a failing validation."""
    return [write_report(validation(failing), tmp_path_factory.mktemp("page") / "page.html") for failing in (0, 1)]


@pytest.fixture
def visit(browser):
    contexts, noise = [], []

    def visit(path, width=1300, **options):
        contexts.append(browser.new_context(offline=True, viewport={"width": width, "height": 900}, **options))
        page = contexts[-1].new_page()
        page.set_default_timeout(120_000)
        page.on("console", lambda message: noise.append(message.text))
        page.on("pageerror", lambda error: noise.append(error.stack))
        page.on("request", lambda request: request.url == path.as_uri() or noise.append(request.url))
        page.goto(path.as_uri())
        page.noise = noise
        return page

    yield visit
    for context in contexts:
        context.close()
    assert not noise


def texts(page, selector):
    """Of the elements that can be seen."""
    script = "all => all.filter(it => it.checkVisibility()).map(it => it.innerText ?? it.textContent)"
    return [" ".join(text.split()) for text in page.locator(selector).evaluate_all(script)]


def steps(page):
    return [int(page.input_value(end)) for end in ("#from", "#to")]


def levels(page):
    return [float(label) for label in texts(page, f"{LOSS} .level")]


def download(page, button, frame=None):
    with page.expect_download() as started:
        (frame or page).locator(button).click()
    with open(started.value.path(), encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def upload(page, content, name="old.json"):
    page.set_input_files("#baseline-file", {"name": name, "mimeType": "application/json", "buffer": content})
    page.locator("#baseline-note", has_text=name).wait_for()
    return page.text_content("#baseline-note")


def drag(page, start, end):
    """Between two places in the chart of the loss, each given as shares of its width and height."""
    page.locator(f"{LOSS} > svg").scroll_into_view_if_needed()
    box = page.locator(f"{LOSS} > svg").bounding_box()
    for (across, down), press in ((start, page.mouse.down), (end, page.mouse.up)):
        page.mouse.move(box["x"] + across * box["width"], box["y"] + down * box["height"])
        press()


def test_the_verdict_comes_first_and_leads_to_each_cause(visit, pages):
    page = visit(pages[1].html)
    assert page.inner_text("main").split()[:2] == ["FAIL", "jaxmaxtext_distributed"]
    assert texts(page, ".counts dd") == ["11", "5", "3", "2"]
    assert texts(page, ".failures li")[:2] == [
        "n2 is slow It has 41% of the best speed.",
        f"training · {FP8} The loss is NaN at step 150.",
    ]
    assert texts(page, ".notice") == ["Ran on maxtrn in place of MaxText."]
    assert "an/image:1" in texts(page, "#card dd") and texts(page, "#nodes .badge") == ["SLOW", "PASS"]
    starts, lengths = (
        [float(it.get_attribute(name)[:-1]) for it in page.locator(".span rect").all()] for name in ("x", "width")
    )
    assert starts == pytest.approx([0, 2, 17.5, 65, 100], abs=1) and lengths[2] == pytest.approx(47.5, abs=1)
    assert texts(page, "#gates tbody tr") == [
        f"{BF16} PASS 1 of 1 PASS 2 of 2 PASS 1 of 1, 1 skipped PASS 1 of 1 RECORD 1",
        f"{FP8} FAIL 1 of 1 FAIL 1 of 2 FAIL 1 of 1, 1 skipped PASS 1 of 1 RECORD 1",
    ]
    assert texts(page, "#sweep .number")[:2] == ["3,400", "2,999.99"]
    assert "3,400 tokens/s needs ≥ 3,000 · margin +13%" in texts(page, "#cell-0 li")[0]

    assert not texts(page, "pre")
    page.click(".failures a >> text=training")
    assert [(log[:20], log[-14:]) for log in texts(page, "pre")] == [("training began on n1", "training ended")]
    page.click("#stage-4 .log > summary >> text=n2")
    page.click("#stage-2 > summary")
    assert [log[:17] for log in texts(page, "pre")] == ["smoke began on n1", *["training began on"] * 2]
    page.click("#cell-1 summary")
    assert "SKIP eval_loss missing The run has no evaluation." in texts(page, "#cell-1 li")
    for link in page.locator("nav a").all():
        link.click()
        assert 0 <= page.locator(link.get_attribute("href")).bounding_box()["y"] < 900
    assert texts(page, "#settings tbody tr") == ["train.precision bf16 fp8"]


def test_zoom(visit, pages):
    page = visit(pages[0].html)
    assert steps(page) == [1, 200] and max(levels(page)) == 10
    page.click("#zoom-in")
    assert steps(page) == [50, 151] and max(levels(page)) < 5
    assert all(50 <= int(label) <= 151 for label in texts(page, ".chart .step"))
    page.click("#zoom-out")
    assert steps(page) == [1, 200] and page.is_disabled("#zoom-out")
    drag(page, (0.55, 0.5), (0.99, 0.5))
    assert steps(page) == [pytest.approx(103, abs=6), 200]
    page.dblclick(f"{LOSS} > svg")
    assert steps(page) == [1, 200]
    drag(page, (0.5, 0.06), (0.5, 0.4))
    assert steps(page) == [1, 200] and min(levels(page)) >= 6
    page.click("#zoom-reset")
    assert min(levels(page)) == 2
    for end, step in (("#from", "20"), ("#to", "30")):
        page.fill(end, step)
        page.press(end, "Enter")
    assert steps(page) == [20, 30] and min(levels(page)) > 5


def test_metrics_runs_layout_scale_and_theme(visit, pages):
    page = visit(pages[0].html)
    titles = ["Loss", "Learning rate", "Gradient norm", "Throughput tokens/s", "Tokens so far", "Step time s"]
    assert texts(page, ".chart figcaption") == titles
    for name in ("Loss", "MFU", "Learning rate", "Loss"):
        page.click(f"#curve-choice >> text={name}")
    assert texts(page, ".chart figcaption") == [titles[0], *titles[2:], "MFU fraction of peak"]
    assert page.locator(".line.s0").count() == page.locator(".line.s1").count() == 6
    page.click(f"#legend >> text={BF16}")
    assert (page.locator(".line.s0").count(), page.locator(".line.s1").count()) == (0, 6)
    for columns in (1, 2, 3):
        page.select_option("#layout", str(columns))
        assert len({chart.bounding_box()["x"] for chart in page.locator(".chart").all()}) == columns

    def height_of(level):
        return page.locator(f"{LOSS} .level >> text=/^{level}$/").bounding_box()["y"]

    assert height_of(2) - height_of(4) == pytest.approx(height_of(8) - height_of(10), abs=1)
    page.check("#log")
    assert height_of(2) - height_of(4) == pytest.approx(height_of(4) - height_of(8), abs=1)

    def brightness():
        return int(re.findall(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])

    assert brightness() > 200
    page.emulate_media(color_scheme="dark")
    assert brightness() < 50
    page.click("#theme")
    assert brightness() > 200
    page.click("#theme")
    assert brightness() < 50 and page.inner_text("#theme") == "Light"


def test_nan_and_gaps_show_as_what_they_are_and_export_so(visit, pages):
    page, cells = visit(pages[1].html), validation(failing=True).cells
    assert texts(page, ".faults") == ["\xd7 NaN first at step 150", *[""] * 5]
    gapped, whole = (page.get_attribute(f'[data-curve="grad_norm"] .line.{it}', "d") for it in ("s1", "s0"))
    assert (gapped.count("M"), gapped.count("L"), whole.count("M"), whole.count("L")) == (2, 178, 1, 199)
    drag(page, (0.999, 0.5), (0.999, 0.5))
    assert texts(page, ".tip") == [f"Step 200 {BF16} {cells[0].curves['loss'].values[-1]:.6g} {FP8} NaN"]
    page.fill("#from", "70")
    page.press("#from", "Enter")
    header, *rows = download(page, "#export-curves")
    assert header == [
        "run",
        "step",
        "loss",
        "learning_rate",
        "grad_norm",
        "tokens_per_second",
        "tokens",
        "step_seconds",
    ]
    assert [(row[0], int(row[1])) for row in rows] == [(key, step) for key in KEYS for step in range(70, 201)]
    assert [float(row[2]) for row in rows[:131]] == cells[0].curves["loss"].values[69:]
    assert (rows[131][4], rows[-1][2]) == ("", "NaN")


def test_filters_sorting_and_the_results_as_csv(visit, pages):
    page = visit(pages[1].html)

    def shown():
        places = ("#gates tbody th", "#legend button", "#sweep .rows span:first-child", ".cards h2 > :first-child")
        (labels,) = {frozenset(texts(page, place)) for place in places}
        assert page.locator(f"{LOSS} .line").count() == len(labels) == int(page.inner_text("#matching"))
        return sorted(labels)

    page.fill("#search", "bf16 batch")
    assert shown() == [BF16]
    page.click(".failures a >> text=final_loss")
    assert shown() == [BF16, FP8]
    page.select_option(".dimension", label="BF16")
    assert shown() == [BF16]
    page.select_option("#failing", label="failing convergence")
    assert shown() == []
    page.select_option(".dimension", label="all")
    assert shown() == [FP8]
    page.select_option("#status", "FAIL")
    assert texts(page, "#results tbody th") == ["tokens_per_sec_per_gpu", "final_loss"]
    assert download(page, "#export-results")[1:] == [
        [
            KEYS[1],
            "tokens_per_sec_per_gpu",
            "FAIL",
            "2999.99",
            "tokens/s",
            "≥ 3,000",
            "throughput",
            "It is below the limit.",
        ],
        [KEYS[1], "final_loss", "FAIL", "NaN", "", "2 ± 10%", "convergence", ""],
    ]
    page.select_option("#status", "")
    for numbers in (["890.4", "2,999.99", "73,600"], ["73,600", "2,999.99", "890.4"]):
        page.click("#results .sort >> text=Actual")
        assert texts(page, "#results [data-value]")[:3] == numbers


def test_a_baseline_is_compared_and_a_wrong_file_is_explained(visit, pages):
    page, old = visit(pages[1].html), pages[0].results.read_text()
    assert upload(page, old.encode()) == "Against old.json: 2 worse, 0 changed, 0 better, 6 same."
    assert texts(page, "#baseline tbody tr")[:2] == [
        f"WORSE {FP8} tokens_per_sec_per_gpu 4,600 3,000 -34.8%",
        f"WORSE {FP8} final_loss 2.05 NaN",
    ]
    assert page.locator(f"{LOSS} .line.old").count() == 2
    page.fill("#tolerance", "35")
    assert "1 worse" in page.inner_text("#baseline-note")
    page.click("#baseline-clear")
    assert not (texts(page, "#baseline tr") or page.locator(".old").count() or page.inner_text("#baseline-note"))

    other = json.loads(old)
    other["cells"][1]["key"] = "another"
    other["cells"][0]["metrics"][1]["actual"] = 5000
    assert upload(page, json.dumps(other).encode("utf-16"), "wide.json") == (
        f"Against wide.json: 0 worse, 0 changed, 1 better, 3 same. Not in the baseline: {KEYS[1]}. "
        "Only in the baseline: another."
    )
    wrong = {
        "is not JSON": old[:99],
        "is not a results.json": "null",
        "is from a later release": json.dumps({**other, "version": 2}),
        "is damaged": json.dumps({**other, "cells": [{"key": "a", "curves": {"loss": {"steps": [1], "values": []}}}]}),
    }
    for index, (message, content) in enumerate(wrong.items()):
        assert upload(page, content.encode(), f"{index}.json").startswith(f"{index}.json {message}")
        assert not page.locator(".old").count()


def test_a_baseline_that_is_too_large_is_not_read(visit, tmp_path, monkeypatch):
    monkeypatch.setattr("maxtrn.tools.report.stored.MAX_BYTES", 2**20)
    page = visit(write_report(validation(), tmp_path / "page.html").html)
    assert upload(page, b" " * (2**20 + 1)).startswith("old.json is over 1 MiB")


def test_text_stays_text_in_the_page_a_baseline_and_the_csv(visit, tmp_path):
    text = f"=1+1;@A1 {MARKUP}{CONTROLS}"
    files = write_report(worded(text), tmp_path / "page.html")
    page, shown = visit(files.html), rf"=1+1;@A1 {MARKUP}\x00\x08\ud800\uffff\u202e"
    assert page.title() == f"FAIL · {shown} · maxtrn"
    assert {page.text_content(place) for place in ("h1", ".notice", "pre", "#card dd", "#results .prose")} == {shown}
    old = json.loads(files.results.read_text())
    old["cells"][0]["metrics"][0]["name"] = old["cells"][1]["key"] = MARKUP
    assert MARKUP in upload(page, json.dumps(old).encode(), "<b id=loose>.json")
    assert MARKUP in texts(page, "#baseline td")
    page.hover(".chart > svg")
    assert MARKUP in page.text_content(".tip") and not page.locator("#loose").count()
    curves, results = download(page, "#export-curves"), download(page, "#export-results")
    assert [row[1:] for row in curves[-2:]] == [["1", "-1.5"], ["2", "2"]]
    for field in (curves[0][2], curves[-1][0], *(results[1][column] for column in (0, 1, 4, 6, 7))):
        assert field.startswith(f"'=1+1;'@A1 {MARKUP}\\x00")


def test_the_policy_lets_no_other_script_run(visit, pages, tmp_path):
    added = "<script>document.title = 'ran'</script></main>"
    (tmp_path / "page.html").write_text(pages[0].html.read_text().replace("</main>", added))
    page = visit(tmp_path / "page.html")
    assert page.title().startswith("PASS") and page.locator(".chart").count() == 6
    assert "Content Security Policy" in page.noise.pop()


def test_it_fits_a_phone_and_reads_without_a_script(visit, pages):
    page = visit(pages[1].html, width=360, has_touch=True)
    page.evaluate("document.querySelectorAll('details').forEach(it => it.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.tap(f"{LOSS} > svg")
    assert texts(page, ".tip")[0].startswith("Step ")
    assert max(float(it.get_attribute("x")) for it in page.locator(".step").all()) < 360
    page.set_viewport_size({"width": 700, "height": 900})
    page.locator('//*[@class="step" and @x > 500]').first.wait_for()
    page = visit(pages[1].html, java_script_enabled=False)
    assert page.inner_text(".stamp") == "FAIL" and page.locator("#results tbody tr:visible").count() == 12
    assert page.is_visible(".unscripted") and not page.is_visible("#zoom-in")


def test_odd_curves_and_many_metrics_are_drawn(visit, tmp_path):
    odd = {
        "one": [5.0],
        "flat": [0.0] * 3,
        "nan": [float("nan")] * 3,
        "wide": [-1e308, 1e308],
        "__proto__": [1, 1 + 2e-16],
    }
    curves = {name: Curve([1, 1, 2][: len(values)], values) for name, values in odd.items()}
    cells = [Cell(key, curves=curves, metrics=[Metric(f"m{it}", it + ord(key)) for it in range(1, 9)]) for key in "ab"]
    page = visit(write_report(Results(RunCard("suite"), cells=cells), tmp_path / "page.html").html)
    assert page.inner_text(".stamp") == "RECORD" and page.locator(".chart").count() == 5
    assert page.get_attribute('[data-curve="one"] .dots', "d").count("M") == 1
    page.check("#log")
    assert "leaves out zero" in page.inner_text("#chart-note")
    assert [row[1:4] for row in download(page, "#export-curves")[1:4]] == [
        ["1", "5", "0"],
        ["1", "", "0"],
        ["2", "", "0"],
    ]
    page.click("#sweep summary")
    assert len(texts(page, ".across")) == 8


def test_runs_show_inline_in_a_notebook_each_apart(visit, tmp_path):
    runs = [write_run(tmp_path / f"run-{index}", [9.0, index + 1.0], lr=index / 10) for index in range(12)]
    frames = "".join(maxtrn.Report(*some)._repr_html_() for some in (runs, runs[:1]))
    (tmp_path / "notebook.html").write_text(f"<meta charset=utf-8><title>Notebook</title><h1>Mine</h1>{frames}")
    page = visit(tmp_path / "notebook.html")
    many, one = (page.locator("iframe").nth(index).content_frame for index in (0, 1))
    many.locator(f"{LOSS} .line").first.wait_for(state="attached")
    assert texts(many, "#settings tbody tr")[:2] == ["run-0 0.0", "run-1 0.1"]
    assert many.locator(f"{LOSS} .line").count() == 10 and "2 of the runs" in texts(many, "#chart-note")[0]
    for button, count in (("None", 0), ("All", 12)):
        many.locator(f"#legend >> text={button}").click()
        assert many.locator(f"{LOSS} .line").count() == count
    many.locator("nav >> text=Logs").click()
    many.locator("#logs summary").last.click()
    assert texts(many, "pre") == ["The log of run-11"]
    assert download(page, "#export-curves", one)[1:] == [["run-0", "1", "9", "64"], ["run-0", "2", "1", "128"]]
    assert texts(page, "h1") == ["Mine"] and page.evaluate("document.querySelector('iframe').contentDocument") is None
