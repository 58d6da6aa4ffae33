"""Our model for lm-evaluation-harness, against the harness's own model for Transformers."""

import json
import random
import re

import numpy as np
import pytest

import maxtrn
from helpers import ROOT, cli, python, refused, sample_path
from task_cases import as_arc, local_task
from tuning import chat_model, write_rows

pytestmark = pytest.mark.slow

SUMS = [{"query": f"{n}+1?", "choices": [f"{n + 1}", "née", f"{n}{n} 0"], "gold": n % 3} for n in range(12)]
WRITING = {"output_type": "generate_until", "doc_to_text": "query", "doc_to_target": "query", "num_fewshot": 1}
WRITING |= {"generation_kwargs": {"until": ["e", "\n"], "max_gen_toks": 12}, "metric_list": [{"metric": "exact_match"}]}
ROLLING = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
ROLLING |= {"metric_list": [{"metric": "bits_per_byte"}]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    chat_model(folder)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return maxtrn.load(folder, data=2)


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    texts = [{"text": "The café was shut. " * count} for count in (1, 4, 9)]
    return {
        "choosing": local_task(folder, "choosing", map(as_arc, SUMS), "arc/arc_easy.yaml", num_fewshot=2),
        "writing": local_task(folder, "writing", SUMS, **WRITING),
        "rolling": local_task(folder, "rolling", texts, **ROLLING),
    }


def their_results(folder, path, **options):
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    theirs = HFLM(str(folder), device="cpu", dtype="float32")
    return lm_eval.simple_evaluate(
        theirs, tasks=[str(path)], task_manager=TaskManager(include_defaults=False), **options
    )


@pytest.mark.parametrize(
    ("name", "chat"),
    [("choosing", False), ("choosing", True), ("writing", False), ("writing", True), ("rolling", False)],
)
def test_requests_answers_and_scores_are_those_of_the_harnesss_own_model(name, chat, folder, model, tasks):
    system = "Hi" if chat else None
    expected = their_results(folder, tasks[name], apply_chat_template=chat, system_instruction=system)
    answers = []
    state = random.getstate()
    score = model.evaluate_tasks(tasks[name], chat=chat, system=system, on_answer=answers.append)["tasks"][name]
    assert random.getstate() == state and score["rows"] == len(answers)
    for found, sample in zip(answers, expected["samples"][name], strict=True):
        assert found["prompt_hash"] == sample["prompt_hash"]
        if name == "writing":
            assert found["resps"] == sample["resps"]
        else:
            np.testing.assert_allclose(found["resps"], sample["resps"], atol=1e-3, rtol=0)
    assert len({str(one["resps"]) for one in answers}) > 2
    figures = expected["results"][name]
    assert score["metrics"] and all(
        one["value"] == pytest.approx(figures[f"{key},none"], abs=1e-4) for key, one in score["metrics"].items()
    )
    if name == "choosing":
        assert (score["accuracy"], score["stderr"]) == (figures["acc,none"], figures["acc_stderr,none"])


def test_the_harnesss_own_command_runs_our_model(folder, model, tasks, tmp_path):
    given = ("--model", "maxtrn", "--model_args", f"pretrained={folder}", "--tasks", tasks["choosing"])
    python("-m", "maxtrn.lm_eval", *given, "--output_path", tmp_path)
    (results,) = tmp_path.rglob("results*.json")
    expected = model.evaluate_tasks(tasks["choosing"])["tasks"]["choosing"]["metrics"]["acc_norm"]["value"]
    assert json.loads(results.read_text())["results"]["choosing"]["acc_norm,none"] == expected


def test_the_manuals_way_to_give_local_data_works(tmp_path, monkeypatch, capsys):
    import lm_eval

    monkeypatch.chdir(tmp_path)
    chat_model(tmp_path / "model", max_position_embeddings=512)
    lines = sample_path("benchmarks/gsm8k_test.jsonl").read_text().splitlines()
    write_rows(tmp_path / "gsm8k_test.jsonl", map(json.loads, lines[:3]))
    shown = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/evaluation.md").read_text(), re.DOTALL)[1]
    (tmp_path / "mine.yaml").write_text(shown.replace("HARNESS", lm_eval.__path__[0]))
    status, out, err = cli(capsys, "eval", "model", "mesh.data=1", "--tasks", "mine.yaml", "--shots", 0, "--json")
    assert status == 0, err
    assert json.loads(out)["tasks"]["my_gsm8k"]["rows"] == 3


def test_a_task_that_cannot_run_is_one_error(folder, tmp_path, capsys):
    unsafe = local_task(tmp_path, "unsafe", SUMS, **WRITING, unsafe_code=True)
    assert "--allow-code" in refused(capsys, "eval", folder, "--tasks", unsafe)
    lacking = local_task(tmp_path, "lacking", SUMS, "arc/arc_easy.yaml")
    assert "could not be loaded" in refused(capsys, "eval", folder, "--tasks", lacking)
    beams = local_task(tmp_path, "beams", SUMS, **WRITING | {"generation_kwargs": {"num_beams": 4}})
    assert "num_beams" in refused(capsys, "eval", folder, "mesh.data=1", "--tasks", beams)


def test_a_groups_file_finds_its_tasks_in_the_files_beside_it(model, tmp_path):
    for name, rows in (("first", SUMS[:4]), ("second", SUMS[4:])):
        local_task(tmp_path, name, map(as_arc, rows), "arc/arc_easy.yaml")
    mean = {"metric": "acc", "aggregation": "mean", "weight_by_size": True}
    group = {"group": "both", "task": ["first", "second"], "aggregate_metric_list": [mean]}
    (tmp_path / "both.yaml").write_text(json.dumps(group))
    scores = model.evaluate_tasks(tmp_path / "both.yaml")["tasks"]
    assert [scores[name]["rows"] for name in ("first", "second", "both")] == [4, 8, 12]
    assert scores["both"]["accuracy"] == pytest.approx(
        (scores["first"]["accuracy"] + 2 * scores["second"]["accuracy"]) / 3
    )
