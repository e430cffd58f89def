# The first Python of 3.11 or newer that is found.
PYTHON ?= $(shell for p in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done)
MODEL ?=
ARGS ?=
BIN := .venv/bin
INSTALLED := .venv/.installed
PYTEST := $(BIN)/pytest -q --durations=10
COMPILE_TESTS := tests/kernels/test_triton_compile_all.py
MOONCAKE_TESTS := tests/mooncake
EXTRAS := $(shell command -v cc >/dev/null || command -v gcc >/dev/null || echo compiler,)dev

.PHONY: serve test test-long test-compile test-mooncake lint format bench gpu-check constraints

serve: $(INSTALLED)
	@exec $(BIN)/transom serve $(MODEL) $(ARGS)

test: $(INSTALLED)
	$(PYTEST) -n 2 --dist loadfile -m 'not long' --ignore $(COMPILE_TESTS) --ignore $(MOONCAKE_TESTS) $(ARGS)

test-long: $(INSTALLED)
	$(PYTEST) -m long --ignore $(MOONCAKE_TESTS) $(ARGS)

test-compile: $(INSTALLED)
	$(BIN)/pytest -q $(COMPILE_TESTS)

# It needs the system's libibverbs, even over TCP.
test-mooncake: $(INSTALLED)
	$(BIN)/pip install -q -c constraints.txt -e '.[mooncake]'
	$(BIN)/pytest -q $(MOONCAKE_TESTS) $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.capacity
	$(BIN)/python -m benchmarks.router
	$(BIN)/python -m benchmarks.tiers
	$(BIN)/python -m benchmarks.limits
	$(BIN)/python -m benchmarks.encoders
	$(BIN)/python -m benchmarks.video
	$(BIN)/python -m benchmarks.decode $(ARGS)

# A GPU box often has PyTorch already and no way to install more, so its own Python is tried first.
gpu-check:
	@python=$(PYTHON); \
	if ! $$python -c 'import torch, triton, transformers, pytest' 2>/dev/null; then \
		$(MAKE) $(INSTALLED) || exit; python=$(BIN)/python; \
	fi; \
	exec $$python -m benchmarks.gpu_check

# Pins what is installed now.
constraints: $(INSTALLED)
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt

$(INSTALLED): pyproject.toml constraints.txt
	@test -n "$(PYTHON)" || { echo "Transom needs Python 3.11 or newer; name one with PYTHON=..."; exit 1; }
	@echo "Setting up .venv. The first time, this downloads PyTorch and takes a few minutes."
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e '.[$(EXTRAS)]'
	@touch $@
