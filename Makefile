PYTHON ?= python3
VENV ?= .venv
# Extra pip requirements, as in: make test-core VENV=build/old PINS=jax==0.9.0
PINS ?=
CONFIG ?= configs/base.py
BIN := $(abspath $(VENV))/bin

# These need none of the test oracles, and so no more than a small environment for each release of JAX.
CORE := $(addprefix tests/test_,$(addsuffix .py,check dispatch formats kernels neuron parallel step))

.PHONY: train test test-full test-core lint docs

train: $(VENV)/.run
	"$(BIN)/python" -m maxtrn.train $(CONFIG) $(ARGS)

test: $(VENV)/.dev
	"$(BIN)/python" -m pytest -m "not slow" -n auto --dist loadfile $(ARGS)

test-full: $(VENV)/.dev
	"$(BIN)/python" -m pytest -m slow -n auto --dist loadfile $(ARGS)

test-core: $(VENV)/.run
	"$(BIN)/python" -m pip install --quiet hypothesis pytest pytest-timeout
	"$(BIN)/python" -c "import jax; print('JAX', jax.__version__)"
	"$(BIN)/python" -m pytest -m "not slow" -p no:cacheprovider $(CORE) $(ARGS)

# mypy and import-linter read the unpacked wheel, where kernels/ and configs/ lie inside the package.
lint: $(VENV)/.dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	rm -rf build/wheel
	"$(BIN)/python" -m hatchling build -t wheel -d build/wheel
	cd build/wheel && "$(BIN)/python" -m zipfile -e *.whl .
	cd build/wheel && "$(BIN)/mypy" --config-file ../../pyproject.toml --cache-dir ../mypy maxtrn
	cd build/wheel && "$(BIN)/lint-imports" ../../pyproject.toml --no-cache --no-logo

docs: $(VENV)/.run
	"$(BIN)/python" -m maxtrn.config.reference > docs/config.md
	"$(BIN)/python" -m maxtrn.config.dialects.report docs/migrating.md

$(VENV)/.run: pyproject.toml
	test -x "$(BIN)/python" || $(PYTHON) -m venv "$(VENV)"
	"$(BIN)/python" -m pip install --quiet --editable . $(PINS)
	touch $@

$(VENV)/.dev: $(VENV)/.run
	"$(BIN)/python" -m pip install --quiet --editable ".[dev]" $(PINS)
	touch $@
