PYTHON ?= python3
RANKS ?= 2
UNITY ?= ON
JOBS ?= $(shell nproc)
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
# pip would compile every module that it installs. It is faster to let Python compile and keep only
# the modules that are imported.
unexport PYTHONDONTWRITEBYTECODE

PIP := $(BIN)/pip install --quiet --disable-pip-version-check --no-compile
TORCH := torch==2.13.0
TORCHVISION := torchvision==0.28.0
# Workers take one test at a time, so that none is left with a queue of long tests.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses $(JOBS) --maxschedchunk 1
CXX_FILES = $(shell find csrc tests benchmarks -name '*.cc' -o -name '*.h')

SWEEP := build/sweep
SUITES := build/suites
STRICT := build/strict_plugin.so
PJRT_HEADERS := .venv/lib/*/site-packages/xla_plugins/xla_cpu_pjrt/include

SANITIZED := build/sanitized
# The check of virtual calls would need type information that PyTorch does not export.
SANITIZERS := -O1 -g1 -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all
# Python and PyTorch leave memory for the system to free, so leaks are left to the strict plugin.
SANITIZER_VARIABLES = OMP_NUM_THREADS=1 ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
    LD_PRELOAD="$(shell $(CXX) -print-file-name=libasan.so) $(shell $(CXX) -print-file-name=libstdc++.so)"

.PHONY: build build-tests extension demo test test-unit test-libtpu test-ray test-doctor \
        test-between-processes test-recent-xla test-h100 test-strict test-mixed test-ops \
        test-padding test-tpu-compile test-sanitize fuzz soak docs lint format clean bench \
        bench-depth bench-workloads bench-tpu-costs bench-distributed bench-plans bench-mesh \
        bench-xla-transport bench-gloo-transport bench-overlap bench-tools \
        test-attention test-libraries test-serving test-torchao test-tensors test-suites \
        bench-attention bench-serving bench-traffic

# With `make --jobs`, the other packages install while the extension compiles.
build: extension .venv/ready

# Everything that `make test` needs.
build-tests: build build/timm build/recent-xla build/h100 $(STRICT)

extension: .venv/ready-to-build
	$(PIP) --no-build-isolation --no-deps --config-settings build-dir=build --editable . \
	    --config-settings cmake.define.TORCH_TPU_UNITY=$(UNITY)

demo: build
	$(BIN)/python examples/demo.py $(ARGS)

test: build-tests test-unit
	$(PYTEST) $(ARGS)

test-unit: build
	$(BIN)/cmake --build build --target unit_tests
	build/tests/unit/unit_tests --gtest_brief=1

test-libtpu: build build/libtpu
	$(PYTEST) -m needs_libtpu $(ARGS)

test-ray: build build/ray
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet tests/ray/test_ray_train.py $(ARGS)

test-serving: build build/serving
	PYTHONPATH=build/serving OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --sweep tests/lanes/test_serving.py $(ARGS)

test-attention: build build/attention
	PYTHONPATH=build/attention/site-packages OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --sweep \
	    tests/lanes/test_*attention*.py tests/lanes/test_torchtitan.py $(ARGS)

test-libraries: build build/libraries
	PYTHONPATH=build/libraries/site-packages $(BIN)/pytest --quiet --sweep \
	    tests/lanes/test_pretrained.py $(ARGS)

test-torchao: build build/torchao
	PYTHONPATH=build/torchao $(PYTEST) --sweep tests/lanes/test_torchao.py $(ARGS)

test-tensors: build
	$(PYTEST) --sweep tests/lanes/test_func.py tests/lanes/test_distributions.py \
	    tests/lanes/test_tensors_in_real_jobs.py $(ARGS)

test-suites: build build/timm \
    $(addprefix $(SUITES)/,site-packages diffusers nanogpt pytorch stable-baselines3 timm)
	$(BIN)/python tests/suites/run.py --jobs $(JOBS) $(ARGS)

test-doctor: build
	$(BIN)/python -m torch_tpu doctor --full --report build/doctor.txt $(ARGS)

test-between-processes: build
	$(PYTEST) --sweep tests/lanes/test_*between_processes.py $(ARGS)

test-recent-xla: build build/recent-xla $(STRICT)
	$(PYTEST) --recent-xla tests/lanes/test_recent_xla.py tests/device tests/compile tests/models $(ARGS)

test-h100: build build/h100
	$(PYTEST) --sweep tests/lanes/test_h100*.py $(ARGS)
	test -d $(SWEEP) || $(MAKE) test-ops
	$(BIN)/python tests/tpu_compiler.py $(SWEEP) --h100 --jobs $(JOBS)

test-strict: build $(STRICT)
	$(PYTEST) --strict-plugin tests/device tests/compile tests/models $(ARGS)

test-mixed: build $(STRICT)
	seq 0 50 950 | OMP_NUM_THREADS=1 TORCH_TPU_CACHE_DIR=off \
	    xargs -P $(JOBS) -I SEED $(BIN)/python tests/mixed_programs.py SEED 50 --strict-plugin

test-ops: build
	rm -rf $(SWEEP)/programs $(SWEEP)/outcomes.jsonl
	$(PYTEST) --sweep tests/ops/test_*_db.py --buckets off --record $(SWEEP)
	$(BIN)/python tests/ops/report.py $(SWEEP) docs/operators.md

test-padding: build
	$(PYTEST) --sweep tests/ops/test_op_db.py --buckets poisoned -k "test_float32 or test_gradient"

test-tpu-compile: build build/libtpu
	test -d $(SWEEP) || $(MAKE) test-ops
	$(BIN)/python tests/tpu_compiler.py $(SWEEP) --jobs $(JOBS)
	$(BIN)/python tests/ops/report.py $(SWEEP) docs/operators.md

# The sanitized build gets an environment of its own, which borrows every other package.
test-sanitize: .venv/ready $(STRICT)
	$(BIN)/python -m venv $(SANITIZED)
	echo $(CURDIR)/.venv/lib/*/site-packages > $$(echo $(SANITIZED)/lib/*/site-packages)/borrowed.pth
	$(SANITIZED)/bin/pip install --quiet --disable-pip-version-check --no-build-isolation --no-deps \
	    --ignore-installed . -C build-dir=$(SANITIZED)/objects -C install.strip=false \
	    -C cmake.build-type=Sanitize -C cmake.define.CMAKE_CXX_FLAGS="$(SANITIZERS)"
	$(SANITIZER_VARIABLES) $(SANITIZED)/bin/python -m pytest --quiet --numprocesses $(JOBS) \
	    -m "not measures_memory" tests/device tests/strict tests/fuzz tests/tools/test_explain.py $(ARGS)

fuzz: build
	FUZZ_CASES=500 TORCH_TPU_CACHE_DIR=off $(PYTEST) tests/fuzz

soak: build
	$(BIN)/python tests/soak.py

lint: build
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	sed -n 's/^ *"file": "\([^"]*\)".*/\1/p' build/compile_commands.json | grep -v cmake_pch | tac | \
	    xargs -P $(JOBS) -n 1 $(BIN)/clang-tidy -p build --quiet
	find tests benchmarks -name '*.cc' -not -path 'tests/unit/*' | \
	    xargs -P $(JOBS) -I FILE $(BIN)/clang-tidy --quiet FILE -- -std=c++20 -isystem $(PJRT_HEADERS) -I csrc

format: .venv/ready
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_FILES)

