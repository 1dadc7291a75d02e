PYTHON ?= python3
TORCH ?= 2.13.0
CONSTRAINTS ?= constraints.txt
VENV ?= .venv
JOBS ?= 2
BIN := $(VENV)/bin
INSTALL := install --quiet --constraint $(CONSTRAINTS)
PYTEST := $(BIN)/pytest --numprocesses $(JOBS) --dist worksteal
CUDA_TORCH ?= 2.14.1
CUDA_VENV ?= .venv-cuda
ON_NULL_DEVICE := PYTHONPATH=tests $(CUDA_VENV)/bin/python -m support.null_device $(CUDA_VENV)/bin/python
# The venv if there is one, and otherwise the packages of PYTHON.
AS_INSTALLED = $$(command -v $(BIN)/python || echo $(PYTHON))

# Tests start hundreds of processes, and each would otherwise compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train test test-slow test-long test-gpu test-cuda test-finetune test-hosts lint bench bench-cuda

train: $(VENV)/.runtime
	$(BIN)/fshard train $(ARGS)

test: $(VENV)/.dev
	$(PYTEST) $(ARGS)

# With `test`, this is all that CI runs. No case is in both.
test-slow: $(VENV)/.dev
	$(PYTEST) -m 'slow and not long' $(ARGS)

# Sweeps, and what downloads models, installs packages or needs root.
test-long: $(VENV)/.dev
	$(PYTEST) -m long $(ARGS)

# Installs nothing.
test-gpu:
	$(AS_INSTALLED) -m pytest -m gpu tests/distributed/test_gpu.py $(ARGS)

# Needs no GPU. It installs torch's CUDA build, which takes 6 GB.
test-cuda: $(CUDA_VENV)/.ready
	$(ON_NULL_DEVICE) -m pytest tests/cuda $(ARGS)

# Downloads HuggingFaceTB/SmolLM2-135M and SmolLM2-135M-Instruct.
test-finetune: $(VENV)/.dev
	$(BIN)/pytest -m long tests/cli/test_train_smollm.py $(ARGS)

# Makes two network namespaces, which takes root and iproute2.
test-hosts: $(VENV)/.dev
	$(BIN)/pytest -m long tests/cli/test_train_hosts.py $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Installs nothing if the packages that it needs are there already.
bench:
	@$(AS_INSTALLED) -c "import fshard, transformers" 2>/dev/null || $(MAKE) $(VENV)/.dev
	$(AS_INSTALLED) -m benchmarks.speed $(ARGS)

bench-cuda: $(CUDA_VENV)/.ready
	$(ON_NULL_DEVICE) -m benchmarks.gpu_work $(ARGS)

$(VENV)/.runtime: pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip $(INSTALL) torch==$(TORCH) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.runtime
	$(BIN)/pip $(INSTALL) torch==$(TORCH) --editable '.[dev]'
	touch $@

$(CUDA_VENV)/.ready: pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/pip $(INSTALL) torch==$(CUDA_TORCH) --editable '.[hf]' psutil pytest pytest-timeout
	touch $@
