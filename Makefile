PYTHON ?= $(or $(shell command -v python3.15),python3)
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: help demo test test-quick lint test-slow bench lock downloads

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 12

demo: $(INSTALLED) ## Watch a Ray cluster grow from zero workers and shrink again
	@$(BIN)/rayward demo

test: lint downloads ## Run lint, types, import layers and all tests but the slow ones
	$(BIN)/pytest -m "not slow" $(ARGS)

test-quick: $(INSTALLED) ## Run the tests that need no cluster and no download
	$(BIN)/pytest -m "not slow and not cluster" $(ARGS)

lint: $(INSTALLED) ## Run lint, types and import layers
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test-slow: downloads ## Run the slow tests
	$(BIN)/pytest -m slow $(ARGS)

bench: $(INSTALLED) ## Run the benchmarks; ARGS passes options
	$(BIN)/python -m benchmarks $(ARGS)

lock: $(INSTALLED) ## Bring requirements.lock in line with pyproject.toml; ARGS=--upgrade moves the pins
	$(BIN)/uv pip compile --quiet --system-certs --universal --python-version 3.15 --extra dev \
		--custom-compile-command "make lock" --output-file requirements.lock $(ARGS) pyproject.toml

downloads: $(INSTALLED)
	$(BIN)/python -c "from tests.harness import clusters; clusters.download_binaries()"
	$(BIN)/python -c "from tests.ui import browser; browser.find_chromium()"

$(BIN)/uv: .python-version
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 15) and sys.exit("Rayward needs Python 3.15 or later: make PYTHON=...")'
	$(PYTHON) -m venv --clear --without-pip .venv
	$(BIN)/python scripts/install_uv.py

$(INSTALLED): requirements.lock pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --system-certs --python $(BIN)/python --compile-bytecode --requirement requirements.lock
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --no-build-isolation --editable .
	@touch $@