docs: build
	$(PIP) --requirement docs/requirements.txt
	JAX_PLATFORMS=cpu $(BIN)/sphinx-build --fail-on-warning --fresh-env --conf-dir docs . build/site

bench: bench-depth bench-workloads

bench-depth: build bench-tools
	$(BIN)/python benchmarks/depth.py $(ARGS)

bench-workloads: build bench-tools
	$(BIN)/python benchmarks/run.py $(ARGS)

bench-tpu-costs: build build/libtpu bench-tools
	$(BIN)/python benchmarks/tpu_costs.py $(ARGS)

bench-distributed: bench-xla-transport bench-gloo-transport

bench-xla-transport: build bench-tools
	$(BIN)/python benchmarks/parallel.py --ranks $(RANKS) $(ARGS)

bench-overlap: build build/h100 bench-tools
	$(BIN)/python benchmarks/overlap.py $(ARGS)

bench-gloo-transport: build bench-tools
	$(BIN)/torchrun --standalone --nproc-per-node $(RANKS) benchmarks/distributed.py

bench-plans: build build/libtpu bench-tools
	PYTHONPATH=build/libtpu $(BIN)/python benchmarks/plans.py $(ARGS)

bench-mesh: build build/h100 bench-tools
	$(BIN)/python benchmarks/mesh.py $(ARGS)

