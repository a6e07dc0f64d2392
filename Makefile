# Every target does its own set-up in .venv, and needs only the Python that .python-version names.
PYTHON ?= python$(shell cat .python-version)
# adelie has no build for a later one.
PEER_PYTHON ?= python3.12
VENV ?= .venv
BIN = $(VENV)/bin
PEERS = $(VENV)/peers
PYTEST = $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: demo test slow-test lint install bench peers clean

demo: install
	$(BIN)/ooc demo --out demo $(ARGS)

test: $(VENV)/.dev
	$(PYTEST) $(ARGS)

# One process, as these tests start clusters of their own.
slow-test: $(VENV)/.dev $(VENV)/.gpu
	$(BIN)/pytest -m slow $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# make bench ARGS="core relatives"; ARGS=--help says more.
# The row that uses adelie is skipped until `make peers` has run, or OOC_PEER_PYTHON is set.
bench: $(VENV)/.bench
	$(if $(wildcard $(PEERS)/.installed),OOC_PEER_PYTHON="$${OOC_PEER_PYTHON:-$(abspath $(PEERS))/bin/python}") \
		$(BIN)/python tools/bench $(ARGS)

install: $(VENV)/.installed

peers: $(PEERS)/.installed

clean:
	rm -rf .venv dist .*_cache .hypothesis

$(VENV)/.created:
	@$(PYTHON) -c 'import sys; sys.version_info[:2] == (3, 14) or sys.exit(1)' || \
		{ echo "ooc needs Python 3.14. Name it, as in: make demo PYTHON=/path/to/python"; exit 1; }
	$(PYTHON) -m venv $(VENV)
	touch $@

$(VENV)/.installed: pyproject.toml $(VENV)/.created
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.dev: pyproject.toml $(VENV)/.created
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/.installed

$(VENV)/.gpu: pyproject.toml $(VENV)/.created
	$(BIN)/python -m pip install --quiet --editable '.[gpu]'
	touch $@ $(VENV)/.installed

$(VENV)/.bench: pyproject.toml $(VENV)/.created
	$(BIN)/python -m pip install --quiet --editable '.[bench]'
	touch $@ $(VENV)/.installed

# A separate environment, because adelie needs older versions of Python and NumPy.
$(PEERS)/.installed: tools/benchmarks/peers.txt
	$(PEER_PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet --requirement $<
	touch $@
