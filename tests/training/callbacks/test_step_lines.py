"""Step lines in other tools' formats, read as their parsers read them."""

import json
import re
import statistics

import pytest

import maxtrn
from helpers import sample_path

NUMBER = r"(-?[0-9][0-9,]*\.?[0-9]*(?:E[-+][0-9]+)?)"


def run(config, capsys, name):
    """The rows of steps and the last validation, and standard error."""
    settings = config(f"train.log_format={name}", "train.steps=4", f"train.log_every={1 + (name == 'megatron')}")
    settings.run.peak_tflops = 0.001
    steps = list(maxtrn.Trainer(settings).steps())
    with open(f"{settings.run.dir}/metrics.jsonl") as file:
        return steps, json.loads(file.readlines()[-1]), capsys.readouterr().err


def numbers(layout, text):
    pattern = re.escape(layout).replace("\\ ", " +").replace("\\#", f" *{NUMBER}").replace("\\|", "[|]")
    return [[float(number.replace(",", "")) for number in found] for found in re.findall(pattern, text)]


def test_megatron(config, capsys):
    steps, validation, text = run(config, capsys, "megatron")
    layout = (
        "] iteration #/# | consumed samples: # | elapsed time per iteration (ms): # | throughput per GPU "
        "(TFLOP/s/GPU): # | learning rate: # | global batch size: # | lm loss: # | loss scale: # | grad norm: # | "
        "number of skipped iterations: # | number of nan iterations: # |"
    )
    first, last = numbers(layout, text)
    assert (first[:3], last[:3], last[6], last[8], last[10:]) == ([2, 4, 16], [4, 4, 32], 8, 1, [0, 0])
    assert last[3] == pytest.approx(1000 * statistics.mean(step["step_seconds"] for step in steps[2:]), abs=0.06)
    assert last[7] == pytest.approx(statistics.mean(step["loss"] for step in steps[2:]))
    assert [last[5], last[9]] == pytest.approx([steps[3]["learning_rate"], steps[3]["grad_norm"]], rel=2e-3)
    (scored,) = numbers("validation loss at iteration # | lm loss value: # | lm loss PPL: # |", text)
    assert scored == pytest.approx([4, validation["val_loss"], 2.718281828 ** validation["val_loss"]])


def test_torchtitan(config, capsys):
    steps, validation, text = run(config, capsys, "torchtitan")
    lines = numbers("step: # loss: # grad_norm: # memory: #GiB(#%) tps: # tflops: # mfu: #%", text)
    for line, step in zip(lines, steps, strict=True):
        assert line[:3] == pytest.approx([step["step"], step["loss"], step["grad_norm"]], abs=1e-4)
        assert line[3] > 0 and line[5] == round(step["tokens_per_second"])
        assert line[7] == pytest.approx(100 * step["mfu"], abs=0.006)
    assert numbers("validate step: # loss: #", text) == [[4, round(validation["val_loss"], 4)]]


def test_maxtext_is_as_a_real_runs_log(config, capsys):
    real = sample_path("maxtext-0.2.7-steps.log").read_text().splitlines()[0].partition("] ")[2]
    steps, validation, text = run(config, capsys, "maxtext")
    lines = numbers(re.sub(r"(?<= )[0-9.]+", "#", real), text)
    for line, step in zip(lines, steps, strict=True):
        expected = [step["step"] - 1, step["step_seconds"], step["tokens_per_second"], 8 * 16, step["loss"]]
        assert [*line[:2], *line[3:6]] == pytest.approx(expected, abs=6e-4)
    assert f"Completed eval after train step 3, loss={validation['val_loss']:.3f}" in text
