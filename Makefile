# Each target but gpu-check sets up .venv first. Pass flags as ARGS="...".
PYTHON ?= python3
VENV_PYTHON = .venv/bin/python
INSTALL = $(VENV_PYTHON) -m pip install --quiet --constraint constraints.txt --editable
NEW_ENOUGH = -c 'import sys; sys.exit(sys.version_info < (3, 11))'

.PHONY: train test lint bench gpu-check afresh

train: .venv/installed
	$(VENV_PYTHON) train.py $(ARGS)

test: .venv/installed-dev
	$(VENV_PYTHON) -m pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

lint: .venv/installed-dev
	$(VENV_PYTHON) -m ruff check .
	$(VENV_PYTHON) -m ruff format --check .
	$(VENV_PYTHON) -m mypy

bench: .venv/installed-dev
	$(VENV_PYTHON) -m benchmarks.speed $(ARGS)

# With .venv if it is installed, and else with the Python that is there: it installs nothing.
gpu-check:
	$(if $(wildcard .venv/installed-dev),$(VENV_PYTHON),$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

# Made again if it is missing or too old.
.venv/made: $(if $(shell $(VENV_PYTHON) $(NEW_ENOUGH) 2>/dev/null && echo yes),,afresh)
	test -x $(VENV_PYTHON) && $(VENV_PYTHON) $(NEW_ENOUGH) || $(PYTHON) -m venv --clear .venv
	touch $@

afresh:
	@$(PYTHON) $(NEW_ENOUGH) || { echo "error: this needs Python 3.11 or later; name one, as in make PYTHON=python3.12"; exit 1; }

.venv/installed: pyproject.toml constraints.txt .venv/made
	$(INSTALL) .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt .venv/made
	$(INSTALL) '.[dev]'
	touch $@ .venv/installed
