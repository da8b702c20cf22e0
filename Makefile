PYTHON ?= python3
BIN := .venv/bin

# Python compiles a module when it is first imported, and keeps the result. pip would compile them all.
INSTALL := -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

# Two workers fill two cores, so BLAS gets no threads.
pytest floors: export OMP_NUM_THREADS ?= 1

.PHONY: demo docs test pytest lint floors

demo: .venv/.package
	$(BIN)/python -m dalcrf

# The manual, as build/site/index.html. A broken link, or a public name that the reference lacks, fails it.
docs: .venv/.docs
	$(BIN)/mkdocs build

test: .venv/.test
	$(MAKE) --no-print-directory -j 2 lint pytest

pytest: .venv/.test
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/mkdocs build

# The tests, on the oldest versions that pyproject.toml allows. Those have wheels for Python 3.11.
floors: .venv-floors/.test
	.venv-floors/bin/python -m pytest -n 2 --dist worksteal $(TESTS)

.venv-floors/.test: pyproject.toml
	$(PYTHON) -m venv .venv-floors
	sed -n 's/^ *"\([a-z-]*\)>=\([0-9.]*\).*/\1==\2/p' pyproject.toml > .venv-floors/floors.txt
	.venv-floors/bin/python $(INSTALL) -c .venv-floors/floors.txt -e ".[test]"
	touch $@

.venv/.package: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) -e .
	touch $@

.venv/.docs: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) -e ".[docs]"
	touch $@ .venv/.package

# uv takes a third of pip's time, but does not read pip's settings, such as a private index.
.venv/.test: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) uv
	$(BIN)/uv pip install --quiet --python .venv -e ".[test,docs]" || $(BIN)/python $(INSTALL) -e ".[test,docs]"
	touch $@ .venv/.docs .venv/.package
