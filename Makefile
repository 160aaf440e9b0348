PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

TESTS ?= tests
SEMANTIC := tests/conformance tests/runtime tests/staging tests/state

.PHONY: demo test lint matrix benchmark published

demo: $(VENV)/.demo
	$(BIN)/python examples/digits.py

test: $(VENV)/.test
	$(BIN)/python -m pytest -q -n 2 $(TESTS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# PYENV_VERSION lets pyenv's shim find an interpreter that is not the selected one.
test-3.%:
	PYENV_VERSION=3.$* $(MAKE) test PYTHON=python3.$* VENV=.venv3$*

# jax2onnx holds other packages back, so it gets an environment of its own.
onnx-3.%:
	PYENV_VERSION=3.$* $(MAKE) .venvonnx3$*/.onnx PYTHON=python3.$* VENV=.venvonnx3$*
	$(MAKE) test VENV=.venvonnx3$* TESTS=tests/export/test_onnx.py

matrix: test-3.11 test-3.12 test-3.13 test-3.14 onnx-3.11 onnx-3.13
	JAX_ENABLE_X64=1 $(MAKE) test-3.11 TESTS="$(SEMANTIC)"
	JAX_CHECK_TRACER_LEAKS=1 $(MAKE) test-3.11 TESTS="$(SEMANTIC)"

benchmark: $(VENV)/.bench
	$(BIN)/python -m benchmarks

published: $(VENV)/.published
	$(BIN)/python -m benchmarks.published

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Each stamp records that the extra of that name is installed.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@
