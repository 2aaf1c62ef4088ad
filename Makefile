VENV := .venv
BIN := $(VENV)/bin
GPU_PYTHON := $(or $(PYTHON),$(if $(wildcard $(BIN)/pytest),$(BIN)/python,python3))
PYTHON ?= python3
BOUNDS_VENV ?= build/bounds
QUICK_TESTS := tests/data/test_order.py tests/data/test_views.py \
	$(patsubst %,tests/training/test_%.py,settings metrics baseline_formulas concept_uda)
# These use the libraries for file formats, trackers and locks, and no other from the dev extra.
LIBRARY_TESTS := $(patsubst %,tests/data/test_%.py,deep_images image_files ordinary_files) \
	tests/ecosystem/test_trackers.py tests/runs/test_lock.py tests/distributed/test_cpu_quota.py
EXTRAS := dev,deepspeed,onnx,dicom,heic,parquet,excel,pandas,mlflow,wandb,docs
ifeq ($(shell uname -s),Linux)
EXTRAS := $(EXTRAS),dali,nvcc
endif

.PHONY: demo docs quick test pytest lint cluster-check gpu-check bounds-check

demo: $(VENV)/.installed
	$(BIN)/conceptshift demo

# Into build/site. A broken link fails it.
docs: $(VENV)/.installed-extras
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

# Side by side, since the tests often leave a core waiting.
test: $(VENV)/.installed-extras
	$(MAKE) --no-print-directory -j3 lint docs pytest

# The tests start many processes, each of which would otherwise compile torch anew where bytecode is turned off.
# tests/conftest.py puts the slowest files first.
pytest: $(VENV)/.installed-extras
	MAKEFLAGS= PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

# Under a minute, for use while editing.
quick: $(VENV)/.installed-extras
	$(BIN)/ruff check .
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest -q $(QUICK_TESTS)

lint: $(VENV)/.installed-extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PYTHONPATH=kernels $(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# Needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2.
cluster-check: $(VENV)/.installed-extras
	$(BIN)/pytest -m cluster -v --durations 5 tests/cluster

# Installs nothing, so that it runs without a network: it uses PYTHON if given, or .venv if that has pytest.
gpu-check:
	PYTHONDONTWRITEBYTECODE= PYTHONPATH=.:kernels:$$PYTHONPATH $(GPU_PYTHON) -m benchmarks.speed.gpu_check --out $(or $(OUT),runs/gpu-check)

# The oldest release of every dependency that pyproject.toml allows, in a new environment. pip cannot choose those.
bounds-check:
	$(PYTHON) -m venv --clear $(BOUNDS_VENV)
	$(BOUNDS_VENV)/bin/python -m pip install uv pytest hypothesis
	$(BOUNDS_VENV)/bin/uv pip install --python $(BOUNDS_VENV) --resolution lowest-direct -e ".[$(EXTRAS:dev,%=%)]"
	PYTHONDONTWRITEBYTECODE= $(BOUNDS_VENV)/bin/pytest -m bounds -v tests/bounds
	PYTHONDONTWRITEBYTECODE= $(BOUNDS_VENV)/bin/pytest -q $(LIBRARY_TESTS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python tools/install_torch.py
	$(BIN)/python -m pip install --no-compile -e .
	touch $@

$(VENV)/.installed-extras: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --no-compile -e ".[$(EXTRAS)]"
	touch $(VENV)/.installed $@
