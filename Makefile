PYTHON ?= python3
BIN := .venv/bin
# Test files run side by side. Most of them start several ranks, so more than a few gains nothing.
JOBS ?= 2

.PHONY: demo test lint

demo: .venv/.base
	$(BIN)/fastload demo

test: .venv/.dev
	$(BIN)/pytest -n $(JOBS) --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fastload needs Python 3.11 or later: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e .
	@touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e '.[dev]'
	@touch $@ .venv/.base
