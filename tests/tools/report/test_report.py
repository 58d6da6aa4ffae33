"""A report's files, and `maxtrn report`. `test_report_page.py` has what needs a browser."""

import json
import math
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import maxtrn
from helpers import ROOT, cli, learning, python, refused, snapshot
from maxtrn.storage.status import RunStatus, write_status
from maxtrn.tools.report import curves, page, panels, runs, stored
from maxtrn.tools.report.differences import compare_configs
from maxtrn.tools.report.gauges import Gauge
from maxtrn.tools.report.results import Cell, Curve, Log, Metric, Node, Results, RunCard, Stage
from maxtrn.tools.report.text import figure, one_line
from maxtrn.tools.report.writing import write_report
from maxtrn.tools.validate import diagnosis, formatting
from maxtrn.tools.validate.engine import make_workload
from maxtrn.tools.validate.frameworks.base import Translation
from reports import CONTROLS, KEYS, MARKUP, validation, worded, write_run
from s3_server import s3, s3_server  # noqa: F401

MB = 10**6


def strict(path):
    return json.loads(path.read_text(), parse_constant=pytest.fail)


def figures(cell):
    return {metric.name: metric.actual for metric in cell.metrics}


@pytest.mark.parametrize(
    ("statuses", "flag", "verdict"),
    [
        (["PASS", "SKIP", "RECORD"], "", "PASS"),
        (["PASS", "FAIL"], "", "FAIL"),
        (["PASS"], "slow", "FAIL"),
        (["SKIP", "RECORD"], "", "RECORD"),
        ([], "", "SKIP"),
    ],
)
def test_the_verdict_follows_from_the_checks(statuses, flag, verdict):
    metrics = [Metric("m", 1.0, status) for status in statuses]
    assert Results(cells=[Cell("a", metrics=metrics)], nodes=[Node("n", flag=flag)]).verdict == verdict
    assert Results(nodes=[Node("n", metrics, flag)]).verdict == verdict
    assert Results(stages=[Stage("s", it) for it in statuses], nodes=[Node("n", flag=flag)]).verdict == verdict


def test_results_are_strict_json_and_read_back(tmp_path):
    results = validation(failing=True)
    results.cells[0].curves["loss"].values[:2] = [math.inf, -math.inf]
    files = write_report(results, tmp_path / "new" / "page.html")
    assert sorted(path.name for path in files.html.parent.iterdir()) == ["junit.xml", "page.html", "results.json"]
    found = strict(files.results)
    assert (found["version"], found["verdict"]) == (2, "FAIL")
    assert found["cells"][0]["curves"]["loss"]["values"][:2] == ["Infinity", "-Infinity"]
    assert [found["cells"][1]["curves"][name]["values"][at] for name, at in (("loss", 149), ("grad_norm", 60))] == [
        "NaN",
        None,
    ]
    again = stored.read_results(files.results)
    assert stored.to_json_value(again) == stored.to_json_value(results)
    assert math.isnan(again.cells[1].metrics[2].actual)


@pytest.mark.parametrize("version", ["1", "2"])
def test_each_version_of_results_opens_whole(version):
    def holds(found, stored):
        if isinstance(stored, dict):
            return all(holds(found[key], item) for key, item in stored.items())
        if isinstance(stored, list):
            return len(found) == len(stored) and all(map(holds, found, stored))
        return found == stored

    path = ROOT / "tests" / "stored" / version / "results.json"
    results = stored.read_results(path)
    assert holds(stored.to_document(results, "report.html") | {"version": int(version)}, strict(path))
    assert (results.verdict, results.card.suite, results.nodes[1].flag) == ("FAIL", "jaxmaxtext_distributed", "slow")
    assert figures(results.cells[1])["tokens_per_sec_per_gpu"] == 2999.99
    assert math.isnan(results.cells[1].curves["loss"].values[-1])


