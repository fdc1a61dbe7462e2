PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Whole files go to each worker, in the order of tests/conftest.py, so that they share their fixtures.
PARALLEL := --numprocesses auto --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-slow test-gpu lint

demo: $(VENV)/installed
	$(BIN)/python examples/grpo.py $(ARGS)

test: $(VENV)/installed
	$(BIN)/pytest $(PARALLEL) -m "not slow and not install" $(ARGS)

test-slow: $(VENV)/installed
	$(BIN)/pytest $(PARALLEL) -m "slow or install" $(ARGS)

test-gpu: $(VENV)/installed
	$(BIN)/pytest --require-gpu -m "gpu or any_device" $(ARGS)

lint: $(VENV)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[test,lint]"
	touch $@
