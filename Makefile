PYTHON ?= python3
BIN := .venv/bin

.PHONY: install pins run test test-all test-thorough test-compiled test-lowest lint bench bench-streaming client

install: .venv/installed

# pip would compile every file on one core, the packages' own tests too. It also passes over those for a newer Python.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -qq -j0 -x '/site-packages/.*/tests/' .venv/lib || true
	touch $@

# Pins what pyproject.toml now needs, for every platform. UPGRADE=--upgrade also takes the newest of all but torch.
# Two packages stay unpinned, as each build of torch asks for those of its own CUDA release.
pins: | $(BIN)/uv
	grep '^torch==' constraints.txt | $(BIN)/uv pip compile pyproject.toml --quiet --constraint - $(UPGRADE) \
		--all-extras --universal --python-version 3.11 --fork-strategy fewest \
		--no-emit-package cuda-bindings --no-emit-package cuda-toolkit \
		--no-header --no-annotate --output-file constraints.txt

# Not through `install`, which would fail where pyproject.toml has outgrown a pin.
$(BIN)/uv:
	$(MAKE) install

run: install
	$(BIN)/paceline run examples/digits.yaml

# A wheel for machines that only submit jobs.
client: install
	cd client && ../$(BIN)/python -m hatchling build --target wheel --directory ../dist

# Three processes fill two cores, as many tests wait for a server or a lease.
PYTEST := $(BIN)/pytest --numprocesses 3 --dist loadgroup --no-loadscope-reorder

test: install
	$(PYTEST) -m 'not slow'

test-all: install
	$(PYTEST) -m 'not thorough'

test-thorough: install
	$(PYTEST) -m thorough

# The conformance suite with every step compiled, and the longest tests of compiling. It takes about 45 minutes on two cores.
test-compiled: install
	TEST_COMPILED=1 $(BIN)/pytest --numprocesses 2 --timeout 1200 tests/trainers/test_conformance.py \
		tests/trainers/engine/test_compiling.py tests/e2e/scripts/test_sandbox.py

# A few tests that between them use every dependency, with each at the lowest version that pyproject.toml allows.
SMOKE := tests/control/test_broker.py tests/control/test_storage.py tests/api/test_commands.py \
	tests/api/test_operations.py tests/compatibility/test_upgrade.py tests/trainers/test_export.py \
	tests/trainers/data/test_builtins.py tests/trainers/data/test_tables.py

test-lowest: PROCESSES ?= 2
test-lowest: .lowest/installed
	.lowest/bin/python -m pytest --numprocesses $(PROCESSES) --dist loadgroup -k 'not sqlite and not 0.1.0 and not go_on_with_their_files' $(SMOKE)

# torch is too large to fetch twice, so it, peft (which requires it) and the test tools are borrowed from .venv.
# Indirect dependencies keep their pinned versions wherever the lowest ones allow it.
.lowest/installed: .venv/installed
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .lowest
	sed -n '/^dependencies/,/^]/ s/^ *"\(.*\)>=\([^,"]*\).*/\1==\2/p' pyproject.toml | grep -vE '^(torch|peft)=' > .lowest/bounds.txt
	cp constraints.txt .lowest/pins.txt
	$(BIN)/uv pip compile .lowest/bounds.txt --quiet --python .lowest --output-file .lowest/pins.txt
	$(BIN)/uv pip install --quiet --python .lowest --requirement .lowest/pins.txt
	$(BIN)/uv pip install --quiet --python .lowest --no-deps --editable .
	realpath .venv/lib/python*/site-packages > "$$(echo .lowest/lib/python*/site-packages)/borrowed.pth"
	touch $@

# The peers get an environment of their own. ROWS picks some rows, as in `make bench ROWS=gpu`.
bench: install $(if $(filter gpu,$(ROWS)),,.peers/installed)
	$(BIN)/python -m benchmarks.speed.race $(ROWS)

.peers/installed: benchmarks/speed/race/peers.txt constraints.txt
	$(PYTHON) -m venv .peers
	grep -E '^(peft|torch|transformers)==' constraints.txt > .peers/constraints.txt
	.peers/bin/pip install --quiet --constraint .peers/constraints.txt --requirement $<
	touch $@

bench-streaming: install .stream-peers/installed
	$(BIN)/python -m benchmarks.speed.streaming.race $(ROWS)

# These peers borrow torch from .venv, and need nothing of torchvision.
.stream-peers/installed: benchmarks/speed/streaming/peers.txt .venv/installed
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .stream-peers
	printf 'torch\ntorchvision\n' > .stream-peers/borrowed.txt
	$(BIN)/uv pip install --quiet --python .stream-peers --excludes .stream-peers/borrowed.txt --requirement $<
	realpath .venv/lib/python*/site-packages > "$$(echo .stream-peers/lib/python*/site-packages)/borrowed.pth"
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
