# Each target makes what it needs, in $(VENV) and $(BUILD). See docs/building.md.

PYTHON ?= python3
VENV ?= .venv
BUILD ?= build

BIN := $(VENV)/bin
CUDA := $(VENV)/cuda
PIP_INSTALL := $(BIN)/python -m pip install --disable-pip-version-check
JOBS := $(or $(MAX_JOBS),$(shell getconf _NPROCESSORS_ONLN))
CXX_FILES = $(sort $(shell find include src tests bench examples -name '*.cpp' -o -name '*.hpp'))

# The steps share one environment, and each runs its own jobs in parallel.
.NOTPARALLEL:
.PHONY: help demo module test test-quick test-cpp test-python test-sanitize test-cuda test-arm \
        test-install bench-kernels lint lint-style lint-types lint-cpp lint-arm format clean \
        test-long test-properties test-fuzz test-threads test-endurance test-tables \
        test-installs test-torch test-libraries test-vllm test-analysis test-nvrtc have-compiler \
        have-toolchain have-arm have-clang

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1:/p' Makefile | awk -F: '{ printf "make %-16s %s\n", $$1, $$2 }'

# Prerequisites and packages

have-compiler have-arm have-clang: have-%:
	@tools/require.sh $(PYTHON) $*

# Asked for together, so that one run names all that is missing.
have-toolchain:
	@tools/require.sh $(PYTHON) venv headers compiler

# Dependency groups came with pip 25.1.
$(VENV)/.pip:
	@tools/require.sh $(PYTHON) venv
	test -f $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) --quiet 'pip>=25.1'
	@touch $@

$(VENV)/.build $(VENV)/.lint $(VENV)/.test: $(VENV)/.%: pyproject.toml $(VENV)/.pip
	$(PIP_INSTALL) --quiet --group $*
	@touch $@

# Without their dependencies, which only CUTLASS's Python half needs.
$(VENV)/.test-cuda: pyproject.toml $(VENV)/.pip
	rm -rf $(CUDA)
	$(PIP_INSTALL) --quiet --no-compile --no-deps --target $(CUDA) --group test-cuda
	@touch $@

# The package is installed as a link to python/, where `make module` puts the compiled part.
AS_A_LINK := -C wheel.cmake=false -C editable.mode=inplace
$(VENV)/.transformers $(VENV)/.bench: $(VENV)/.%: pyproject.toml $(VENV)/.pip
	@$(BIN)/python -m pip show --quiet torch 2>/dev/null || printf '\n%s\n%s\n\n' \
	  "Downloading PyTorch: on Linux about 3 GB, and 6 GB once installed in $(VENV)." \
	  "To save most of that, press Ctrl-C and install a CPU-only PyTorch there first."
	$(PIP_INSTALL) --editable '.[$*]' $(AS_A_LINK)
	@touch $@

# Building and testing

# Always run, so that MAX_JOBS and the free memory are read afresh. Ninja compiles only what changed.
CONFIGURE = $(BIN)/cmake -S . -G Ninja -DCMAKE_MAKE_PROGRAM="$(abspath $(BIN)/ninja)" \
            -DCMAKE_EXPORT_COMPILE_COMMANDS=ON -DRAPT_JOIN_SOURCES=ON $(CMAKE_ARGS)
CONFIGURE_RELEASE = $(CONFIGURE) -B $(BUILD)/release $(WITH_PYTHON)
CONFIGURE_SANITIZE = $(CONFIGURE) -B $(BUILD)/sanitize -DRAPT_TESTS=ON \
                     -DRAPT_SANITIZE=address,undefined -DCMAKE_BUILD_TYPE=Debug \
                     -DRAPT_UNSANITIZED_ISAS="avx2_64;avx512_64" \
                     -DCMAKE_CXX_FLAGS_DEBUG="-O1 -g1 -D_GLIBCXX_ASSERTIONS"
CONFIGURE_ARM = $(CONFIGURE) -B $(BUILD)/arm -DRAPT_TESTS=ON \
                --toolchain "$(abspath tools/aarch64.cmake)"
