# Every target sets up its own environment. uv does the installing because it is quick; plain
# `pip install .` gives the same packages.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST_ARGS ?=
# Further requirements for a new environment, such as transformers==5.17.0.
PINS ?=

.PHONY: demo test test-slow lint gpu gpu-headline gpu-lora gpu-qlora gpu-tests gpu-sft gpu-dpo \
  gpu-qwen-sft gpu-qwen-dpo

# The demo imports a quarter of the installed code, so only that is compiled, when it is first used.
DEMO = env -u PYTHONDONTWRITEBYTECODE $(BIN)/nemo-mm
# An evaluation spends most of its time on imports, which use one core, so the two run side by side.
EVALUATE = OMP_NUM_THREADS=1 $(DEMO) evaluate nemo_experiments/demo

demo: $(VENV)/.installed
	@rm -rf nemo_experiments/demo
	@$(DEMO) train +conf=demo
	@$(EVALUATE) --shuffle-media >nemo_experiments/demo/shuffled.log 2>&1 & \
	  $(EVALUATE); status=$$?; \
	  wait $$! || { cat nemo_experiments/demo/shuffled.log; exit 1; }; \
	  grep "shuffled media" nemo_experiments/demo/shuffled.log && exit $$status

# An editable install brings no bytecode of ours, and some machines write none by themselves.
PYTEST = $(BIN)/python -m compileall -q nemo_mm benchmarks tests/support && \
  $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

test: $(VENV)/.installed-dev
	$(PYTEST) -m "not slow" $(PYTEST_ARGS)

test-slow: $(VENV)/.installed-dev
	$(PYTEST) -m slow $(PYTEST_ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs one GPU of 80 GB and no network. Where all is installed already: make gpu GPU_PYTHON=python
# The parts run in the order of their worth, each with a time limit, and each even if another fails.
# `make gpu GPU_SIZE=tiny` rehearses them on a CPU.
GPU_PYTHON ?= $(BIN)/python
GPU_SIZE ?= full
GPU_PARTS := gpu-headline gpu-lora gpu-qlora gpu-tests gpu-sft gpu-dpo gpu-qwen-sft gpu-qwen-dpo
ifeq ($(GPU_SIZE),tiny)
HEADLINE := tiny --batch 4 --steps 3
LORA := $(HEADLINE)
COMPARISON := --model tiny --samples 8 --batch 4 --peer-micro-batches 2
QWEN := --model qwen3_vl_tiny --samples 8 --batch 4 --peer-micro-batches 2
else
HEADLINE := 3b
LORA := 7b --steps 5
COMPARISON := --model 3b --samples 160 --batch 32
QWEN := --model qwen3_vl_2b --samples 160 --batch 32
# Beside its reference, TRL has room for fewer pairs than samples.
gpu-dpo: COMPARISON += --peer-micro-batches 1 2
endif
# Bytecode is kept even where the packages came without, and no rank starts a pool of compilers.
within = env -u PYTHONDONTWRITEBYTECODE PYTHONUNBUFFERED=1 TORCHINDUCTOR_COMPILE_THREADS=1 \
  timeout --verbose --kill-after 10 $(1) $(GPU_PYTHON)

gpu:
	@$(MAKE) --no-print-directory --keep-going --jobs 1 $(GPU_PARTS)

$(GPU_PARTS): $(if $(filter $(BIN)/python,$(GPU_PYTHON)),$(VENV)/.installed-dev)

gpu-headline:
	$(call within,180) -m benchmarks.headline $(HEADLINE)

gpu-lora:
	$(call within,240) -m benchmarks.headline $(LORA) --lora

gpu-qlora:
	$(call within,360) -m benchmarks.headline $(LORA) --qlora

gpu-tests:
	$(call within,580) -m pytest tests/engine/test_gpu.py --verbose --numprocesses auto \
	  --maxprocesses 8 --dist worksteal -o faulthandler_timeout=240

gpu-sft gpu-dpo: gpu-%:
	$(call within,580) -m benchmarks.against_trl $* $(COMPARISON)

gpu-qwen-sft gpu-qwen-dpo: gpu-qwen-%:
	$(call within,580) -m benchmarks.against_trl $* $(QWEN)

$(BIN)/uv:
	@echo "Creating $(VENV)"
	@$(PYTHON) -m venv $(VENV)
	@$(BIN)/python -m pip install --quiet --quiet --disable-pip-version-check uv

INSTALL = $(BIN)/uv pip install --quiet --python $(BIN)/python
# Only its Python layer, for the tests. Their stand-in follows the private calls of this version.
TE_WHEEL := transformer-engine==2.21.0

$(VENV)/.installed: pyproject.toml | $(BIN)/uv
	@echo "Installing nemo_mm into $(VENV); the first time, this downloads about 3 GB"
	@$(INSTALL) --editable .
	@touch $@

# Without bytecode, every test's process would spend half a minute importing Megatron. uv compiles
# only what it installs, so compileall does what `make demo` has left.
$(VENV)/.installed-dev: pyproject.toml Makefile | $(BIN)/uv
	@echo "Installing nemo_mm and its development tools into $(VENV)"
	@$(INSTALL) --compile-bytecode --editable '.[dev]' $(PINS)
	@$(BIN)/python -W ignore -m compileall -qq -j 0 $(VENV)/lib || true
	@$(INSTALL) --compile-bytecode --no-deps --target $(VENV)/transformer-engine $(TE_WHEEL)
	@touch $@ $(VENV)/.installed
