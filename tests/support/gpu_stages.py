"""What `make test-gpu` runs on a host with NVIDIA or AMD GPUs. It needs no network and no package index.

    python tests/support/gpu_stages.py [STAGE ...] [--results FOLDER] [--rehearse]

Each stage runs alone, is stopped before 8 minutes, and rewrites FOLDER/STAGE.json after each of its cases. One that
fails does not stop the next. `--rehearse` runs the same code on a CPU, with tiny shapes and a model of cuDNN.
"""

import argparse
import contextlib
import functools
import json
import math
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

ROOT = Path(__file__).parents[2]
# The checkout need not be installed.
sys.path += [str(ROOT), str(ROOT / "benchmarks")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))

from maxtrn.storage.files import to_json, write_text  # noqa: E402

STAGE_SECONDS = 470
LLAMA_1B = "model.name=llama3_2_1b data.seq_len=4096 train.precision=bf16"
TINY = "model.layers=1 model.width=32 model.heads=2 data.seq_len=32"
TARGET_MFU, TARGET_RATIO = 0.45, 1.1


class Skipped(Exception):
    """A case that this host has not the means for."""


class Stage:
    """The results of one stage so far, which are on disk as soon as they are known."""

    def __init__(self, name, folder, is_rehearsal):
        self.folder, self.is_rehearsal, self.path = folder, is_rehearsal, folder / f"{name}.json"
        self.results = {"rehearsal": is_rehearsal, "finished": False, "cases": {}}
        self.save()

    def save(self):
        write_text(self.path, to_json(self.results, indent=2))

    def case(self, name, work, *arguments, **options):
        """Record what `work` returns, or why it failed."""
        started = time.monotonic()
        try:
            result = {"outcome": "passed", **work(*arguments, **options)}
        except Skipped as reason:
            result = {"outcome": "skipped", "reason": str(reason)}
        except (Exception, SystemExit):
            result = {"outcome": "failed", "reason": traceback.format_exc()[-3000:]}
        self.results["cases"][name] = result | {"seconds": round(time.monotonic() - started, 1)}
        self.save()
        print(f"  {name}:", *(f"{key}={value}" for key, value in self.results["cases"][name].items()), flush=True)

    @functools.cached_property
    def devices(self):
        """Asked of another process, since one that has opened the GPUs keeps most of their memory."""
        program = "from maxtrn.hardware import runtime; print(*(d.device_kind for d in runtime.start()), sep='\\n')"
        return run_python("-c", program).stdout.splitlines()


def run_python(*arguments, statuses=(0,)):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode in statuses, done.stderr[-2500:]
    return done


def kernels(stage):
    """Each form of call that we make to cuDNN, and the chunked loss, against XLA on the same devices."""
    from maxtrn.hardware import runtime

    devices = runtime.start()
    length = 1280 if stage.is_rehearsal else 4096
    if stage.is_rehearsal:
        import cudnn_model

        cudnn_model.install()
    for name, options in {
        "packed documents": {},
        "packed documents in a window": {"window": 300},
        "one document": {"packed": False},
        "one document in a window": {"packed": False, "window": 300},
        "short rows that end inside a tile": {"length": 192},
        "an encoder": {"length": 512, "causal": False},
        "a ring": {"ring": 2},
        "a ring in a window": {"ring": 2, "window": 300},
    }.items():
        stage.case(name, compare_attention, devices, stage.is_rehearsal, **{"length": length, **options})
    stage.case("an earlier piece of a row", compare_earlier_piece, devices, stage.is_rehearsal, length)
    stage.case("the chunked loss", compare_loss, devices, stage.is_rehearsal, length)


def on_devices(devices, is_rehearsal, ring=1, packed=True, **kernels):
    from maxtrn.config.layouts import AXES
    from maxtrn.config.schema import KernelsConfig
    from maxtrn.hardware import runtime
    from maxtrn.hardware.chips import CHIPS
    from maxtrn.kernels.compute import Compute
    from maxtrn.parallel.layout import Layout
    from maxtrn.parallel.mesh import make_mesh

    if len(devices) < ring:
        raise Skipped(f"it needs {ring} devices")
    mesh = make_mesh(devices[:ring], dict.fromkeys(AXES, 1) | {"context": ring})
    layout = Layout(mesh, stand_in=runtime.StandIn(CHIPS["H100"]) if is_rehearsal else None)
    if kernels.get("attention") == "cudnn" and runtime.compute_capability(layout.device) < (8, 0):
        raise Skipped("cuDNN needs an NVIDIA GPU of compute capability 8 or more")
    return layout, Compute("bf16", kernels=KernelsConfig(**kernels), packed=packed)


