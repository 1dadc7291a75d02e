PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: train test test-long test-gpu test-finetune test-hosts lint bench

train: $(VENV)/.runtime
	$(BIN)/fshard train $(ARGS)

test: $(VENV)/.dev
	$(BIN)/pytest $(ARGS)

test-long: $(VENV)/.dev
	$(BIN)/pytest -m long $(ARGS)

# Installs nothing. It uses the venv if there is one, and otherwise the packages of PYTHON.
test-gpu:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m pytest -m gpu tests/distributed/test_gpu.py $(ARGS)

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

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks.speed $(ARGS)

$(VENV)/.runtime: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==$(TORCH) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.runtime
	$(BIN)/pip install --quiet torch==$(TORCH) --editable '.[dev]'
	touch $@