def test_junit_has_a_case_for_each_check(tmp_path):
    root = ElementTree.parse(write_report(validation(failing=True), tmp_path / "page.html").junit).getroot()
    (suite,) = root
    cases = {case.get("name"): case for case in suite.iter("testcase")}
    assert [suite.get(key) for key in ("name", "tests", "failures", "skipped", "time")] == [
        *("jaxmaxtext_distributed", "20", "4", "3", "200.200")
    ]
    assert len(cases) == 20
    assert {name: case.find("failure").get("message") for name, case in cases.items() if case.findall("failure")} == {
        "matmul[n2]": "41 TFLOP/s, expected ≥ 90",
        f"training[{KEYS[1]}]": "The loss is NaN at step 150.",
        f"tokens_per_sec_per_gpu[{KEYS[1]}]": "It is below the limit.",
        f"final_loss[{KEYS[1]}]": "NaN, expected 2 ± 10%",
    }
    assert cases["setup_rdma"].find("skipped").text == "These hosts have no adapter."
    assert "smoke began on n2" in cases["smoke"].find("system-out").text


def test_text_stays_text_in_the_xml_and_the_json(tmp_path):
    files = write_report(worded(MARKUP + CONTROLS), tmp_path / "page.html")
    root, shown = ElementTree.parse(files.junit).getroot(), MARKUP + r"\x00\x08\ud800\uffff\u202e"
    assert {(it.text, it.get("message")) for it in root.iter("failure")} == {(shown, shown)}
    assert root[0].get("name") == shown and not list(root.iter("b"))
    assert strict(files.results)["stages"][0]["message"] == MARKUP + CONTROLS


def test_the_verdict_gives_each_reason_once():
    cell = Cell("a", metrics=[Metric(name, 1, "FAIL", reason=f"{name} is high.") for name in "xy"])
    stages = [Stage("metrics", "FAIL", message="x is high.\ny is high."), Stage("smoke", "FAIL", message="It hung.")]
    found = Results(stages=stages, cells=[cell]).failures()
    assert [failure.message for failure in found] == ["It hung.", "x is high.", "y is high."]
    stages[0].cell = "a"  # It is not counted, but the gate matrix must not show it as passed.
    assert panels.cell_views(Results(stages=stages, cells=[cell]))[0].tiers["stages"] == [("metrics", "FAIL")]
    stages[0].cell = ""
    stages[0].message += "\nThe disk is full."
    stages.append(Stage("checkpoint", "FAIL", message="x is high."))
    found = Results(stages=stages, cells=[cell]).failures()
    assert [failure.message for failure in found[:3]] == ["The disk is full.", "It hung.", "x is high."]


def test_a_fault_that_the_probes_find_is_counted_once_with_its_hosts():
    def failures(judge, probes, **limits):
        nodes = [Node(name) for name in ("n1", "n10", "n3")]
        stage = Stage("probe", "FAIL", message="\n".join(judge(nodes, probes, diagnosis.ProbeSettings(**limits))))
        results = Results(RunCard(hosts=[node.name for node in nodes]), [stage], nodes=nodes)
        return [(check.name, check.hosts) for check in results.failures()]

    speeds = [{"tflops": tflops, "devices": 8, "platform": "gpu"} for tflops in (100, 40, 100)]
    assert failures(diagnosis.judge_matmul, speeds) == [("matmul_slowdown", ["n10"])]
    speeds[1] |= {"tflops": 100, "devices": 7}
    assert failures(diagnosis.judge_matmul, speeds) == [("probe", ["n10"])]
    links = [{"gb_per_second": 10, "right": True, "links": {}}] * 3
    found = failures(diagnosis.judge_collective, links, min_bus_gb_per_second=50)
    assert found == [("bus_gb_per_second", ["n1", "n10", "n3"])]


def test_a_setting_that_equals_its_default_has_its_value():
    given = [Translation(settings, 1) for settings in ({"optimizer.beta1": 0.9}, {"optimizer.beta1": 0.8}, {})]
    given[1].settings["model.layers"] = 1
    shown = [formatting.shown_settings(make_workload(it, 5, [], False, 1)) for it in given]
    differing, shared = compare_configs(shown)
    assert differing["optimizer.beta1"] == ["0.9", "0.8", "0.9"] and differing["model.layers"][0].isdigit()
    assert shared["data.train"].startswith("generated")