def difference(found, expected):
    """The largest error of any result or gradient as a share of its norm. It must pass verification."""
    import jax

    from maxtrn.kernels import verification

    named = [{f"array {at}": x for at, x in enumerate(jax.tree.leaves(side))} for side in (found, expected)]
    verdict = verification.compare(*named, verification.TOLERANCES["bf16"])
    assert not verdict.fault, f"It {verdict.fault}."
    return {"difference": round(verdict.difference, 5)}


def attention_example(is_rehearsal, length, packed=True):
    import jax
    import numpy as np

    from maxtrn.kernels import attention

    rows, heads, width = (1, 2, 8) if is_rehearsal else (2, 8, 128)
    shapes = [(rows, length, heads, width), *[(rows, length, heads // 2, width)] * 2, (rows, length)]
    *arrays, segments = attention.ATTENTION.example(np.random.default_rng(0), *map(np.empty, shapes))
    return *(x.astype(jax.numpy.bfloat16) for x in arrays), (segments * packed).astype("i4")


def compare_attention(devices, is_rehearsal, length, causal=True, window=None, ring=1, packed=True):
    from backends import both_ways, run
    from maxtrn.kernels.attention import attention

    attend = both_ways(functools.partial(attention, causal=causal, window=window), 3)
    arrays = attention_example(is_rehearsal, length, packed)
    found = run(on_devices(devices, is_rehearsal, ring, packed, attention="cudnn"), attend, *arrays)
    return difference(found, run(on_devices(devices, is_rehearsal, attention="xla"), attend, *arrays))


def compare_earlier_piece(devices, is_rehearsal, length):
    """The calls that a ring makes for its own keys and another device's, which one GPU can make too."""
    from backends import run
    from maxtrn.kernels import attention
    from maxtrn.kernels.backends import cudnn

    arrays, where = attention_example(is_rehearsal, length), on_devices(devices, is_rehearsal, attention="cudnn")
    calls = (attention.CONTEXT_PARALLEL.to_verify(backend) for backend in (cudnn.ATTENTION, attention.XLA))
    return difference(*(run(where, functools.partial(one, causal=True, window=None), *arrays) for one in calls))


def compare_loss(devices, is_rehearsal, length):
    import jax
    import numpy as np

    from backends import both_ways, normal, run
    from maxtrn.kernels.loss import summed_cross_entropy

    vocabulary, width = (257, 16) if is_rehearsal else (50_257, 512)
    hidden, table, weights = normal("fp32", (1, length, width), (vocabulary, width), (1, length))
    arrays = hidden, table * width**-0.5, np.arange(length, dtype="i4")[None] * 7 % vocabulary, abs(weights)

    def by_definition(hidden, table, targets, weights):
        log_probabilities = jax.nn.log_softmax(jax.numpy.matmul(hidden, table.T, precision="highest"))
        return -(weights * jax.numpy.take_along_axis(log_probabilities, targets[..., None], -1)[..., 0]).sum()

    where = on_devices(devices, is_rehearsal, loss_chunk_mib=length * vocabulary / 2**20)  # Four or five chunks.
    found = run(where, both_ways(lambda *given: summed_cross_entropy(*given)[0], 2), *arrays)
    return difference(found, run(where, both_ways(by_definition, 2), *arrays))


def steps(stage):
    """A step's loss and gradients on all the GPUs against one CPU's, in each precision."""
    shape = TINY.split() * stage.is_rehearsal
    for precision in ("bf16", "fp32", "bf16_sr", "fp8"):
        stage.case(precision, check_step, stage, *shape, f"train.precision={precision}")
    # `check` takes two rows for each replica, and these pass them one at a time.
    stage.case(
        "bf16 with accumulation and experts", check_step, stage, *shape, "model.experts=4", "data.micro_batch_size=1"
    )
    if len(stage.devices) % 4 == 0:
        stage.case("bf16 with FSDP and a ring", check_step, stage, *shape, "mesh.fsdp=2", "mesh.context=2")
        stage.case("bf16 with tensor and ZeRO-1", check_step, stage, *shape, "mesh.tensor=2", "mesh.zero1=true")


def check_step(stage, *overrides):
    if "train.precision=fp8" in overrides:
        skip_without_fp8(stage)
    report = json.loads(run_python("-m", "maxtrn", "check", *overrides, "--json", statuses=(0, 1)).stdout)
    assert report["passed"], report["findings"]
    chosen = sorted({line.partition(",")[0] for line in report["kernels"] if not line.startswith(" ")})
    return {"devices": report["devices"][0], "kernels": chosen, "gradients": report["gradients"][0]}


def skip_without_fp8(stage):
    from maxtrn.hardware.chips import find_chip

    if (chip := find_chip(stage.devices[0])) and not chip.fp8_types:
        raise Skipped(f"the {chip.name} has no FP8")


def training(stage):
    """`configs/base.py` on real text, once straight through and once with a kill and a resume."""
    with tempfile.TemporaryDirectory() as folder:
        every = 20 if stage.is_rehearsal else 100
        command = ["-m", "maxtrn.train", "configs/base.py", *TINY.split() * stage.is_rehearsal, "train.log_every=1"]
        command += [f"train.steps={3 * every}", f"checkpoint.every={every}", "checkpoint.keep=3"]
        command += [f"data.batch_size={math.lcm(16, len(stage.devices))}"]
        straight, resumed = Path(folder, "straight"), Path(folder, "resumed")
        stage.case("straight through", train_straight, command, straight)
        stage.case("killed and resumed", train_with_a_kill, command, resumed, every, straight)


def losses_of(run):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [(row["step"], row["loss"]) for row in rows if "loss" in row]


def train_straight(command, run):
    run_python(*command, f"run.dir={run}")
    summary, first_loss = json.loads((run / "summary.json").read_text()), losses_of(run)[0][1]
    assert summary["val_loss"] < 0.75 * first_loss, f"The loss went from {first_loss} to {summary['val_loss']} only."
    return {key: summary[key] for key in ("val_loss", "val_bpb", "tokens_per_second", "startup_seconds")}


def train_with_a_kill(command, run, every, straight):
    # A small model's steps are so quick that a signal from outside might come after the last.
    killer = run.with_name("killer.py")
    killer.write_text(
        "import os, signal, sys, maxtrn\n"
        "class Killer(maxtrn.Callback):\n"
        "    def on_step_end(self, trainer, metrics):\n"
        f"        if trainer.step == {every + every // 2}:\n"
        "            trainer.store.wait()\n"
        "            os.kill(os.getpid(), signal.SIGKILL)\n"
        "maxtrn.Trainer(maxtrn.load_config(sys.argv[1], sys.argv[2:]), callbacks=[Killer()]).fit()\n"
    )
    run_python(killer, *command[2:], f"run.dir={run}", statuses=(-signal.SIGKILL,))
    assert [path.name for path in (run / "checkpoints").glob("[0-9]*")] == [str(every)]
    run_python(*command, f"run.dir={run}")
    found, expected = losses_of(run), losses_of(straight)
    assert [step for step, _ in found] == [step for step, _ in expected]
    # A GPU adds some gradients up in no fixed order, so single steps drift apart by percents even with no kill.
    # Weights, moments or data that were restored wrongly would move all the steps after the resume.
    differences = [abs(ours / theirs - 1) for (_, ours), (_, theirs) in zip(found, expected, strict=True)]
    after_resume = statistics.median(differences[every : every + 10])
    assert after_resume < 0.01, f"After the resume the loss differs from the straight run's by {after_resume:.1%}."
    return {"difference_after_resume": after_resume, "largest_difference": max(differences)}


def speed(stage):
    """Llama 3.2 1B at 2 x 4,096 tokens a device: on one GPU, and then on all of them with FSDP."""
    stage.case("one device", measure, stage, "maxtrn")
    if (count := len(stage.devices)) > 1:
        stage.case(f"{count} devices", measure, stage, "maxtrn", count)


def speed_fp8(stage):
    """The same on one GPU, with FP8 products."""
    stage.case("one device", measure, stage, "maxtrn, fp8")


def peer(stage):
    """The same on one GPU in Transformers, and the ratio to it of the `speed` stage, if that has run."""
    for mode in ("eager",) if stage.is_rehearsal else ("compiled", "eager"):
        stage.case(mode, measure_peer, stage, f"Transformers, {mode}, bf16")


def measure(stage, name, count=1):
    from contenders import FP8, Contender

    if name == FP8:
        skip_without_fp8(stage)
    overrides = [*(TINY + " model.vocab_size=256" if stage.is_rehearsal else LLAMA_1B).split(), "checkpoint.every=0"]
    overrides += [f"data.batch_size={2 * count}", f"mesh.fsdp={count}", f"mesh.cpu_devices={count}"]
    with contextlib.ExitStack() as stack:
        contender = Contender(name, overrides, stack, only_first_gpu() if count == 1 else {})
        rate = statistics.median(contender.run(0.05 if stage.is_rehearsal else 3)[name] for _ in range(5))
    result = {"about": contender.facts["about"], "tokens_per_second": rate, "peak_gib": contender.peak_bytes / 2**30}
    if kernels := contender.facts.get("kernels"):
        assert "failed verification" not in kernels, (
            f"It ran with {kernels}, at {rate:,.0f} tokens/s. See `maxtrn check`."
        )
        result["kernels"] = kernels
    if per_token := contender.facts.get("mfu_per_token_per_second"):
        result |= {"mfu": per_token * rate, "target_mfu": TARGET_MFU}
    return result


def measure_peer(stage, name):
    program = "import torch, transformers; print(torch.cuda.is_available())"
    answer = run_python("-c", program, statuses=(0, 1)).stdout.strip()
    if answer != "True" and not (answer and stage.is_rehearsal):
        raise Skipped("this build of torch does not see the GPU" if answer else "torch or Transformers is missing")
    result, ours = measure(stage, name), stage.folder / "speed.json"
    speed = json.loads(ours.read_text()) if ours.exists() else {}
    ours = speed["cases"].get("one device", {}) if speed.get("rehearsal") == stage.is_rehearsal else {}
    if "tokens_per_second" in ours:
        result |= {"maxtrn_ratio": ours["tokens_per_second"] / result["tokens_per_second"], "target": TARGET_RATIO}
    return result


def only_first_gpu():
    names = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
    first = next((os.environ[name] for name in names if os.environ.get(name)), "0").partition(",")[0]
    return dict.fromkeys(names, first)


STAGES = {stage.__name__: stage for stage in (kernels, steps, training, speed, speed_fp8, peer)}


def run_here(name, folder, is_rehearsal):
    stage = Stage(name, folder, is_rehearsal)
    stage.results["devices"] = stage.devices
    if stage.devices[0] == "cpu" and not is_rehearsal:
        sys.exit("JAX sees no GPU here. To try the stages on a CPU, add --rehearse.")
    STAGES[name](stage)
    stage.results["finished"] = True
    stage.save()
    return int(any(case["outcome"] == "failed" for case in stage.results["cases"].values()))


def run_with_a_deadline(name, arguments):
    """Whether the stage passed. It gets a process group, so that all it started can be stopped with it."""
    print(f"{name}: {STAGES[name].__doc__}", flush=True)
    command = [sys.executable, __file__, name, "--results", arguments.results, "--here"]
    with subprocess.Popen(command + ["--rehearse"] * arguments.rehearse, start_new_session=True) as process:
        try:
            return process.wait(STAGE_SECONDS) == 0
        except subprocess.TimeoutExpired:
            print(f"  Stopped after {STAGE_SECONDS} s. The cases that had ended are kept.", flush=True)
            return False
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"default: all of {', '.join(STAGES)}")
    parser.add_argument("--results", type=Path, default=ROOT / "build/gpu-results", metavar="FOLDER")
    parser.add_argument("--rehearse", action="store_true", help="run on a CPU, with tiny shapes")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - set(STAGES):
        parser.error(f"there is no stage {unknown.pop()!r}; choose from {', '.join(STAGES)}")
    arguments.results.mkdir(parents=True, exist_ok=True)
    if arguments.rehearse:
        os.environ["JAX_PLATFORMS"] = "cpu"
    if arguments.here:
        return run_here(arguments.stages[0], arguments.results, arguments.rehearse)
    failed = [name for name in arguments.stages or STAGES if not run_with_a_deadline(name, arguments)]
    print(f"Failed: {', '.join(failed)}." if failed else "Passed.", f"The results are in {arguments.results}.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