bench-attention: build
	$(BIN)/python benchmarks/attention.py $(ARGS)

bench-traffic: build
	$(BIN)/python benchmarks/traffic.py $(ARGS)

bench-serving: build build/serving
	PYTHONPATH=build/serving $(BIN)/python benchmarks/serving.py $(ARGS)

bench-tools: .venv/ready
	$(PIP) --requirement benchmarks/requirements.txt

clean:
	rm -rf .venv build dist

# PyTorch's own index has the small CPU build. Where it is out of reach, any other build will do.
.venv/ready-to-build: requirements-build.txt
	$(PYTHON) -m venv .venv
	$(PIP) --no-deps --retries 0 --timeout 10 --index-url https://download.pytorch.org/whl/cpu \
	    $(TORCH) 2>/dev/null || true
	$(PIP) $(TORCH) --requirement requirements-build.txt
	touch $@

.venv/ready: requirements-dev.txt .venv/ready-to-build
	$(PIP) --requirement requirements-dev.txt
	touch $@

# timm needs torchvision, whose compiled ops do not load beside a CPU build of torch. Both stay
# outside the environment, where transformers would find torchvision and fail to import it.
build/timm: | .venv/ready-to-build
	$(PIP) --no-deps --target $@ timm==1.0.32 $(TORCHVISION)

# These plugins stay outside the environment, where JAX would find and start the CUDA one.
build/recent-xla build/h100: build/%: tests/lanes/requirements-%.txt | .venv/ready-to-build
	rm -rf $@
	$(PIP) --require-hashes --no-deps --target $@ --requirement $<

# Ray stays outside the environment, because only one test needs it.
build/ray: | .venv/ready
	$(PIP) --target $@ "ray[train]==2.61.0"

# The server's and the client's packages stay outside the environment, because no other test needs them.
build/serving: | .venv/ready
	$(PIP) --target $@ fastapi==0.170.4 openai==3.76.1 uvicorn==0.58.0

# These libraries stay outside the environment, because only one lane needs each. dill, which
# datasets uses, would try to pickle a whole library that is not in a folder named site-packages.
build/attention build/libraries: build/%: tests/lanes/requirements-%.txt | .venv/ready
	rm -rf $@
	$(PIP) --no-deps --target $@/site-packages --requirement $<

# torchao stays outside the environment, where every import of transformers would load it.
build/torchao: | .venv/ready
	$(PIP) --no-deps --target $@ torchao==0.18.0

$(SUITES)/site-packages: tests/suites/requirements.txt | .venv/ready
	rm -rf $@
	$(PIP) --no-deps --target $@ --requirement $<

# Only the tests are taken from the suites' sources. Their libraries come from the wheels above.
$(SUITES)/diffusers:
	tests/suites/fetch.sh $@ git huggingface/diffusers d035dcd7cc7c88e0a154609b62887d50bba9fdc2 tests

$(SUITES)/nanogpt:
	tests/suites/fetch.sh $@ git karpathy/nanoGPT 3adf61e154c3fe3fca428ad6bc3818b27a3b8291 '*.py'

$(SUITES)/stable-baselines3: | .venv/ready
	tests/suites/fetch.sh $@ sdist stable-baselines3 2.9.2

$(SUITES)/timm: | .venv/ready
	tests/suites/fetch.sh $@ sdist timm 1.0.32

$(SUITES)/pytorch:
	tests/suites/fetch.sh $@ debian pytorch 2.6.0+dfsg \
	    099a9601bc40d67656e75735c44abedb0fbe92d08817852ab7472eebb7e6ddff

# libtpu stays outside the environment, where JAX would find it and start it.
build/libtpu: | .venv/ready
	$(PIP) --no-deps --target $@ libtpu==0.0.55

$(STRICT): $(wildcard tests/strict/plugin/*) | .venv/ready
	mkdir -p build
	$(CXX) -std=c++20 -O1 -Wall -shared -fPIC -isystem $(PJRT_HEADERS) -I csrc \
	    tests/strict/plugin/plugin.cc -o $@
