# Every target sets up what it needs. `make help` lists them.

VENV ?= .venv
ARGS ?=

ENVIRONMENT := bash scripts/environment.sh
WORKERS ?= $(if $(filter test-gpu,$@),$(shell $(ENVIRONMENT) gpu-workers),2)
LOWER_VENV := $(VENV)-lower-bound
PINNED_VENV := $(VENV)-pinned
PYTEST = -m pytest -n $(WORKERS) --dist worksteal --durations 10
GPU := $(shell $(ENVIRONMENT) has-gpu && echo yes)

# Without bytecode, every test worker and subprocess would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

ifndef GPU
# The CUDA plugin is here for offline compiling only, and would print a traceback at start-up.
export JAX_PLATFORMS ?= cpu
else
test-gpu: SHORT_LIMIT := --hang-timeout 30
# Only the tests' own yardsticks would be tuned, which would take longer than running them.
test-gpu: export XLA_FLAGS := --xla_gpu_autotune_level=0 $(XLA_FLAGS)
endif

# Sets $python to an ambient Python that has the run-time dependencies and the packages $(1), at
# setup.cfg's versions, so that no network is needed. Failing that, it sets up the virtual one.
choose_python = python=$$($(ENVIRONMENT) ambient $(1)) || \
	{ $(MAKE) --no-print-directory $(VENV)/.test && python=$(VENV)/bin/python; }

.PHONY: help demo test test-long test-slow test-gpu test-lower-bound test-package bench lint format clean
.NOTPARALLEL:

help: ## List the targets. ARGS="..." goes to pytest, the demo or the benchmarks.
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-18s%s\n", $$1, $$2 }' Makefile

demo: $(VENV)/.run ## Run the demo.
	$(VENV)/bin/python examples/demo.py $(ARGS)

test: $(VENV)/.test ## Run the quick tests.
	$(VENV)/bin/python $(PYTEST) --tier "not long and not slow" $(ARGS)

test-long: $(PINNED_VENV)/.test ## Run the longer tier, on the versions in .ci/pins.txt.
	$(PINNED_VENV)/bin/python $(PYTEST) --tier "long and not slow" $(ARGS)

test-slow: $(VENV)/.test ## Run the sweeps that CI leaves out.
	$(VENV)/bin/python $(PYTEST) --tier slow $(ARGS)

test-gpu: ## Run the kernel suites on this machine's GPU.
	@$(if $(GPU),,echo "No NVIDIA GPU here: the kernels will be interpreted, not run.")
	@$(call choose_python,pytest pytest-xdist) && set -x && "$$python" -u $(PYTEST) \
		--tier "gpu and not slow" -v --tb short --max-worker-restart 1000 $(SHORT_LIMIT) $(ARGS)

test-lower-bound: $(LOWER_VENV)/.test ## Run a short subset on the oldest supported versions.
	$(LOWER_VENV)/bin/python $(PYTEST) --tier "lower_bound and not slow" $(ARGS)

test-package: $(VENV)/.test ## Install a wheel and a git URL outside the checkout, and run them.
	$(VENV)/bin/python -m pytest tests/project/packaging_test.py $(ARGS)

bench: ## Run the benchmarks.
	@$(call choose_python,) && set -x && "$$python" -m benchmarks $(ARGS)

lint: $(VENV)/.lint ## Check style and types.
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

format: $(VENV)/.lint ## Format the code, and fix what ruff can.
	$(VENV)/bin/ruff format .
	$(VENV)/bin/ruff check --fix .

clean: ## Remove the environments and caches.
	rm -rf $(VENV) $(LOWER_VENV) $(PINNED_VENV) .venv-tools build dist *.egg-info .mypy_cache .pytest_cache .ruff_cache

$(VENV)/.run: EXTRAS :=
$(VENV)/.lint: EXTRAS := lint
$(VENV)/.test: EXTRAS := test offline
$(VENV)/.run $(VENV)/.lint $(VENV)/.test: setup.cfg scripts/environment.sh
	@$(ENVIRONMENT) install $(VENV) $(EXTRAS)
	@touch $@

$(LOWER_VENV)/.test: setup.cfg scripts/environment.sh
	@LOWER_BOUNDS=1 $(ENVIRONMENT) install $(LOWER_VENV) test offline
	@touch $@

$(PINNED_VENV)/.test: setup.cfg scripts/environment.sh .ci/pins.txt
	@PINS=.ci/pins.txt $(ENVIRONMENT) install $(PINNED_VENV) test offline lint
	@touch $@