WITH_PYTHON = -DRAPT_PYTHON=ON -DPython_EXECUTABLE="$(abspath $(BIN)/python)"
WITH_CUDA_TESTS = -DRAPT_CUDA_TESTS=ON \
  -DRAPT_CUDA_INCLUDE_DIR="$(abspath $(CUDA))/nvidia/cu13/include" \
  -DRAPT_NVRTC_LIBRARY="$(abspath $(CUDA))/nvidia/cu13/lib/libnvrtc.so.13" \
  -DRAPT_CUTLASS_INCLUDE_DIR="$(abspath $(CUDA))/cutlass_library/source/include"

# Up to GCC 13, ASan may misread the thread-local block of a loaded library such as NVRTC, and its
# leak check then crashes. The check needs no such reading.
export ASAN_OPTIONS := intercept_tls_get_addr=0:$(ASAN_OPTIONS)

# The folder, then options for the build and for CTest.
define build-and-test
$(BIN)/cmake --build $(BUILD)/$1 $2
$(BIN)/ctest --test-dir $(BUILD)/$1 --parallel $(JOBS) --output-on-failure --no-tests=error \
  --progress $3
endef

# A worker takes whole files, whose tests share fixtures and compiled graphs. Each worker holds its
# own PyTorch, so their number has a limit.
PYTEST = -m pytest --numprocesses=$(JOBS) --maxprocesses=8 --dist=loadfile
PYTEST_PACKAGES = $(VENV)/.transformers $(VENV)/.bench $(VENV)/.test

# Only the tests ask for GoogleTest, so the demo runs without it.
test test-quick: WITH_TESTS := ON
module: have-toolchain $(VENV)/.build ## Compile the Python module into python/rapt
	$(CONFIGURE_RELEASE) -DRAPT_TESTS=$(or $(WITH_TESTS),OFF)
	$(BIN)/cmake --build $(BUILD)/release --target _native
	$(BIN)/cmake --install $(BUILD)/release/src/python --prefix python

demo: module $(VENV)/.transformers ## Run a pretrained model through Rapt
	$(BIN)/python examples/demo.py $(DEMO_ARGS)

test: test-cpp test-python ## Run the C++ and the Python tests

