name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      TORCH: "2.13.0"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # On Linux, pip would take torch's CUDA build, with which the simulated GPUs are skipped.
      - name: Install torch's CPU build
        run: |
          python -m venv .venv
          pipx run uv pip install --python .venv --torch-backend cpu --compile-bytecode \
            --constraints constraints.txt "torch==$TORCH"
      - run: .ci/run
