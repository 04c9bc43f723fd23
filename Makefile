PYTHON ?= python3
BIN := .venv/bin
PACKAGES := benchmarks calibration cli contractions edge evaluation export optimisation release training

.PHONY: demo quick test test-arm lint types

demo: .venv/installed-demo
	$(BIN)/hanet demo

quick: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not integration"

# The tests start many processes, and where Python may not write bytecode, each would compile the source again.
test: lint types
	$(BIN)/python -m compileall -q $(PACKAGES) figures
	$(BIN)/pytest --numprocesses 4 --dist worksteal

test-arm: .venv/installed
	tests/arm/run $(BIN)/python

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# The code folders install under one import name, which mypy sees through a link.
types: .venv/installed
	@links=$$(mktemp -d) && trap 'rm -r "$$links"' EXIT && ln -s "$(CURDIR)" "$$links/hanet" && \
	MYPYPATH="$$links" $(BIN)/mypy $(addprefix -p hanet.,$(PACKAGES)) -p figures

.venv/installed: EXTRAS := all,dev
.venv/installed-demo: EXTRAS := export
.venv/installed .venv/installed-demo: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$(EXTRAS)]'
	touch $@