def test_keys_are_hidden_in_every_file(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", key := "made/up/for/this/test/0123456789")
    results = worded(f"got https://me:hunter2@example.test/x with {key}")
    results.stages[0].message = "It has a reason of its own."
    results.stages[0].logs.append(Log("long", "word " * 799 + key))
    printed = (
        "export MY_TOKEN=hunter2_a\n  wandb_api_key ..... hunter2_b\n{'password': 'hunter2_c'} hf_" + "hunter2" * 5
    )
    results.stages[0].logs.append(Log("arguments", f"{printed}\neos_token=<|endoftext|> tokens: 123456789"))
    results.cells[0].config |= {"hf_access_token": "hunter2", "tracker": {"api_key": "hunter2"}}
    for file in write_report(results, tmp_path / "page.html"):
        assert "example.test" in (text := file.read_text()) and key not in text and "hunter2" not in text
        assert "endoftext" in text and "tokens: 123456789" in text


@pytest.mark.parametrize(
    ("metric", "words"),
    [
        (Metric("m", 110, kind="min_tok_s", limit=100), ("110", "≥ 100", "+10%")),
        (Metric("m", 99.99999, kind="min", limit=100), ("99.99999", "≥ 100", "-1e-5%")),
        (Metric("m", 1500, kind="max_ms", limit=1200), ("1,500", "≤ 1,200", "-25%")),
        (Metric("m", -3, kind="max", limit=-2), ("-3", "≤ -2", "+50%")),
        (Metric("m", 5, kind="within", limit=5, tolerance_pct=20), ("5", "5 ± 20%", "+17%")),
        (Metric("m", 3, kind="min_ratio", limit=0.5, reference="r"), ("3", "≥ 0.5 \xd7 r", "-25%")),
        (Metric("m", 0, kind="max", limit=0), ("0", "≤ 0", "")),
        (Metric("m", None, "FAIL", kind="min", limit=1), ("missing", "≥ 1", "")),
        (Metric("m", math.inf, kind="info", limit=1), ("∞", "", "")),
    ],
)
def test_a_metric_beside_its_limit(metric, words):
    gauge = Gauge.of(metric, [Metric("r", 8.0)])
    assert (gauge.actual, gauge.expected, gauge.margin) == words


def test_a_long_message_is_told_by_its_ends():
    assert one_line("It exited:\n  Traceback\n  KeyError: 1\n") == "It exited: … KeyError: 1"
    assert [one_line(text) for text in ("", "a", "a\nb")] == ["", "a", "a b"]


@given(st.floats(-1e300, 1e300))
def test_a_figure_is_its_value_to_four_digits(value):
    assert float(figure(value).replace(",", "")) == pytest.approx(value, rel=5.1e-4, abs=0)


@given(
    st.dictionaries(st.integers(0, 10**7), st.none() | st.floats(), min_size=1, max_size=60),
    st.integers(6, 30),
)
def test_downsampling_keeps_the_ends_the_extremes_and_the_first_faults(points, most):
    kept = curves.downsample({"loss": Curve(list(points), list(points.values()))}, most)["loss"]
    assert len(kept.steps) <= most and kept.steps == sorted(kept.steps)
    assert kept.points == (len(points) if len(points) > most else 0)
    assert repr(kept.values) == repr([points[step] for step in kept.steps])
    gaps = [step for step, value in points.items() if value is None]
    finite = {step: value for step, value in points.items() if value is not None and math.isfinite(value)}
    firsts = [min(steps) for steps in (points, gaps, points.keys() - finite.keys() - {*gaps}) if steps]
    assert {*firsts, max(points)} <= {*kept.steps}
    assert not finite or {min(finite.values()), max(finite.values())} <= {*kept.values}


@pytest.mark.parametrize(("names", "most"), [(8, 500), (30, 12)])
def test_a_long_run_is_thinned_by_whole_rows(names, most, tmp_path, monkeypatch):
    monkeypatch.setattr(curves, "_BUFFERED_POINTS", 1000)
    table = np.random.default_rng(0).random((2500, names))
    table[1234, 0] = 9
    rows = [
        {"step": step, **{f"m{it}": value for it, value in enumerate(row)}} for step, row in enumerate(table.tolist())
    ]
    rows.insert(778, {"step": 777, "val_loss": 2})
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    found, _ = curves.read_curves(tmp_path / "metrics.jsonl", most)
    assert found.pop("val_loss") == Curve([777], [2])
    (steps,) = {tuple(curve.steps) for curve in found.values()}
    assert most / 2 < len(steps) <= most and {0, 777, 1234, 2499} <= {*steps}
    assert [curve.values for curve in found.values()] == table[list(steps)].T.tolist()


def test_a_real_run_is_reported_as_it_was_logged(straight, tmp_path, capsys):
    run = straight.directory.path
    before = snapshot(run)
    status, out, _ = cli(capsys, "report", run, "--html", tmp_path / "page.html")
    assert (status, out) == (0, f"{tmp_path / 'page.html'}\n") and snapshot(run) == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["page.html", "results.json"]
    (cell,) = stored.read_results(tmp_path / "results.json").cells
    for name in ("loss", "learning_rate", "grad_norm", "tokens", "val_loss"):
        logged = [(row["step"], row[name]) for row in learning(run) if name in row]
        assert list(zip(cell.curves[name].steps, cell.curves[name].values, strict=True)) == logged
    summary = json.loads((run / "summary.json").read_text())
    assert figures(cell).items() <= summary.items() and {"val_bpb", "tokens_per_second"} <= figures(cell).keys()
    assert not cell.message and "mfu" not in cell.curves and cell.config["train"]["steps"] == 12
    assert cell.logs[0].text == (run / "train.log").read_text()


def test_unfinished_and_damaged_runs_say_so(tmp_path):
    crashed, starting, damaged = (write_run(tmp_path / it, [3.0, 2.0, None], finished=False) for it in "abc")
    with (crashed / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    (starting / "metrics.jsonl").unlink()
    (damaged / "summary.json").write_text("{")
    (damaged / "metrics.jsonl").write_bytes(b'{"step": 2, "loss": 1}\n\0\0\n[]\n{"step": 1, "loss": 5, "a": "b"}\n')
    results = maxtrn.Report(crashed, starting, damaged).results
    assert [cell.message for cell in results.cells] == [
        *("Unfinished: logged to step 3.", "Unfinished: no step is logged.", "Unfinished: logged to step 2.")
    ]
    assert math.isnan(figures(results.cells[0])["loss"])
    assert results.cells[2].curves == {"loss": Curve([1, 2], [5, 1])}
    assert results.card.notices == [
        "c: Its summary.json is damaged, and is left out.",
        "c: Lines of metrics.jsonl that cannot be read, and are left out: 2.",
        "c: Values of metrics.jsonl that are text, and are left out: 1, of 'a'.",
    ]


@pytest.mark.parametrize(
    ("status", "summary", "ending", "message"),
    [
        (("diverged", 7, "It is NaN."), None, "diverged", "Diverged at step 7: It is NaN."),
        (("failed", 7, "No disk."), None, "crashed", "Crashed at step 7: No disk."),
        (("stopped", 7, "Ctrl-C."), None, "unfinished", "Stopped at step 7: Ctrl-C."),
        (("running", 0, None), None, "unfinished", "Still running, or killed: logged to step 2."),
        (("finished", 2, "No gain."), {"val_loss": 2.0}, "done", "Ended early at step 2: No gain."),
        (
            None,
            {"steps": 2, "val_loss": 160, "val_bpb": 230},
            "diverged",
            "Diverged at step 2: The validation loss is 160.",
        ),
        (None, {"val_loss": 160, "val_bpb": None}, "done", ""),
        (None, {"start_val_loss": 1.0, "best_val_loss": 2.0}, "done", "No step validated better than the model"),
        (("lost", 7, None), None, "unfinished", "Unfinished: logged to step 2."),
    ],
)
def test_a_run_says_how_it_ended(status, summary, ending, message, tmp_path):
    run = write_run(tmp_path / "run", [3.0, 2.0], finished=False)
    if status:
        write_status(run / "status.json", RunStatus(*status))
    if summary:
        (run / "summary.json").write_text(json.dumps(summary))
    results = maxtrn.Report(run).results
    assert results.cells[0].ending == ending and results.cells[0].message.startswith(message)
    assert bool(results.card.notices) == (status == ("lost", 7, None))


def test_runs_of_any_release_are_ranked_and_warned_of(tmp_path):
    folders = [write_run(tmp_path / name, [9.0]) for name in "abcd"]
    for folder, loss in zip(folders, (3.0, 2.0, 160.0), strict=False):
        (folder / "summary.json").write_text(json.dumps({"val_loss": loss, "val_bpb": loss}))
        (folder / "config.json").write_text(json.dumps({"data": {"valid": folder.name}}))
    (folders[3] / "summary.json").unlink()
    files = maxtrn.Report(*folders).save(tmp_path / "page.html")
    first_version = strict(files.results) | {"version": 1}
    del first_version["ranking"]
    for cell in first_version["cells"]:
        cell["message"] *= cell.pop("ending") == "unfinished"
    (tmp_path / "old.json").write_text(json.dumps(first_version))
    for source in (files.results, tmp_path / "old.json"):
        results = maxtrn.Report(source).results
        found = [(standing.name, standing.status) for standing in results.ranking.standings]
        assert found == [("b", "done"), ("a", "done"), ("d", "unfinished"), ("c", "diverged")]
        assert results.ranking.conclusion.endswith("One seed cannot tell its lead of 1.0000 over a from noise.")
        assert ["different text" in notice for notice in results.card.notices] == [True]


@pytest.mark.parametrize(
    ("tokens", "budget", "notices"),
    [
        (3000, None, ["The runs trained on 1,000 to 3,000 tokens, which favours the longer ones."]),
        (1024, None, []),
        (3000, 60, []),
    ],
)
def test_a_ranking_says_when_the_runs_differ_in_length(tokens, budget, notices, tmp_path):
    folders = [write_run(tmp_path / name, [9.0]) for name in "ab"]
    for folder, count in zip(folders, (1000, tokens), strict=True):
        (folder / "summary.json").write_text(json.dumps({"val_loss": 2.0, "tokens": count}))
        (folder / "config.json").write_text(json.dumps({"train": {"budget_seconds": budget}}))
    assert maxtrn.Report(*folders).results.card.notices == notices


def test_nulls_are_gaps_or_nan_and_odd_lines_are_counted(tmp_path, monkeypatch):
    rows = [
        {"step": step, "loss": step / 7 if step % 9 else None, "mfu": None if step % 4 else 1} for step in range(99)
    ]
    odd = ['{"step": 20, "val_loss": 2}', '{"loss": 1}', "null", '{"step": 5.5}', '{"step": 50, "loss": "x"}', "{}", ""]
    lines = [json.dumps(row, separators=(",", ": "[: 1 + index % 2])) for index, row in enumerate(rows)]
    for index, line in enumerate(odd):
        lines.insert(20 + 11 * index, line)
    (tmp_path / "metrics.jsonl").write_text("\n".join(lines))
    whole, notes = curves.read_curves(tmp_path / "metrics.jsonl", 99)
    assert whole["mfu"] == Curve([*range(99)], [row["mfu"] for row in rows]) and notes[0].endswith(": 4.")
    assert notes[1].endswith("are text, and are left out: 1, of 'loss'.")
    assert stored.to_json_value(whole["loss"].values) == [row["loss"] or "NaN" for row in rows]
    monkeypatch.setattr(curves, "_BUFFERED_POINTS", 10)
    assert stored.to_json_value(curves.read_curves(tmp_path / "metrics.jsonl", 99)) == stored.to_json_value(
        [whole, notes]
    )
    monkeypatch.setattr(curves, "MAX_CURVES", 1)
    found, notes = curves.read_curves(tmp_path / "metrics.jsonl", 99)
    assert list(found) == ["loss"] and "Only the first 1" in notes[-1]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_that_an_editor_saved_read_the_same(encoding, tmp_path):
    run = write_run(tmp_path / "run", [3.0, 2.0])
    saved = write_report(validation(), tmp_path / "page.html").results
    expected = maxtrn.Report(run, saved).results
    for path in (saved, *run.glob("*.json*")):
        path.write_text(path.read_text() + "\n", encoding, newline="\r\n")
    assert maxtrn.Report(run, saved).results == expected


def test_a_sweep_has_its_best_run_first_and_the_causes_of_failures(tmp_path):
    sweep = shutil.copytree(ROOT / "tests" / "stored" / "1" / "run-sweep", tmp_path / "sweep")
    record = json.loads((sweep / "sweep.json").read_text())
    record["trials"].reverse()
    (sweep / "sweep.json").write_text(json.dumps(record))
    write_run(sweep / "trial-2-seed-1", [6.0, None], finished=False)
    cells = maxtrn.Report(sweep).results.cells
    assert [cell.key[6:] for cell in cells] == ["1-seed-0", "1-seed-1", "2-seed-0", "2-seed-1"]
    assert figures(cells[0])["val_bpb"] == pytest.approx(7.516694) and "gone" in cells[0].message
    assert cells[3].dimensions == {"optimizer.lr": "1e+30", "run.seed": "1"}
    assert cells[3].message.startswith("Diverged: 5 steps") and cells[3].curves["loss"].steps == [1, 2]


def test_runs_are_named_apart_and_labelled_by_their_differences(tmp_path):
    first, second = write_run(tmp_path / "a" / "run", [1.0]), write_run(tmp_path / "b" / "run", [2.0], lr=0.5, eps=1)
    cells = maxtrn.Report(first, second / "metrics.jsonl", first / ".." / "run").results.cells
    assert {cell.key: cell.dimensions for cell in cells} == {
        "a/run": {"optimizer.lr": "0.01", "optimizer.eps": "(not set)"},
        "b/run": {"optimizer.lr": "0.5", "optimizer.eps": "1"},
    }


def test_results_give_their_page_again_and_join_with_others(tmp_path, capsys):
    good, bad = (write_report(validation(it == "bad"), tmp_path / it / "page.html") for it in ("good", "bad"))
    assert cli(capsys, "report", bad.results, "--html", tmp_path / "again" / "page.html")[0] == 0
    assert (tmp_path / "again" / "junit.xml").read_text() == bad.junit.read_text()
    assert stored.to_json_value(maxtrn.Report(tmp_path / "again").results) == stored.to_json_value(
        validation(failing=True)
    )
    both = maxtrn.Report(good.results, bad.results.parent).results
    assert [cell.key for cell in both.cells] == [f"{name}: {key}" for name in ("good", "bad") for key in KEYS]
    assert (both.verdict, both.card.suite) == ("FAIL", "jaxmaxtext_distributed")
    assert [node.name for node in both.nodes if node.flag] == ["bad: n2"]


@pytest.mark.parametrize("name", ["page.html", "results.json", "junit.xml"])
def test_only_a_report_is_overwritten(name, tmp_path):
    write_report(validation(), tmp_path / "page.html")
    assert strict(write_report(validation(failing=True), tmp_path / "page.html").results)["verdict"] == "FAIL"
    (tmp_path / name).write_text("My own notes")
    before = snapshot(tmp_path)
    with pytest.raises(maxtrn.InputError, match=f"{name} is not a report's"):
        write_report(validation(), tmp_path / "page.html")
    assert snapshot(tmp_path) == before


def test_results_that_are_replaced_are_kept(tmp_path, capsys):
    first, second = write_run(tmp_path / "a", [2.0]), write_run(tmp_path / "b", [1.0])
    said = [cli(capsys, "report", run, "--html", tmp_path / "page.html")[2] for run in (first, second, second)]
    assert ["results.1.json" in text for text in said] == [False, True, False]
    write_report(validation(), tmp_path / "page.html")
    kept = {path.name: strict(path)["cells"][0]["key"] for path in tmp_path.glob("results*")}
    assert kept == {"results.1.json": "a", "results.2.json": "b", "results.json": KEYS[0]}


def test_another_reports_results_are_left_alone(tmp_path):
    run, folder = write_run(tmp_path / "run", [1.0]), tmp_path / "out"
    assert [maxtrn.Report(run).save(folder / f"{name}.html").results.name for name in "aba"] == [
        *("results.json", "b.results.json", "results.json")
    ]
    saved = write_report(validation(), folder / "a.html").results
    before = saved.read_bytes()
    for sources in ([run], [saved], [saved, run]):
        maxtrn.Report(*sources).save(folder / "a.html")
        assert saved.read_bytes() == before
    with pytest.raises(maxtrn.InputError, match="is read for this report"):
        maxtrn.Report(folder / "b.results.json", run).save(folder / "b.html")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent", "There is no absent."),
        ("runs", "It holds 'a': name those."),
        ("model", "model is not a run"),
        ("runs/a/train.log", "is not valid JSON"),
        ("model/config.json", "is not a results.json that maxtrn wrote"),
        ("gs://bucket/run", "not one of S3"),
        ("runs/a --html runs", "is a folder"),
        ("runs/a --html runs/a/train.log", "is not a report's"),
        ("runs/a --html runs/a/train.log/page.html", "Cannot create the folder"),
        ("runs/a --html results.json", "ends in .html"),
        ("runs/a --html s3://bucket/page.html", "is a URL"),
        (f"runs/a --html {'long' * 99}.html", "too long"),
    ],
    ids=lambda text: text[:30],
)
def test_bad_arguments_are_refused_and_change_nothing(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "runs" / "a", [1.0])
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text('{"model_type": "llama"}')
    before = snapshot(tmp_path)
    assert message in refused(capsys, "report", *arguments.split())
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"version": 3}, "A later release"),
        ({"cells": {}}, "cells cannot be {}"),
        ({"cells": [{}]}, "cells[0] has no key"),
        ({"stages": [{"name": "s", "status": "fine"}]}, 'stages[0].status cannot be "fine"'),
        ({"cells": [{"key": "a", "curves": {"c": {"steps": [1], "values": []}}}]}, "has 1 steps and 0 values"),
        ({"cells": [{"key": "a", "metrics": [{"name": "m", "actual": "7"}]}]}, 'actual cannot be "7"'),
        ({"cells": [{"key": "a" * 2000}]}, "too large"),
    ],
)
def test_damaged_results_are_refused(fields, message, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(stored, "MAX_BYTES", 1000)
    (tmp_path / "old.json").write_text(json.dumps({"format": "maxtrn-results", "version": 1, **fields}))
    assert message in refused(capsys, "report", tmp_path / "old.json", "--html", tmp_path / "page.html")


def test_too_many_runs_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "MAX_RUNS", 3)
    with pytest.raises(maxtrn.InputError, match="4 runs, and a page holds 3"):
        maxtrn.Report(ROOT / "tests" / "stored" / "1" / "run-sweep")


