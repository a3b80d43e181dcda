PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

.PHONY: setup run test tests check lint soak gpu-check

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
	@test ! -e platform/__init__.py || { echo "platform/__init__.py would shadow the standard library" >&2; exit 1; }

# The linters and the first tests each use one core, so they run side by side.
check: setup
	@$(MAKE) --no-print-directory -j2 lint tests MARKS='not e2e'

test: setup
	@$(MAKE) --no-print-directory -j2 lint tests MARKS='not long'

tests: setup
	@scripts/install-test-tools
	$(BIN)/pytest -m '$(MARKS)'

soak: setup
	@scripts/install-test-tools
	$(BIN)/pytest -m long -s

gpu-check: setup
	@command -v redis-server >/dev/null || scripts/install-test-tools
	@exec $(BIN)/python -m benchmarks.gpu_check $(STAGES) $(ARGS)
