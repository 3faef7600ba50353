PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal
FAST_TESTS := $(addprefix tests/,critics objective pseudo_labels scores transport training/test_reference_runs.py)

.PHONY: demo test test-fast lint format api-docs types pytest gpu

demo: .venv/.installed
	$(BIN)/mada train

test: lint
	$(MAKE) --jobs=2 --no-print-directory types pytest

test-fast: lint
	$(PYTEST) $(FAST_TESTS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

format: .venv/.installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

api-docs: .venv/.installed-dev
	$(BIN)/python scripts/api_page.py

types: .venv/.installed-dev
	$(BIN)/mypy

pytest: .venv/.installed-dev
	$(PYTEST)

gpu: .venv/.installed-dev
	$(BIN)/python scripts/speed.py --device cuda --rounds 3 loop overhead critic
ifdef MADA_DATA
	$(BIN)/python scripts/tables.py resnet50_office31 data.shift=0 method=mada
endif
	$(PYTEST) tests/test_cuda.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@ .venv/.installed
