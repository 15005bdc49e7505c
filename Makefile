PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# A run starts several interpreters, and each would compile the sources again where bytecode is not written.
COMPILE := $(BIN)/python -m compileall -q db farm kernelgen ptxopt search workers

# Which tenth of tests/slow.txt is run. It differs from commit to commit.
SHARE = --share=$(or $(shell git rev-parse --short HEAD 2>/dev/null),0)

.PHONY: demo install test test-all test-search lint bench gpu gpu-bundle gpu-rehearsal

demo: .venv/base
	$(BIN)/farm tune configs/sgemm.toml --time 45s
	$(BIN)/python -m benchmarks.operators.openblas
	$(BIN)/farm tune configs/generated/dense_gelu.toml --time 15s

install: .venv/dev .venv/standin/built

test: install test-search
	$(BIN)/python -m pytest --numprocesses 2 --dist loadgroup --ignore tests/search $(SHARE)

test-all: SHARE =
test-all: test

# These need no compiler and time nothing, so under --jobs they run while pycuda builds.
test-search: .venv/dev
	$(BIN)/python -m pytest tests/search $(SHARE)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

BENCHMARKS := calls.host_time operators.any_rows \
	operators.fuzz operators.generation operators.sequences operators.sgemm operators.versus_libraries operators.wasm \
	operators.warpgroup_fuzz ptx.warpgroup_code \
	ptx.deletions ptx.hopper_products ptx.machine_code ptx.speed search.planted search.proposals sweep.regressions sweep.sharing triton.planted_bugs \
	tuning.check_cost tuning.large_store tuning.mutants tuning.noise tuning.nvcc_cost tuning.scaling \
	tuning.sound_configs tuning.startup tuning.transfers tuning.versus_kernel_tuner

# Each prints its figures beside their targets. About three hours, on an idle machine.
bench: .venv/dev
	@missed=0; for name in $(BENCHMARKS); do \
		$(BIN)/python -m benchmarks.$$name || missed=1; done; exit $$missed

# With the machine's own Python, which has its torch. GPU_OPTIONS may name parts: see `$(PYTHON) -m benchmarks.gpu --help`.
gpu:
	$(PYTHON) -m benchmarks.gpu $(GPU_OPTIONS)

gpu-bundle: | $(BIN)/python
	$(BIN)/python -m benchmarks.gpu.bundle

gpu-rehearsal: | $(BIN)/python
	$(BIN)/python -m benchmarks.gpu.rehearsal $(REHEARSAL_OPTIONS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable '.[bench]'
	$(COMPILE)
	@touch $@

.venv/dev: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable '.[dev]'
	$(COMPILE)
	@touch .venv/base $@

# A stand-in driver and the real pycuda, for the tests alone.
.venv/standin/built: $(wildcard tests/standin/*.py tests/standin/*.h) | .venv/dev
	$(BIN)/python tests/standin/build.py .venv/standin
	@touch $@