def test_huge_logs_keep_their_ends_and_a_failures_gets_most_room(tmp_path):
    with (tmp_path / "huge.log").open("wb") as file:
        file.write(b"first")
        file.seek(2**31)
        file.write(b"last")
    logs = [Log.read(tmp_path / "huge.log"), *(Log(f"n{it}", "first" + '"<' * 10**5 + "last") for it in range(20))]
    stages = [Stage("good", "PASS", logs=logs), Stage("bad", "FAIL", logs=[Log("n", logs[1].text)])]
    files = write_report(Results(RunCard("suite"), stages), tmp_path / "page.html")
    assert max(file.stat().st_size for file in files) < 2.2 * MB
    good, bad = stored.read_results(files.results).stages
    assert all(it.text.startswith("first") and it.text.endswith("last") and "left out" in it.text for it in good.logs)
    assert bad.logs[0].text == logs[1].text


def test_curves_give_way_until_the_page_fits(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "PAGE_BYTES", 400_000)
    values = np.random.default_rng(0).random(20_000)
    cells = [Cell(key, curves={"loss": Curve(range(20_000), values)}) for key in "ab"]
    files = write_report(Results(cells=cells), tmp_path / "page.html")
    assert 200_000 < files.html.stat().st_size < 400_000
    assert values.max() in stored.read_results(files.results).cells[1].curves["loss"].values


