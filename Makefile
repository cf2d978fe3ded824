PYTHON ?= python3
BIN := .venv/bin
# Test files run side by side. Most of them start several ranks, so more than a few gains nothing.
JOBS ?= 2
SELECTION = -m 'not slow'

.PHONY: demo test test-all lint bench gpu-check gpu-kit

demo: .venv/.base
	$(BIN)/fastload demo

# The tests start hundreds of processes, each of which would otherwise compile the package's bytecode again.
test: .venv/.dev
	$(BIN)/python -m compileall -q fastload fastload/converters/
	$(BIN)/pytest -n $(JOBS) --dist worksteal $(SELECTION)

test-all: SELECTION =
test-all: test

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# IMAGES is any folder of JPEG photographs. Results go to results/.
bench: .venv/.dev
	@test -d "$(IMAGES)" || { echo 'Name a folder of photographs: make bench IMAGES=FOLDER' >&2; exit 2; }
	$(BIN)/pip install --quiet -e '.[peers]'
	$(BIN)/python -m benchmarks.loaders "$(IMAGES)"
	$(BIN)/python -m benchmarks.workers "$(IMAGES)"
	$(BIN)/python -m benchmarks.scale "$(IMAGES)"

gpu-check: .venv/.dev
	$(BIN)/python benchmarks/gpu_check.py $(if $(IMAGES),--images "$(IMAGES)") $(if $(DEVICE),--device $(DEVICE)) \
		$(if $(PARTS),--parts $(PARTS))

# Gathers in gpu-kit/ what a GPU machine without a network lacks for gpu-check.
gpu-kit:
	$(PYTHON) -m benchmarks.gpu_kit gather

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fastload needs Python 3.11 or later: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e .
	@touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e '.[dev]'
	@touch $@ .venv/.base
