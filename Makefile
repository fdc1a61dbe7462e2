PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-install lint

demo: $(VENV)/installed
	$(BIN)/python examples/grpo.py $(ARGS)

test: $(VENV)/installed
	$(BIN)/pytest $(ARGS)

test-install: $(VENV)/installed
	$(BIN)/pytest -m install tests/installation $(ARGS)

lint: $(VENV)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[test,lint]"
	touch $@
