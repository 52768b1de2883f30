# Every target sets up what it needs. `make PYTHON=python3.13 VENV=.venv13 test` uses another
# interpreter, and JAX="jax==0.10.2 jaxlib==0.10.2" another JAX.
PYTHON ?= python3
VENV ?= .venv
JAX ?= jax
ABI_DIR ?= build/abi
WERROR ?= OFF
JOBS ?= 2
COMPILE_JAX ?= 0.12
TUNIX_VENV ?= .venv-tunix

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
COMPILE_DIR := $(abspath build/compile-$(COMPILE_JAX))
NATIVE := CMakeLists.txt pyproject.toml $(shell find plugin -type f)
CXX_FILES = $(shell find plugin tests examples -name '*.h' -o -name '*.cc' -o -name '*.c')

.PHONY: demo docs test test-abi test-bindings test-compile test-cpp test-differential test-gpu test-install test-rdma test-slow test-tunix fuzz bench bench-changes lint format dev clean

demo: $(VENV)/.built
	$(BIN)/jax-xhost demo

bench: $(VENV)/.built
	$(BIN)/jax-xhost bench

# It downloads GPT-2 and trains it for a few minutes. It needs root, for network namespaces.
bench-changes: dev
	PYTHONPATH=examples $(BIN)/python benchmarks/changes.py $(ARGS)

dev: $(VENV)/.built $(VENV)/.tools

# The manual, in build/site. Any warning is an error. It needs npm, to get the diagrams' script.
docs: $(VENV)/.docs build/mermaid.min.js
	PATH="$(abspath $(BIN)):$$PATH" NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

# JOBS pytest processes take whole files, so that a file's tests share their workers' programs.
SIDE_BY_SIDE := $(if $(filter 1,$(JOBS)),,--numprocesses=$(JOBS) --dist=loadfile)
test: dev
	$(BIN)/python -m pytest $(SIDE_BY_SIDE) -m "not abi and not install and not slow" $(ARGS)

# In one process, since some of these tests take many GiB.
test-slow: dev
	$(BIN)/python -m pytest -m slow $(ARGS)

# Drawn calls against NumPy and jax.jit, from the sequence with this seed on.
CALLS ?= 2800
SEED ?= 0
test-differential: dev
	JAX_XHOST_TEST_CALLS=$(CALLS) JAX_XHOST_TEST_SEED=$(SEED) \
	  $(BIN)/python -m pytest -m slow --exitfirst --verbose tests/differential $(ARGS)

test-abi: dev $(ABI_DIR)/.installed
	XHOST_ABI_DIR=$(ABI_DIR) $(BIN)/python -m pytest -m abi $(ARGS)

test-install: dev
	$(BIN)/python -m pytest -m install $(ARGS)

test-cpp:
	tests/cpp/run.sh asan tsan

# Needs Python 3.12 or later. It brings its own JAX, whose version must be the CUDA plugin's.
test-compile: dev $(COMPILE_DIR)/.installed
	PYTHONPATH=$(COMPILE_DIR)/jax XHOST_COMPILE_CUDA=$(COMPILE_DIR)/cuda \
	  $(BIN)/python -m pytest -s tests/compile/check.py $(ARGS)

# Needs Python 3.12 or later. Tunix pins its own JAX, so it gets an environment of its own.
test-tunix:
	$(MAKE) VENV=$(TUNIX_VENV) JAX="-r tests/with_tunix/requirements.txt" $(TUNIX_VENV)/.tunix
	$(TUNIX_VENV)/bin/python -m pytest tests/with_tunix $(ARGS)

test-bindings: dev
	PYTHON=$(BIN)/python tests/cpp/run.sh bindings

fuzz:
	tests/cpp/run.sh fuzz 600

# Offline, against the JAX that is installed.
test-gpu:
	PYTHON=$(PYTHON) tests/gpu/run.sh $(ARGS)

test-rdma: dev
	PYTHON=$(BIN)/python tests/rdma/run.sh

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: $(VENV)/.tools
	$(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

clean:
	rm -rf $(VENV) build dist

$(VENV)/.created:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(PIP) $(JAX) tqdm scikit-build-core nanobind cmake ninja
	touch $@

$(VENV)/.built: $(VENV)/.created $(NATIVE)
	PATH="$(abspath $(BIN)):$$PATH" $(PIP) --no-build-isolation --editable . \
	  --config-settings='build-dir=build/{wheel_tag}' --config-settings=cmake.define.XHOST_WERROR=$(WERROR)
	touch $@

$(VENV)/.tools: $(VENV)/.created requirements-dev.txt
	$(PIP) $(JAX) -r requirements-dev.txt
	touch $@

$(VENV)/.tunix: $(VENV)/.built tests/with_tunix/requirements.txt
	$(PIP) -r tests/with_tunix/requirements.txt
	touch $@

$(VENV)/.docs: $(VENV)/.created requirements-docs.txt
	$(PIP) -r requirements-docs.txt -c requirements-dev.txt ruff
	touch $@

build/mermaid.min.js: requirements-docs-npm.txt
	mkdir -p build
	cd build && archive=$$(npm pack --loglevel=error $$(cat ../$<)) && \
	  tar --extract --touch --file $$archive --strip-components=2 package/dist/mermaid.min.js && \
	  rm $$archive

$(ABI_DIR)/.installed: requirements-abi.txt | $(VENV)/.created
	rm -rf $(ABI_DIR)
	$(PIP) --no-deps --target $(ABI_DIR) -r $<
	touch $@

$(COMPILE_DIR)/.installed: tests/compile/requirements-$(COMPILE_JAX).txt | $(VENV)/.created
	rm -rf $(COMPILE_DIR)
	$(PIP) --no-deps --target $(COMPILE_DIR)/jax -c $< jax jaxlib
	$(PIP) --no-deps --target $(COMPILE_DIR)/cuda -c $< jax-cuda13-pjrt jax-cuda13-plugin \
	  nvidia-cuda-nvcc nvidia-nvvm
	touch $@
