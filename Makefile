PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-gpu test-oldest lint bench

demo: .venv/.examples
	$(BIN)/python tools/train.py --config-file configs/digits/point_cls.py

test: lint
	$(BIN)/pytest -q -n 2 -m "not slow"

test-slow: .venv/.dev
	$(BIN)/pytest -q -m slow

# Where torch is installed already: make test-gpu GPU_PYTHON=python, after pip install ".[dev]".
GPU_PYTHON ?= $(BIN)/python
test-gpu: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),.venv/.dev)
	$(GPU_PYTHON) -m benchmarks.gpu_report

# The core tests on Python 3.10 and torch 2.5.1, with each dependency at its lower bound.
CORE := tests/engines/test_*.py tests/checkpoint tests/config tests/optim tests/evaluation tests/parallel tests/utils tests/datasets/loading \
	tests/engines/hooks/test_ema.py tests/writers/test_logs.py tests/cli/test_train.py tests/test_golden.py
test-oldest: .oldest/.installed
	.oldest/bin/python -m pytest -q -n 2 -m "not slow" $(CORE)

.oldest/.installed: pyproject.toml
	micromamba create -y -q -p ./.oldest -c conda-forge python=3.10 'pytorch=2.5.1=cpu_mkl*' pip
	grep -oE '[A-Za-z0-9-]+(\[[a-z]+\])?>=[0-9.]+' pyproject.toml | grep -vE '^(torch|setuptools)>' \
		| sed -E 's/\[.*\]//; s/>=/==/' > .oldest/bounds.txt
	.oldest/bin/python -m pip install --quiet --constraint .oldest/bounds.txt --editable ".[examples,points,report]" \
		pytest pytest-xdist hypothesis
	touch $@

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp per extra, so that a second run installs nothing.
.venv/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
