# Every target sets up its own environment. uv does the installing because it is quick; plain
# `pip install .` gives the same packages.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST_ARGS ?=

.PHONY: demo test lint gpu

demo: $(VENV)/.installed
	@rm -rf nemo_experiments/demo
	@$(BIN)/nemo-mm train +conf=demo
	@$(BIN)/nemo-mm evaluate nemo_experiments/demo
	@$(BIN)/nemo-mm evaluate nemo_experiments/demo --shuffle-media | tail -n 1

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal $(PYTEST_ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs one GPU of 80 GB and no network. Where all is installed already: make gpu GPU_PYTHON=python
GPU_PYTHON ?= $(BIN)/python

gpu: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),$(VENV)/.installed-dev)
	$(GPU_PYTHON) -m pytest tests/engine/test_gpu.py --numprocesses auto --maxprocesses 10
	$(GPU_PYTHON) -m benchmarks.against_trl sft dpo --model 3b --samples 160 --batch 32

$(BIN)/uv:
	@echo "Creating $(VENV)"
	@$(PYTHON) -m venv $(VENV)
	@$(BIN)/python -m pip install --quiet --quiet --disable-pip-version-check uv

# Without bytecode, every process would spend half a minute importing Megatron.
INSTALL = $(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --editable

$(VENV)/.installed: pyproject.toml | $(BIN)/uv
	@echo "Installing nemo_mm into $(VENV); the first time takes a few minutes"
	@$(INSTALL) .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/uv
	@echo "Installing nemo_mm and its development tools into $(VENV)"
	@$(INSTALL) '.[dev]'
	@touch $@ $(VENV)/.installed
