PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

.PHONY: setup run test platform-tests other-tests command-tests test-tools check lint soak gpu-check

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "kvgrid needs Python 3.11 or later: name one with make PYTHON=python3.12" >&2; exit 1; }
	@echo "Installing vLLM, Ray and kvgrid into .venv (about 9 GB)"
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$$(grep '^uv==' constraints.txt)"
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode --constraints constraints.txt --editable '.[dev,rdma]'
	touch $@

run: setup
	@exec $(BIN)/kvgrid up $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	@! grep -rn --include='*.py' 'asyncio.wait_for' cache platform router || \
		{ echo "Use asyncio.timeout: in Python 3.11, wait_for can swallow a cancellation" >&2; exit 1; }
	@test ! -e platform/__init__.py || { echo "platform/__init__.py would shadow the standard library" >&2; exit 1; }

# The linters and three parts of the tests each use one core, so they run side by side. A cluster needs both cores.
SIDE_BY_SIDE := --no-print-directory --keep-going --output-sync platform-tests other-tests command-tests lint

# Unit tests often wait, so two cores carry three jobs.
check: test-tools
	@$(MAKE) --jobs=3 $(SIDE_BY_SIDE) MARKS='not e2e and not long'

test: test-tools
	@$(MAKE) --jobs=2 $(SIDE_BY_SIDE) MARKS='not long'
	$(BIN)/pytest -m 'not long' tests/e2e

platform-tests:
	$(BIN)/pytest -m '$(MARKS)' tests/platform --ignore tests/platform/tools

other-tests:
	$(BIN)/pytest -m '$(MARKS)' --ignore tests/platform --ignore tests/e2e

command-tests:
	$(BIN)/pytest -m '$(MARKS)' tests/platform/tools

test-tools: setup
	@scripts/install-test-tools

soak: test-tools
	$(BIN)/pytest -m long -s

gpu-check: setup
	@command -v redis-server >/dev/null || scripts/install-test-tools
	@exec $(BIN)/python -m benchmarks.gpu_check $(STAGES) $(ARGS)
