import os
import shutil
import tempfile

# Before JAX loads. Child processes inherit these, and with them one compile cache.
CACHE = tempfile.mkdtemp(prefix="maxtrn-tests-")
os.environ.update(MAXTRN_CACHE=CACHE, JAX_PLATFORMS="cpu", AWS_EC2_METADATA_DISABLED="true")
# Tiny models spend their time compiling, not running.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"

import jax  # noqa: E402
import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

pytest.register_assert_rewrite("helpers", "meshes")

import maxtrn  # noqa: E402
from helpers import TEXTS, tiny, write_jsonl  # noqa: E402
from maxtrn.hardware import environment, host  # noqa: E402

# The CPU stays the default, and this process alone opens the accelerator, for the tests that ask for it.
if found := host.installed_accelerator():
    os.environ |= environment.defaults(
        found.vendor, environment.local_machine(os.environ), os.environ, environment.Wishes()
    )
    jax.config.update("jax_platforms", f"cpu,{found.vendor}")
jax.config.update("jax_num_cpu_devices", 8)
jax.devices()
settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """An accelerator takes one process at a time."""
    return 0 if host.installed_accelerator() or host.cores() == 1 else min(4, host.cores())


def pytest_unconfigure():
    shutil.rmtree(CACHE, ignore_errors=True)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("data") / "corpus.jsonl", TEXTS)


@pytest.fixture
def config(corpus, tmp_path):
    """Makes the tiny config, with overrides, in this test's own run directory."""
    return lambda *overrides: maxtrn.load_config("base", [*tiny(corpus, tmp_path / "run"), *overrides])


@pytest.fixture(scope="session")
def straight(corpus, tmp_path_factory):
    """A Trainer that ran the tiny config without a break. Tests only read it."""
    trainer = maxtrn.Trainer(maxtrn.load_config("base", tiny(corpus, tmp_path_factory.mktemp("straight"))))
    trainer.fit()
    return trainer
