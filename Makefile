PYTHON ?= python3
BIN := .venv/bin

.PHONY: install run test lint bench

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

run: install
	$(BIN)/paceline run examples/digits.yaml

# Three processes fill two cores, as many tests wait for a server or a lease.
test: install
	$(BIN)/pytest --numprocesses 3 --dist loadgroup --no-loadscope-reorder

# The peers get an environment of their own. ROWS picks some rows, as in `make bench ROWS=gpu`.
bench: install $(if $(filter gpu,$(ROWS)),,.peers/installed)
	$(BIN)/python -m benchmarks.race $(ROWS)

.peers/installed: benchmarks/race/peers.txt constraints.txt
	$(PYTHON) -m venv .peers
	.peers/bin/pip install --quiet --constraint constraints.txt --requirement $<
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
