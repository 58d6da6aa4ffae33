"""What a run on a CPU does by default to save memory and time."""

import platform
import re

import jax
import jax.numpy as jnp
import pytest

import maxtrn
from helpers import python
from maxtrn.hardware import environment, runtime
from maxtrn.layers.rotary import RotaryConfig
from maxtrn.pretrained.resolving import resolve
from maxtrn.training.setup import make_layout

LARGE = "model.layers=8 model.width=256 model.heads=4"


@pytest.mark.parametrize(
    ("overrides", "data", "fsdp"),
    [
        (LARGE, 1, 4),
        ("model.layers=12 model.width=198 model.heads=3", 2, 2),
        ("model.layers=1 model.width=64", 4, 1),
        (f"{LARGE} mesh.data=4", 4, 1),
        (f"{LARGE} mesh.cpu_devices=4", 4, 1),
        (f"{LARGE} mesh.zero1=true", 4, 1),
        (f"{LARGE} mesh.tensor=2", 2, 1),
    ],
)
def test_the_cores_share_one_copy_of_a_large_model_unless_a_mesh_is_given(overrides, data, fsdp, monkeypatch):
    monkeypatch.setattr(runtime, "useful_cpu_devices", lambda: 4)
    sizes = make_layout(resolve(maxtrn.load_config("base", overrides.split()))).mesh.shape
    assert (sizes["data"], sizes["fsdp"]) == (data, fsdp)


def test_the_scheduler_that_saves_memory_is_chosen_unless_the_user_has_chosen():
    ours = "--xla_cpu_enable_concurrency_optimized_scheduler=false"
    assert environment.cpu_defaults({"XLA_FLAGS": "--other=1"}) == {"XLA_FLAGS": f"{ours} --other=1"}
    for own in (ours, ours.replace("false", "true"), "--xla_cpu_scheduler_type=CPU_SCHEDULER_TYPE_DEFAULT"):
        assert environment.cpu_defaults({"XLA_FLAGS": own}) == {"XLA_FLAGS": own}
    assert environment.cpu_defaults({"XLA_FLAGS": "flags.txt"}) == {}


def test_the_sines_of_a_rotation_are_computed_once_for_all_their_readers():
    def rotate(positions, queries, keys):
        rotation = RotaryConfig(8, 100.0).rotation_at(positions)
        return rotation.apply(queries), rotation.apply(keys)

    arrays = jnp.zeros((2, 16), int), jnp.zeros((2, 16, 4, 8)), jnp.zeros((2, 16, 2, 8))
    assert len(re.findall(r" sine\(", jax.jit(rotate).lower(*arrays).compile().as_text())) == 1


STEPS = """
import sys, psutil, maxtrn
settings = "model.layers=1 model.width=8 model.heads=2 model.vocab_size=16384 data.batch_size=8 data.seq_len=512"
settings += " data.train=synthetic data.holdout=0 train.steps=8 train.sample_tokens=0 optimizer.name=sgd"
config = maxtrn.load_config("base", [*settings.split(), "mesh.cpu_devices=2", f"run.dir={sys.argv[1]}"])
print(*[psutil.Process().memory_info().rss >> 20 for _ in maxtrn.Trainer(config).steps()])
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is told to keep freed memory")
def test_freed_temporaries_do_not_pile_up(tmp_path):
    """A device's logits take 128 MiB. With nothing released, the process grew by several times that."""
    resident = [int(size) for size in python("-c", STEPS, tmp_path).stdout.splitlines()[-1].split()]
    assert len(resident) == 8 and max(resident) - resident[0] < 400


FREED_LATE = """
import ctypes, threading, psutil
from maxtrn.hardware import heap
heap.keep_freed_memory()
library, workspace, size = heap._glibc(), heap.Workspace(), 2**30
workspace.prepare(size, 1)
before = psutil.Process().memory_info().rss
block = library.malloc(size)
ctypes.memset(block, 1, size)
threading.Timer(0.02, library.free, [block]).start()
workspace.prepare(size, 1)
print((psutil.Process().memory_info().rss - before) >> 20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is told to keep freed memory")
def test_a_block_that_is_freed_late_is_released_before_the_next_step():
    assert int(python("-c", FREED_LATE).stdout) < 100


def test_a_users_own_loop_leaves_malloc_as_it_is(monkeypatch):
    told = []
    monkeypatch.setattr(runtime.heap, "keep_freed_memory", lambda: told.append(True))
    maxtrn.Layout.create()
    assert not told
    make_layout(resolve(maxtrn.load_config("base")))
    assert told
