# Each target makes $(VENV) and installs what it needs. PINS chooses versions: make test PINS="torch==2.11.0"
PYTHON ?= python3
VENV ?= .venv
PINS ?=
TESTS ?=

PYTEST = $(VENV)/bin/python -m pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-long lint

demo: $(VENV)/.installed
	$(VENV)/bin/python -m triton_ascend_port demo

test: $(VENV)/.installed-test
	$(PYTEST) $(TESTS)

test-long: $(VENV)/.installed-test
	$(PYTEST) -m long $(TESTS)

lint: $(VENV)/.installed-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --editable . $(PINS)
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --editable ".[$*]" $(PINS)
	touch $@ $(VENV)/.installed
