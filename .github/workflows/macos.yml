# What Linux cannot show: that Xcode builds and links the package, and that Apple's compiler accepts
# the kernels. A hosted runner's virtual GPU is too old to run them, so the tests use its CPU.
name: macOS

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  build:
    runs-on: macos-15 # arm64
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Build the wheel
        run: python -m pip wheel --verbose --no-deps --wheel-dir dist .
      - name: Install it
        run: |
          wheels=(dist/*.whl)
          python -m pip install "${wheels[0]}[test]"
      - name: Compile every kernel with Apple's compiler
        run: colibri verify --compile-only
      - name: Test on the CPU
        run: python -m pytest -q --numprocesses=auto --ignore tests/gpu
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist/*.whl
