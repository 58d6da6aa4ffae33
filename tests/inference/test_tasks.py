"""`maxtrn eval --tasks` on files in CORE's forms, and on a bundle."""

import csv
import gzip
import json
import math
import statistics

import pytest
import yaml

import maxtrn
from helpers import cli, refused
from maxtrn.inference.tasks import bundle
from maxtrn.inference.tasks.suite import Suite
from maxtrn.inference.tasks.task import TaskOptions
from servers import two_processes
from task_cases import plain_core
from tuning import chat_model, write_rows

CHOICES = [{"query": f"{a}+{a}", "choices": [f"is {a}", f"is {2 * a}!", "née"], "gold": a % 3} for a in range(95, 104)]
SCHEMAS = [{"context_options": [f"a {n}", f"bé {n}"], "continuation": f"go{n}", "gold": n % 2} for n in range(9)]
ENDINGS = [{"context": f" {'one ' * n}", "continuation": "two"} for n in range(1, 10)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    chat_model(folder)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return maxtrn.load(folder, data=1)


@pytest.mark.parametrize(("rows", "shots", "limit"), [(CHOICES, 2, 7), (SCHEMAS, 1, None), (ENDINGS, 2, None)])
def test_each_form_is_scored_as_the_method_written_plainly(rows, shots, limit, folder, model, tmp_path):
    import transformers

    theirs = (
        transformers.AutoModelForCausalLM.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    expected = plain_core(*theirs, rows, shots, " ", limit)
    answers = []
    path = write_rows(tmp_path / "mine.jsonl", rows)
    score = model.evaluate_tasks(path, shots=shots, limit=limit, on_answer=answers.append)["tasks"]["mine"]
    verdicts = [is_right for is_right, _ in expected]
    assert [one["correct"] for one in answers] == verdicts
    assert [one["log_probabilities"] for one in answers] == [pytest.approx(one, abs=1e-3) for _, one in expected]
    assert (score["accuracy"], score["rows"], score["total_rows"]) == (statistics.fmean(verdicts), limit or 9, 9)
    assert score["stderr"] == pytest.approx(statistics.stdev(map(float, verdicts)) / math.sqrt(len(verdicts)))
    assert bool(score["truncated"]) == (rows is ENDINGS)


def test_the_command_prints_scores_and_writes_each_answer(folder, tmp_path, capsys):
    first = write_rows(tmp_path / "sums.jsonl", CHOICES)
    with (tmp_path / "sheet.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([CHOICES[0].keys(), *(row.values() for row in CHOICES)])
    (tmp_path / "packed.jsonl.gz").write_bytes(gzip.compress(first.read_bytes().replace(b"\n", b"\r\n\r\n")))
    tasks = ",".join(str(tmp_path / name) for name in ("sums.jsonl", "sheet.csv", "packed.jsonl.gz"))
    answers = tmp_path / "answers.jsonl"
    status, out, err = cli(capsys, "eval", folder, "mesh.data=1", "--tasks", tasks, "--json", "--answers", answers)
    scores = json.loads(out)["tasks"]
    assert status == 0 and scores["sums"] == scores["sheet"] == scores["packed"] and "sums: 100%" in err
    rows = [row for row in map(json.loads, answers.read_text().splitlines()) if row["task"] == "sums"]
    assert {row["where"] for row in rows} == {f"{first}, line {line}" for line in range(1, 10)}
    assert statistics.fmean(row["predicted"] == row["gold"] for row in rows) == scores["sums"]["accuracy"]
    assert "exists" in refused(capsys, "eval", folder, "--tasks", first, "--answers", answers)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gold": 3}, "from 0 to 2, not 3"),
        ({"gold": "B"}, "from 0 to 2, not 'B'"),
        ({"gold": None}, "needs 'gold'"),
        ({"choices": ["only"]}, "two texts or more"),
        ({"query": ["a"]}, "must be text"),
        ({"query": " "}, "'query' is empty"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(change, message, model, tmp_path):
    path = write_rows(tmp_path / "bad.jsonl", [*CHOICES[:3], CHOICES[3] | change])
    with pytest.raises(maxtrn.InputError, match=f"bad.jsonl, line 4: .*{message}"):
        model.evaluate_tasks(path)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--shots 9", "Set the shots to 8 or fewer"),
        ("--chat", "no chat template"),
        ("--seq-len 8", "--seq-len has no effect with --tasks"),
        ("--tasks sums.jsonl", "two tasks named 'sums'"),
        ("--tasks absent.jsonl", "absent.jsonl"),
        ("other.jsonl", "Join the tasks with commas, as in --tasks sums.jsonl,other.jsonl"),
        ("--tasks .", "is not a bundle"),
    ],
)
def test_what_cannot_take_effect_is_refused(more, message, folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "sums.jsonl", CHOICES)
    assert message in refused(capsys, "eval", folder, "--tasks", "sums.jsonl", *more.split())


def test_an_answer_longer_than_the_context_is_scored_on_its_end(model, tmp_path):
    path = write_rows(tmp_path / "long.jsonl", [CHOICES[0] | {"choices": ["a", "b" * 70, "c"]}])
    answers = []
    assert model.evaluate_tasks(path, on_answer=answers.append)["tasks"]["long"]["truncated"] == 1
    assert answers[0]["tokens"] == [1, 63, 1]


def test_a_file_that_is_named_as_one_of_cores_has_its_shots_and_delimiter(tmp_path, model):
    path = write_rows(tmp_path / "piqa.jsonl", CHOICES * 2)
    score = model.evaluate_tasks(path, limit=2)["tasks"]["piqa"]
    assert (score["shots"], score["delimiter"], score["rows"]) == (10, "\nAnswer: ", 2)


def write_bundle(folder, baselines):
    (folder / "eval_data").mkdir(parents=True)
    write_rows(folder / "eval_data/rows.jsonl", CHOICES + CHOICES[:2])
    tasks = [
        {"label": name, "dataset_uri": "rows.jsonl", "icl_task_type": "multiple_choice"}
        | {"num_fewshot": [bundle.CORE[name].shots], "continuation_delimiter": bundle.CORE[name].delimiter}
        for name in baselines
    ]
    (folder / "core.yaml").write_text(yaml.safe_dump({"icl_tasks": tasks}))
    lines = "".join(f"{name},x,{baseline}\n" for name, baseline in baselines.items())
    (folder / "eval_meta_data.csv").write_text(f"Eval Task,Task Category,Random baseline\n{lines}")
    return folder


def test_a_part_of_a_bundle_is_not_printed_as_core(folder, model, tmp_path, capsys):
    path = write_bundle(tmp_path / "bundle", {"copa": 50, "openbook_qa": 25})
    report = model.evaluate_tasks(path)
    accuracy = report["tasks"]["copa"]["accuracy"]
    assert "core" not in report
    assert report["centered_mean"]["score"] == pytest.approx(((accuracy - 0.5) / 0.5 + (accuracy - 0.25) / 0.75) / 2)
    status, out, _ = cli(capsys, "eval", folder, "mesh.data=1", "--tasks", path)
    assert status == 0 and "This is not CORE: it lacks 'hellaswag" in out and "\nCORE" not in out


@pytest.mark.parametrize(
    ("changed", "scale"),
    [
        ({}, "original"),
        ({"commonsense_qa": 40.3, "agi_eval_lsat_ar": 25, "bigbench_language_identification": 25}, "September 2025"),
        ({"copa": 10}, "the bundle's own"),
    ],
)
def test_only_all_tasks_whole_are_core_and_the_scale_is_named(changed, scale, tmp_path):
    path = write_bundle(tmp_path, {name: task.baseline for name, task in bundle.CORE.items()} | changed)
    (tasks,) = Suite([str(path)], TaskOptions()).tasks
    common = {"stderr": 0.01, "baseline": 0.5, "centered": 0.2}
    scores = {name: task._asdict() | common | {"total_rows": task.rows} for name, task in bundle.CORE.items()}
    core = tasks.mean(scores)["core"]
    assert scale in core["scale"] and (core["tasks"], core["stderr"]) == (22, pytest.approx(0.02 / math.sqrt(22)))
    for change, reason in (({"rows": 500}, "500 of its 1,838"), ({"shots": 0}, "has 10 shots")):
        assert reason in tasks.mean(scores | {"piqa": scores["piqa"] | change})["centered_mean"]["not_core"]


@pytest.mark.slow
def test_two_processes_give_the_answers_of_one(folder, model, tmp_path):
    path = write_rows(tmp_path / "sums.jsonl", CHOICES)
    expected = []
    model.evaluate_tasks(path, shots=2, on_answer=expected.append)
    more = ("--shots", 2, "--answers", tmp_path / "answers.jsonl", "mesh.fsdp=2", "mesh.cpu_devices=1")
    results = two_processes(tmp_path, "-m", "maxtrn", "eval", folder, "--tasks", path, *more)
    assert [status for status, _, _ in results] == [0, 0], results
    found = [json.loads(line)["log_probabilities"] for line in (tmp_path / "answers.jsonl").read_text().splitlines()]
    assert found == [pytest.approx(one["log_probabilities"], abs=1e-4) for one in expected]