@pytest.mark.slow
def test_a_million_steps_fit_a_page_with_their_spikes(tmp_path):
    run, count = write_run(tmp_path / "run", [1.0]), 10**6
    losses = 2 + np.random.default_rng(0).random(count)
    spikes = {step: 9.0 + step / count if step % 2 else 0.5 for step in range(1_237, count, 4_999)}
    losses[np.array(list(spikes)) - 1] = list(spikes.values())
    names = ("learning_rate", "grad_norm", "bpb", "tokens_per_second", "step_seconds", "mfu")
    rests = ["".join(f', "{name}": {value}' for name in names) for value in losses[:997].tolist()]
    with (run / "metrics.jsonl").open("w") as file:
        for step, loss in enumerate(map(repr, losses.tolist()), 1):
            rest = rests[step % 997]
            file.write(f'{{"step": {step}, "loss": {"null" if step == 777_777 else loss}, "tokens": {step}{rest}}}\n')
    # The peak of this program alone: `getrusage` would count the process that started it.
    script = (
        "import sys; from maxtrn.cli.main import main; assert not main(sys.argv[1:]); "
        "assert 'jax' not in sys.modules; print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    kib = int(python("-c", script, "report", run, "--html", tmp_path / "page.html").stdout.split()[-1])
    (run / "metrics.jsonl").unlink()
    text = (tmp_path / "page.html").read_text()
    assert len(text.encode()) < 10 * MB and kib < 400 * 1024
    loss = json.loads(text.split('type="application/json">')[1].split("</script>")[0])["cells"][0]["curves"]["loss"]
    shown = dict(zip(loss["steps"], loss["values"], strict=True))
    assert spikes.items() <= shown.items() and shown[777_777] == "NaN"
    assert (loss["points"], loss["steps"][0], loss["steps"][-1]) == (count, 1, count)


@pytest.mark.slow
def test_the_most_runs_fit_a_page(tmp_path):
    losses = np.random.default_rng(0).random(150).tolist()
    losses[77] = 50.0
    settings = [{f"key{key}": f"{index} {'x' * 80}" for key in range(30)} for index in range(runs.MAX_RUNS)]
    folders = [write_run(tmp_path / f"run-{index}", losses, **more) for index, more in enumerate(settings)]
    for folder in folders:
        (folder / "train.log").write_text("<a line>\n" * 1000)
    files = maxtrn.Report(*folders).save(tmp_path / "page.html")
    assert files.html.stat().st_size < 10 * MB
    assert [max(cell["curves"]["loss"]["values"]) for cell in strict(files.results)["cells"]] == [50] * len(folders)


@pytest.mark.slow
def test_runs_and_results_on_s3_read_as_they_do_on_disk(s3, tmp_path):  # noqa: F811
    write_run(tmp_path / "run", [3.0, 2.0])
    write_report(validation(), tmp_path / "checked" / "page.html")
    shutil.copytree(ROOT / "tests" / "stored" / "1" / "run-sweep", tmp_path / "sweep")
    url = s3.sync_up(tmp_path, "all")
    there, here = (maxtrn.Report(*(f"{top}/{it}" for it in ("run", "checked", "sweep"))) for top in (url, tmp_path))
    assert there.results.cells[0].logs[0].path == f"{url}/run/train.log"
    there.results.cells[0].logs[0].path = str(tmp_path / "run" / "train.log")
    assert there.results == here.results
