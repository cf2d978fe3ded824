PYTHON ?= python3
BIN := .venv/bin
# Many tests wait for other processes, so two cores keep three workers busy.
JOBS ?= 3

.PHONY: demo test test-quick lint bench gpu-check gpu-kit

demo: .venv/.base
	$(BIN)/fastload demo

# Without the bytecode, each fresh process may compile the package again. Workers take one test at a time, so that they
# finish together.
test: .venv/.dev
	$(BIN)/python -m compileall -q fastload fastload/converters/
	$(BIN)/pytest -n $(JOBS) --maxschedchunk 1 $(SELECTION)

test-quick: SELECTION = -m 'not slow'
test-quick: test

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
