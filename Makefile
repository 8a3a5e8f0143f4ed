PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
ARGS ?= mesh=2x4 precision=bf16
WHEELS ?= .whl
FOR_PYTHON ?= 3.12
FOR_MACHINE ?= x86_64
BIN := $(VENV)/bin

.PHONY: run test test-all lint gpu-check gpu-check-wheels

run: $(VENV)/.core
	$(BIN)/python train.py $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n 2 --dist loadfile -m "not exhaustive"

test-all: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n 2 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# With the Python that you already have, and no network. See docs/gpu_check.md.
gpu-check:
	@$(PYTHON) -m benchmarks.gpu_check --wheels "$(WHEELS)" $(CHECK_ARGS)

gpu-check-wheels:
	$(PYTHON) -m benchmarks.gpu_check_wheels "$(WHEELS)" --python-version $(FOR_PYTHON) --machine $(FOR_MACHINE)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install "$(TORCH)" -e .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install "$(TORCH)" -e ".[dev]"
	touch $@ $(VENV)/.core
