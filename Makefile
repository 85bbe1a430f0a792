# Each target sets up .venv first. Pass flags as ARGS="...".
PYTHON ?= python3
VENV_PYTHON = .venv/bin/python
INSTALL = $(VENV_PYTHON) -m pip install --quiet --constraint constraints.txt --editable

.PHONY: train test lint bench

train: .venv/installed
	$(VENV_PYTHON) train.py $(ARGS)

test: .venv/installed-dev
	$(VENV_PYTHON) -m pytest -n 2 $(ARGS)

lint: .venv/installed-dev
	$(VENV_PYTHON) -m ruff check .
	$(VENV_PYTHON) -m ruff format --check .
	$(VENV_PYTHON) -m mypy

bench: .venv/installed-dev
	$(VENV_PYTHON) -m benchmarks.speed $(ARGS)

$(VENV_PYTHON):
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(VENV_PYTHON)
	$(INSTALL) .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(VENV_PYTHON)
	$(INSTALL) '.[dev]'
	touch $@ .venv/installed