# The files whose time goes to other processes, to models, to torch.compile or to repetition.
NOT_QUICK := cli/* distributed/* libraries/* transformers/* project/test_[bc]* project/test_docs.py \
             *demo.py *example.py *workers.py *transformers.py *compile.py *endurance.py \
             *interrupt.py *memory.py *threads.py *same_bits.py
test-quick: export RAPT_TEST_SLICE = 8
test-quick: module $(PYTEST_PACKAGES) ## Run the tests of the API, with a sample of each sweep
	$(call build-and-test,release,--target rapt_tests,-R '^rapt_(tests|properties|stress)_')
	$(BIN)/python $(PYTEST) --random-calls=50 $(PYTEST_ARGS) \
	  $(NOT_QUICK:%=--ignore-glob='tests/python/%')

test-cpp: have-toolchain $(VENV)/.build ## Run the C++ tests
	$(CONFIGURE_RELEASE) -DRAPT_TESTS=ON
	$(call build-and-test,release)

test-python: module $(PYTEST_PACKAGES) ## Run the Python tests
	$(BIN)/python $(PYTEST) $(PYTEST_ARGS)

test-sanitize: have-compiler $(VENV)/.build ## Run the C++ tests under ASan and UBSan
	$(CONFIGURE_SANITIZE)
	$(call build-and-test,sanitize,--target rapt_tests,--label-exclude cuda)

# In the folder of test-sanitize, so that the library is compiled once for both. The stand-in
# itself has no sanitizer, so Python can load it. It is built for x86-64 alone.
STAND_IN = $(abspath $(BUILD))/sanitize/tests/cuda/stand_in/librapt_stand_in.so
test-cuda: module $(VENV)/.transformers $(VENV)/.test
test-cuda: have-compiler $(VENV)/.build $(VENV)/.test-cuda ## Test the CUDA back end, without a GPU
	$(CONFIGURE_SANITIZE) $(WITH_CUDA_TESTS)
	$(call build-and-test,sanitize,--target rapt_cuda_tests,--label-regex cuda)
	test "$$(uname -m)" != x86_64 || RAPT_CUDA_DRIVER="$(STAND_IN)" RAPT_NVRTC="$(STAND_IN)" \
	  RAPT_CACHE_DIR="$(abspath $(BUILD))/release/kernel-cache" \
	  $(BIN)/python $(PYTEST) tests/python/cuda $(PYTEST_ARGS)

test-arm: have-arm $(VENV)/.build ## Run the C++ tests for 64-bit Arm, under QEMU
	$(CONFIGURE_ARM)
	$(call build-and-test,arm)

test-install: ## Install from a source distribution into a bare environment
	tools/check-install.sh $(PYTHON)

bench-kernels: have-compiler $(VENV)/.build ## Time the CPU's micro-kernels alone
	$(CONFIGURE) -B $(BUILD)/bench -DRAPT_BENCHMARKS=ON
	$(BIN)/cmake --build $(BUILD)/bench --target rapt_bench_kernels
	$(BUILD)/bench/bench/rapt_bench_kernels $(BENCH_ARGS)

# The long checks, which CI leaves out. See docs/testing.md.

PROBLEMS ?= 100000
FUZZ_SECONDS ?= 600
CALLS ?= 100000
TORCH_VERSIONS ?= 2.6 2.11

test-long: test-properties test-fuzz test-threads test-endurance test-tables test-installs
test-long: test-torch test-libraries test-vllm
test-long: test-analysis test-nvrtc ## Run the long checks, which take hours

test-properties: export RAPT_TEST_PROBLEMS = $(PROBLEMS)
test-properties: have-toolchain $(VENV)/.build ## Check many random problems
	$(CONFIGURE_RELEASE) -DRAPT_TESTS=ON
	$(call build-and-test,release,--target rapt_properties,--tests-regex rapt_properties)

test-fuzz: have-clang $(VENV)/.build ## Fuzz validation, expressions and saved masks
	$(CONFIGURE) -B $(BUILD)/fuzz -DRAPT_TESTS=ON -DCMAKE_CXX_COMPILER=clang++ \
	  -DRAPT_SANITIZE=address,undefined,fuzzer-no-link \
	  -DRAPT_UNSANITIZED_ISAS="avx2_64;avx512;avx512_64" \
	  -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG="-O1 -gline-tables-only -D_GLIBCXX_ASSERTIONS"
	$(BIN)/cmake --build $(BUILD)/fuzz --target rapt_fuzzers
	tools/fuzz.sh $(BUILD)/fuzz $(FUZZ_SECONDS)

test-threads: have-compiler $(VENV)/.build ## Call from many threads, under TSan
	$(CONFIGURE) -B $(BUILD)/tsan -DRAPT_TESTS=ON -DRAPT_SANITIZE=thread \
	  -DRAPT_UNSANITIZED_ISAS="generic64;avx2_64;avx512;avx512_64" -DCMAKE_BUILD_TYPE=Debug \
	  -DCMAKE_CXX_FLAGS_DEBUG="-O1 -g1"
	$(call build-and-test,tsan,--target rapt_stress,--tests-regex 'ManyThreads|Interruption|PagedCaches')

test-endurance: module $(VENV)/.transformers $(VENV)/.test ## Check leaks, limits and Ctrl-C
	$(BIN)/python -m pytest -rP --repeated-calls=$(CALLS) \
	  $(patsubst %,tests/python/api/test_%.py,endurance interrupt limits threads)

test-tables: module $(VENV)/.transformers ## Measure error, and growth with the length
	$(BIN)/python bench/accuracy.py
	$(BIN)/python bench/scaling.py

test-installs: have-clang $(VENV)/.transformers ## Install in every way
	$(BIN)/python tools/install_matrix.py \
	  --torch-site "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')"

# One request, so that no package can replace the version of PyTorch that was asked for.
$(VENV)-torch-%/.test: pyproject.toml
	test -f $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet 'pip>=25.1'
	$(@D)/bin/python -m pip install 'torch==$*.*' --group build --group test \
	  --editable '.[transformers,bench]' $(AS_A_LINK)
	@touch $@

test-torch: module $(TORCH_VERSIONS:%=$(VENV)-torch-%/.test) ## Run the Python tests on older PyTorch
	for version in $(TORCH_VERSIONS); do \
	  $(VENV)-torch-$$version/bin/python $(PYTEST) $(PYTEST_ARGS) || exit; \
	done

# An environment apart, since these libraries bring many packages that others would notice.
$(VENV)-libraries/.test: pyproject.toml
	test -f $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet 'pip>=25.1'
	$(@D)/bin/python -m pip install --group build --group test-libraries \
	  --editable '.[transformers]' $(AS_A_LINK)
	$(@D)/bin/python -m pip install --no-deps --group test-libraries-no-deps
	@touch $@

test-libraries: module $(VENV)-libraries/.test ## Run large libraries, unmodified, on the drop-ins
	$(VENV)-libraries/bin/python -m pytest tests/libraries $(PYTEST_ARGS)

# PyPI's wheel of vLLM is for CUDA. Its source package has the CPU's operators and requirements.
VLLM_VERSION := 0.36.0
VLLM_SOURCE = $(@D)/vllm-$(VLLM_VERSION)
$(VENV)-vllm/.test: pyproject.toml tools/build_vllm_cpu.py
	test -f $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet 'pip>=25.1'
	$(@D)/bin/python -m pip install --group build --group test-vllm --editable . $(AS_A_LINK)
	VLLM_TARGET_DEVICE=empty VLLM_SKIP_VERSION_SUFFIX=1 $(@D)/bin/python -m pip download \
	  --no-deps --no-binary vllm --no-build-isolation --dest $(@D) vllm==$(VLLM_VERSION)
	tar -xzf $(VLLM_SOURCE).tar.gz -C $(@D)
	$(@D)/bin/python -m pip install --group test-vllm -r $(VLLM_SOURCE)/requirements/common.txt
	$(@D)/bin/python -m pip install --no-deps vllm==$(VLLM_VERSION)
	PATH="$(abspath $(@D))/bin:$$PATH" MAX_JOBS=$(JOBS) \
	  $(@D)/bin/python tools/build_vllm_cpu.py $(VLLM_SOURCE) $(@D)/operators
	@touch $@

test-vllm: module $(VENV)-vllm/.test ## Run vLLM's layers and engines on Rapt
	$(VENV)-vllm/bin/python -m pytest tests/vllm $(PYTEST_ARGS)

# The analyser explores a function from its own entry only if no caller is in sight.
test-analysis: ## Run clang-tidy with the library's files apart, which takes the analyser deeper
	$(MAKE) lint-cpp CMAKE_ARGS="$(CMAKE_ARGS) -DRAPT_JOIN_SOURCES=OFF" TIDY_ARGS=--thorough

test-nvrtc: ## Compile every CUDA variant for every kind of GPU
	RAPT_TEST_MATRIX=1 $(MAKE) test-cuda

# Linting

TIDY = $(BIN)/python tools/tidy.py --jobs $(JOBS) $(TIDY_ARGS)

lint: lint-style lint-types lint-cpp ## Run clang-format, ruff, mypy and clang-tidy

lint-style: $(VENV)/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

lint-types: $(VENV)/.lint $(PYTEST_PACKAGES)
	$(BIN)/mypy --strict

# A file that is compiled once for each instruction set is checked once for each. CUDA kernels are
# reached through tests/cuda/samples. Nothing is compiled in this folder.
lint-cpp: have-toolchain $(VENV)/.build $(VENV)/.lint $(VENV)/.test-cuda
	$(CONFIGURE) -B $(BUILD)/lint $(WITH_PYTHON) -DRAPT_TESTS=ON -DRAPT_BENCHMARKS=ON \
	  $(WITH_CUDA_TESTS)
	@$(TIDY) $(BUILD)/lint $(filter %.cpp,$(CXX_FILES))

lint-arm: have-arm $(VENV)/.build $(VENV)/.lint ## Run clang-tidy on the code that differs on Arm
	$(CONFIGURE_ARM)
	$(TIDY) --target rapt --target rapt_neon $(BUILD)/arm src/cpu/kernel/kernels.cpp \
	  $$(grep -rl --include='*.cpp' __aarch64__ src)

format: $(VENV)/.lint ## Format the C++ and Python sources
	$(BIN)/ruff check --quiet --select I --fix
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(CXX_FILES)

clean: ## Remove what was compiled, and keep the downloaded packages
	rm -rf $(addprefix $(BUILD)/,release sanitize arm lint bench fuzz tsan) python/rapt/_native.*.so
