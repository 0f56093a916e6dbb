PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# `make UV=uv ...` installs with uv, as CI does. It is faster, but does not read pip's settings.
ifdef UV
INSTALL := $(UV) pip install --python $(BIN)/python --reinstall-package tabload
else
INSTALL := $(BIN)/python -m pip install
endif
INSTALL += --quiet --constraint constraints.txt $(PIP_OPTIONS)
SETUP := pyproject.toml setup.py constraints.txt $(wildcard tabload/kernels/native/*)

.PHONY: demo test test-all docs lint sanitize wheel

demo: $(VENV)/.installed
	$(BIN)/python examples/flights.py

test: $(VENV)/.installed-for-tests
	$(BIN)/python -m pytest -q --numprocesses 3 --dist worksteal

test-all: export TABLOAD_ALL_TESTS = 1
test-all: test

docs: $(VENV)/.installed-for-docs
	$(BIN)/mkdocs build

lint: $(VENV)/.installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

sanitize: $(VENV)/.installed-for-tests
	bash .ci/sanitize $(abspath $(BIN))/python

wheel: $(VENV)/.installed-for-wheels
	bash .ci/wheel $(abspath $(BIN))

$(BIN)/python:
	$(PYTHON) -m venv $(if $(UV),--without-pip) $(VENV)

$(VENV)/.installed-for-wheels: constraints.txt | $(BIN)/python
	$(INSTALL) abi3audit auditwheel build patchelf "setuptools>=77"
	touch $@

$(VENV)/.installed: $(SETUP) | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.installed-for-docs: $(SETUP) | $(BIN)/python
	$(INSTALL) --editable ".[docs]"
	touch $@ $(VENV)/.installed

$(VENV)/.installed-for-tests: $(SETUP) | $(BIN)/python
	$(INSTALL) --editable ".[test,docs]"
	touch $@ $(VENV)/.installed $(VENV)/.installed-for-docs
