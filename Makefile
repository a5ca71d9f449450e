# `sudo make demo` and `sudo make test` install all that they need, system packages included.

PYTHON ?= /usr/bin/python3
BIN := .venv/bin
HOOKS := anycastd/datapath/hooks.bpf.o

.PHONY: demo test lint wheel setup packages clean

demo: setup
	$(BIN)/anycast-lab run split-path route-change

test: setup
	$(BIN)/pytest $(PYTEST_ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

wheel: setup
	$(BIN)/python -m build --wheel

setup: $(HOOKS)

packages:
	@scripts/install-packages

.venv/installed: pyproject.toml | packages
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("anycast-tcp needs Python 3.11 or newer: name one with PYTHON=.")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@

$(HOOKS): $(wildcard kernel/bpf/*) scripts/build_hook.py .venv/installed
	$(BIN)/python scripts/build_hook.py

clean:
	rm -rf .venv dist $(HOOKS) .hypothesis .mypy_cache .pytest_cache .ruff_cache
