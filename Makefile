PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt $(PIP_OPTIONS)
SETUP := pyproject.toml setup.py constraints.txt $(wildcard tabload/kernels/native/*)

.PHONY: demo test lint sanitize

demo: $(VENV)/.installed
	$(BIN)/python examples/flights.py

test: $(VENV)/.installed-for-tests
	$(BIN)/python -m pytest -q --numprocesses 3 --dist worksteal

lint: $(VENV)/.installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

sanitize: $(VENV)/.installed-for-tests
	bash .ci/sanitize $(abspath $(BIN))/python

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(SETUP) | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.installed-for-tests: $(SETUP) | $(BIN)/python
	$(INSTALL) --editable ".[test]"
	touch $@ $(VENV)/.installed
