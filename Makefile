PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
CORE := setup.py src/riffle8/backends/cpu/build.py $(wildcard src/riffle8/backends/cpu/csrc/*)

.PHONY: demo test lint

demo: $(VENV)/.installed
	$(BIN)/riffle8 generate HuggingFaceTB/SmolLM2-135M-Instruct --compare

test: $(VENV)/.installed
	$(BIN)/python -m pytest -n auto --maxprocesses 8

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: pyproject.toml requirements-dev.txt $(CORE)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt
	touch $@
