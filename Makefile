PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed
PYTEST := $(BIN)/python -m pytest
# How long one of the long tests may take before it counts as hung.
LONG := -o faulthandler_timeout=3600
# The long tests and the benchmarks use MinIO for S3 if `.ci/install` has put it here, and moto otherwise.
WITH_MINIO := HEADRACE_TEST_MINIO=$${HEADRACE_TEST_MINIO:-$(wildcard $(CURDIR)/.venv/programs/bin/minio)}

.PHONY: install train test test-slow test-release test-faults test-gpu fuzz lint bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt $(wildcard headrace/kernel/src/*)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Headrace needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@

# make train ARGS="data.path=/lake/photos model=resnet18"
train: $(INSTALLED)
	@$(BIN)/headrace train $(ARGS)

# With ARGS, one pytest runs just what they pick: make test ARGS="tests/unit/lake -k filter"
test: $(INSTALLED)
ifdef ARGS
	$(PYTEST) -m 'not slow and not release' $(ARGS)
else
	$(PYTEST) -m 'not slow and not release' -n 2 tests/unit
	$(PYTEST) -m 'not slow and not release' -n 2 --dist loadgroup tests/integration tests/compat
endif

test-slow: $(INSTALLED)
	$(WITH_MINIO) $(PYTEST) -m 'slow and not release' $(ARGS)

test-release: $(INSTALLED)
	$(WITH_MINIO) $(PYTEST) $(LONG) -m release $(ARGS)

test-faults: $(INSTALLED)
	$(WITH_MINIO) $(PYTEST) $(LONG) -m faults $(ARGS)

# Needs an NVIDIA GPU, and fails without one. make test-gpu PHOTOS=/data/coco also times ResNet-50 on both engines.
test-gpu: $(INSTALLED)
	HEADRACE_TEST_GPU=1 $(PYTEST) -m gpu $(ARGS)
ifdef PHOTOS
	$(BIN)/python -m benchmarks.gpu --photos '$(PHOTOS)' engine=local
	$(BIN)/python -m benchmarks.gpu --photos '$(PHOTOS)' engine=ray
else
	@echo "For ResNet-50's share of its ceiling, add PHOTOS=<a folder of JPEGs>."
endif

# Needs clang and its sanitisers: on Debian, the packages clang and libclang-rt-dev.
FUZZ_SECONDS ?= 1200
fuzz: $(INSTALLED)
	$(BIN)/python -m tests.kernel.fuzz --seconds $(FUZZ_SECONDS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# make bench PHOTOS=/data/coco. Some peers would call home, so they run with no network.
bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.environments
	$(WITH_MINIO) scripts/offline $(BIN)/python -m benchmarks.speed --photos '$(PHOTOS)' $(ARGS)
	$(WITH_MINIO) scripts/offline $(BIN)/python -m benchmarks.reading --photos '$(PHOTOS)'
	$(WITH_MINIO) scripts/offline $(BIN)/python -m benchmarks.serial_parts --photos '$(PHOTOS)'
	$(WITH_MINIO) scripts/offline $(BIN)/python -m benchmarks.paths --photos '$(PHOTOS)'
	scripts/offline $(BIN)/python -m benchmarks.recipes --photos '$(PHOTOS)'
	scripts/offline $(BIN)/python -m benchmarks.functions --photos '$(PHOTOS)'
	scripts/offline $(BIN)/python -m benchmarks.columns
	$(if $(SOUNDS)$(VIDEOS),scripts/offline $(BIN)/python -m benchmarks.media --sounds '$(SOUNDS)' --videos '$(VIDEOS)')
	$(BIN)/hf download --quiet distilbert/distilgpt2 --include '*.json' --include '*.txt'
	scripts/offline $(BIN)/python -m benchmarks.packing
	scripts/offline $(BIN)/python -m benchmarks.sources
	scripts/offline $(BIN)/python -m benchmarks.indexing
	scripts/offline $(BIN)/python -m benchmarks.startup --photos '$(PHOTOS)'
	scripts/offline $(BIN)/python -m benchmarks.augment --photos '$(PHOTOS)'
