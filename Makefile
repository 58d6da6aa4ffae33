PYTHON ?= python3
VENV ?= .venv
# Extra pip requirements, as in: make test-core VENV=build/old PINS=jax==0.9.0
PINS ?=
CONFIG ?= configs/base.py
# The path of a uv to install with, in place of pip.
UV ?=
# The extra that gives JAX the GPU: cuda13, cuda12 or rocm.
GPU ?= cuda13
COMPILE_VENV ?= build/compile
BIN := $(abspath $(VENV))/bin
PIP := "$(BIN)/python" -m pip install --quiet
INSTALL := $(if $(UV),"$(UV)" pip install --quiet --python "$(BIN)/python",$(PIP))

.PHONY: train install test test-full test-core test-compile test-gpu install-gpu lint docs interface

train: $(VENV)/.run
	"$(BIN)/python" -m maxtrn.train $(CONFIG) $(ARGS)

install: $(VENV)/.dev

test: $(VENV)/.dev
	"$(BIN)/python" -m pytest -m "not slow" -n auto --dist loadfile $(ARGS)

test-full: $(VENV)/.dev
	"$(BIN)/python" -m pytest -m slow -n auto --dist loadfile $(ARGS)

# The tests that touch what differs between releases of JAX. They need no oracle, and so only a small environment.
test-core: $(VENV)/.run
	$(INSTALL) hypothesis pytest pytest-timeout
	"$(BIN)/python" -c "import jax; print('JAX', jax.__version__)"
	"$(BIN)/python" -m pytest -m core -p no:cacheprovider $$(grep -rl --include='test_*.py' mark.core tests) $(ARGS)

# Needs no package index once `make install-gpu` has run. ARGS may name stages, or be --rehearse.
test-gpu: $(VENV)/.$(GPU)
	"$(BIN)/python" tests/support/gpu_stages.py $(ARGS)

install-gpu: $(VENV)/.$(GPU)

# Puts tiny models through XLA's GPU compiler, with no GPU. The extra pins JAX, so it gets an environment of its own.
test-compile:
	test -x "$(COMPILE_VENV)/bin/python" || $(PYTHON) -m venv "$(COMPILE_VENV)"
	$(if $(UV),"$(UV)" pip install --python "$(COMPILE_VENV)/bin/python","$(COMPILE_VENV)/bin/python" -m pip install) \
		--quiet --editable ".[compile]" hypothesis pytest pytest-timeout pytest-xdist
	"$(COMPILE_VENV)/bin/python" -c "import jax; print('JAX', jax.__version__)"
	MAXTRN_TEST_GPU_COMPILER=1 "$(COMPILE_VENV)/bin/python" -m pytest -n auto -p no:cacheprovider \
		tests/tools/check/test_gpu_compiler.py $(ARGS)

# mypy and import-linter read the unpacked wheel, where kernels/ and configs/ lie inside the package.
lint: $(VENV)/.dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	rm -rf build/wheel
	"$(BIN)/python" -m hatchling build -t wheel -d build/wheel
	cd build/wheel && "$(BIN)/python" -m zipfile -e *.whl .
	cd build/wheel && "$(BIN)/mypy" --config-file ../../pyproject.toml --cache-dir ../mypy maxtrn
	cd build/wheel && "$(BIN)/lint-imports" ../../pyproject.toml --no-cache --no-logo

docs: $(VENV)/.dev
	"$(BIN)/python" tests/support/reference.py > docs/reference.md
	"$(BIN)/python" -m maxtrn.config.reference > docs/config.md
	"$(BIN)/python" -m maxtrn.config.dialects.report docs/migrating.md

# Adds what is new to the pinned public interface.
interface: $(VENV)/.dev
	"$(BIN)/python" tests/support/interface.py

$(VENV)/.run: pyproject.toml
	test -x "$(BIN)/python" || $(PYTHON) -m venv "$(VENV)"
	$(INSTALL) --editable . $(PINS)
	touch $@

# torch comes by pip, whose settings may name a build for the CPU. uv does not read them.
$(VENV)/.dev: $(VENV)/.run
	$(if $(UV),$(PIP) --no-compile --no-deps $$(grep -o 'torch==[0-9.]*' pyproject.toml))
	$(INSTALL) --editable ".[dev]" $(PINS)
	touch $@

$(VENV)/.$(GPU): $(VENV)/.dev
	$(INSTALL) --editable ".[$(GPU)]" $(PINS)
	touch $@
