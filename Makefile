PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
ARGS ?= mesh=2x4 precision=bf16
BIN := $(VENV)/bin

.PHONY: run test lint

run: $(VENV)/.core
	$(BIN)/python train.py $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n 2 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/lint-imports
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install "$(TORCH)" -e .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install "$(TORCH)" -e ".[dev]"
	touch $@ $(VENV)/.core
