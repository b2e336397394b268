# Every target sets up its own environment. uv does the installing because it is quick; plain
# `pip install .` gives the same packages.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST_ARGS ?=

.PHONY: demo test lint

demo: $(VENV)/.installed
	@rm -rf nemo_experiments/demo
	@$(BIN)/nemo-mm train +conf=demo
	@$(BIN)/nemo-mm evaluate nemo_experiments/demo
	@$(BIN)/nemo-mm evaluate nemo_experiments/demo --shuffle-media | tail -n 1

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest $(PYTEST_ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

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
