# `make demo` and `make test` set up whatever they need. `make help` lists the targets.
VENV ?= .venv
JOBS ?= $(shell nproc)
LLVM := 22

python := $(VENV)/bin/python
files = $(wildcard $(shell git ls-files --cached --others --exclude-standard $(1)))
export PATH := $(abspath $(VENV))/bin:$(PATH)
# Many tests start an interpreter, which would compile all of PyTorch and transformers each time.
unexport PYTHONDONTWRITEBYTECODE
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

# All builds of the package share build/release, so nothing is compiled twice.
package_options := --verbose --no-deps --no-build-isolation -C build-dir=build/release \
	-C build.targets=_core -C cmake.define.TWINMEM_TESTS=ON -C cmake.define.TWINMEM_UNITY=ON
# Clang reads a precompiled header several times faster than GCC does, so the checks use it.
# GCC 12's std::stable_sort calls a function that it has itself deprecated.
check_flags := -O0 -gline-tables-only -Wno-deprecated-declarations
configure_check = CC=clang-$(LLVM) CXX=clang++-$(LLVM) cmake -S . -B build/$(1) -G Ninja \
	--log-level=WARNING -DCMAKE_BUILD_TYPE=Check -DCMAKE_CXX_FLAGS_CHECK='$(check_flags)' \
	-DPython_EXECUTABLE=$(abspath $(python)) -DTWINMEM_TESTS=ON -DTWINMEM_PRECOMPILE=ON \
	-DCMAKE_DISABLE_FIND_PACKAGE_OpenMP=ON
ctest := OMP_NUM_THREADS=1 ctest --output-on-failure --no-tests=error --parallel $(JOBS) --test-dir

.PHONY: help setup tools package demo test fuzz stubs wheel format lint tidy asan tsan clean
.NOTPARALLEL:

help: ## List the targets
	@sed -n 's/^\([a-z]*\):.*## /\1\t/p' Makefile | expand -t 10

setup: ## Install the system packages, and PyTorch and the Python tools into .venv
	@.ci/setup system g++ cmake ninja-build libabsl-dev libspdlog-dev nlohmann-json3-dev catch2
	@.ci/setup python $(VENV)

tools: setup ## Install Clang's tools, for the checks
	@.ci/setup system clang-$(LLVM) clang-format-$(LLVM) clang-tidy-$(LLVM) llvm-$(LLVM) \
		libclang-rt-$(LLVM)-dev

package: setup ## Build twinmem and install it into .venv
	@echo "Building twinmem. The first time takes some minutes."
	$(python) -m pip install --force-reinstall $(package_options) .

demo: package ## Train a small model under a limit, and compare it with plain PyTorch
	OMP_WAIT_POLICY=passive $(python) docs/examples/finetune.py --model small --steps 40 \
		--model-data-limit 64MiB --optimizer torch --compare

test: package ## Run the C++ and the Python tests
	cmake --build build/release
	$(ctest) build/release
	OMP_NUM_THREADS=1 $(python) -m pytest -n $(JOBS) --dist worksteal --durations 10

PROGRAMS ?= 5000
SEED ?= 1
fuzz: package ## Compare PROGRAMS random training programs from SEED with plain PyTorch
	TWINMEM_FUZZ_PROGRAMS=$(PROGRAMS) TWINMEM_FUZZ_SEED=$(SEED) TWINMEM_FUZZ_SHARDS=$(JOBS) \
		OMP_NUM_THREADS=1 $(python) -m pytest -n $(JOBS) tests/python/trust/test_fuzz.py

stubs: package ## Write the type stubs of the extension module anew
	$(python) .ci/make_stubs.py

wheel: setup ## Build a wheel into dist/
	$(python) -m pip wheel --wheel-dir dist $(package_options) .

format: tools ## Format all code
	clang-format-$(LLVM) -i $(call files,'*.cpp' '*.h' '*.c' '*.cu')
	ruff format

lint: tools ## Check the format, and run ruff and mypy
	@clang-format-$(LLVM) --dry-run --Werror $(call files,'*.cpp' '*.h' '*.c' '*.cu')
	ruff format --check
	ruff check
	mypy
	mypy docs/examples

# The files named cuda_* need the CUDA Toolkit.
TIDY ?= $(call files,'*.cpp' '*.c' $(if $(shell command -v nvcc),,':!*/cuda_*'))
tidy: tools ## Run clang-tidy on all code, or on the files in TIDY
	$(call configure_check,tidy) -DTWINMEM_PYTHON=ON
	ninja -C build/tidy -t targets all | grep -o '^[^:]*\.pch' | xargs ninja -C build/tidy -j $(JOBS)
	@echo $(TIDY) | xargs -n 1 -P $(JOBS) clang-tidy-$(LLVM) -p build/tidy --quiet

asan: tools ## Run the C++ tests under AddressSanitizer and UndefinedBehaviorSanitizer
	$(call configure_check,asan) -DTWINMEM_UNITY=ON -DTWINMEM_CUDA=OFF \
		-DTWINMEM_SANITIZE=address,undefined
	cmake --build build/asan --target unit_tests
	$(ctest) build/asan --tests-regex '^(plain|core|fuzz.*)$$'

tsan: tools ## Run the C++ tests that have threads under ThreadSanitizer
	$(call configure_check,tsan) -DTWINMEM_UNITY=ON -DTWINMEM_CUDA=OFF -DTWINMEM_SANITIZE=thread
	cmake --build build/tsan --target core_tests
	$(ctest) build/tsan --tests-regex '^core$$'

clean: ## Remove what was built
	rm -rf build dist
