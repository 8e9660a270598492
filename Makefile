PYTHON ?= python3
RANKS ?= 2
JOBS ?= $(shell nproc)
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

PIP := $(BIN)/pip install --quiet --disable-pip-version-check
TORCH := torch==2.13.0
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses $(JOBS)
CXX_FILES = $(shell find csrc tests benchmarks -name '*.cc' -o -name '*.h')

# The sweep compiles thousands of programs and runs each once, so it skips LLVM's optimizations.
QUICK_COMPILES := --xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false \
                  --xla_cpu_parallel_codegen_split_count=1
WHOLE_SWEEP := XLA_FLAGS="$(QUICK_COMPILES)" $(PYTEST) --sweep
SWEEP := build/sweep

.PHONY: build demo test test-ops test-padding test-tpu-compile lint format clean \
        bench bench-tpu-costs bench-distributed bench-tools

build: .venv/ready
	$(PIP) --no-build-isolation --no-deps --config-settings build-dir=build --editable .

demo: build
	$(BIN)/python examples/demo.py $(ARGS)

test: build build/libtpu
	$(PYTEST) $(ARGS)

test-ops: build
	rm -rf $(SWEEP)/programs $(SWEEP)/outcomes.jsonl
	$(WHOLE_SWEEP) tests/ops/test_*_db.py --buckets off --record $(SWEEP)
	$(BIN)/python tests/ops/report.py $(SWEEP) docs/operators.md

test-padding: build
	$(WHOLE_SWEEP) tests/ops/test_op_db.py --buckets poisoned -k "test_float32 or test_gradient"

test-tpu-compile: build build/libtpu
	test -d $(SWEEP) || $(MAKE) test-ops
	$(BIN)/python tests/tpu_compiler.py $(SWEEP) --jobs $(JOBS)
	$(BIN)/python tests/ops/report.py $(SWEEP) docs/operators.md

lint: build
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	find csrc -name '*.cc' | xargs -P $(JOBS) -n 4 $(BIN)/clang-tidy -p build --quiet
	$(BIN)/clang-tidy --quiet $(shell find tests benchmarks -name '*.cc') -- -std=c++20 \
	    -isystem .venv/lib/*/site-packages/xla_plugins/xla_cpu_pjrt/include

format: .venv/ready
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_FILES)

bench: build bench-tools
	$(BIN)/python benchmarks/run.py $(ARGS)

bench-tpu-costs: build build/libtpu bench-tools
	$(BIN)/python benchmarks/tpu_costs.py $(ARGS)

bench-distributed: build bench-tools
	$(BIN)/torchrun --standalone --nproc-per-node $(RANKS) benchmarks/distributed.py

bench-tools: .venv/ready
	$(PIP) --requirement benchmarks/requirements.txt

clean:
	rm -rf .venv build dist

# PyTorch's own index has the small CPU build. Where it is out of reach, any other build will do.
.venv/ready: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(PIP) --no-deps --retries 0 --timeout 10 --index-url https://download.pytorch.org/whl/cpu \
	    $(TORCH) 2>/dev/null || true
	$(PIP) $(TORCH)
	$(PIP) --requirement requirements-dev.txt
	touch $@

# Outside the environment, where JAX would find it and start it.
build/libtpu: | .venv/ready
	$(PIP) --no-deps --target $@ libtpu==0.0.55
