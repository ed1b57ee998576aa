PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
PEERS := .venv/peers

.PHONY: help setup train test test-slow lint bench

help: ## list these targets
	@awk -F':.*## ' '/^[a-z-]+:.*## / {printf "  make %-9s %s\n", $$1, $$2}' Makefile

setup: $(INSTALLED) ## install samestep into .venv, editable, with its extras

train: $(INSTALLED) ## train on the built-in sample; ARGS='data.path=book.txt' for your own text
	$(BIN)/python train.py $(ARGS)

test: $(INSTALLED) ## run the quick tests; those on real data need SAMESTEP_DATA
	$(BIN)/python -m pytest -q -n 2 -m 'not slow' $(ARGS)

test-slow: $(INSTALLED) ## run the others: long launches, installing, and the docs' commands
	$(BIN)/python -m pytest -q -n 2 -m slow $(ARGS)

lint: $(INSTALLED) ## run ruff and mypy
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(PEERS) ## time against the baselines; needs SAMESTEP_DATA (docs/benchmarks.md)
	$(BIN)/python -m benchmarks $(ARGS)

$(INSTALLED): pyproject.toml constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -c constraints.txt -e '.[dev]'
	touch $@

$(PEERS): $(INSTALLED)
	$(BIN)/python -m pip install -c constraints.txt -e '.[bench]'
	$(BIN)/python -m pip install -c constraints.txt --no-deps joeynmt
	touch $@
