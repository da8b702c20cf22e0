PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint floors

demo: .venv/.package
	$(BIN)/python -m dalcrf

test: lint
	$(BIN)/python -m pytest -n 2 --dist loadfile

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests, on the oldest versions that pyproject.toml allows. Those have wheels for Python 3.11.
floors: .venv-floors/.test
	.venv-floors/bin/python -m pytest -n 2 --dist loadfile $(TESTS)

.venv-floors/.test: pyproject.toml
	$(PYTHON) -m venv .venv-floors
	sed -n 's/^ *"\([a-z-]*\)>=\([0-9.]*\).*/\1==\2/p' pyproject.toml > .venv-floors/floors.txt
	.venv-floors/bin/python -m pip install --quiet -c .venv-floors/floors.txt -e ".[test]"
	touch $@

.venv/.package: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -e .
	touch $@

.venv/.test: .venv/.package
	$(BIN)/python -m pip install --quiet -e ".[test]"
	touch $@
