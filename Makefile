PYTHON ?= python3
# For development only. On Linux it is a CUDA build, with the Triton that `test-triton` needs.
TORCH := torch==2.16.0
BIN := .venv/bin
PYTEST := -m pytest -n 2 --dist loadgroup

.PHONY: demo test lint test-triton test-frameworks test-versions test-teeth bench gpu

demo: .venv/demo
	$(BIN)/python examples/digits.py

test: .venv/dev
	$(BIN)/python $(PYTEST)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The CUDA plan without a GPU: Triton compiles the real kernels, and their PTX runs on the CPU.
SIMULATED := tests/gpu_simulation tests/runtime tests/functional/test_precision.py
SIMULATED += tests/optimizer/test_maths.py tests/optimizer/test_rules.py
SIMULATED += tests/optimizer/test_overwritten.py tests/optimizer/test_clipping.py
SIMULATED += tests/optimizer/test_ranger21.py
test-triton: .venv/dev
	$(BIN)/python $(PYTEST) --simulate-gpu=90 $(SIMULATED)
	$(BIN)/python $(PYTEST) --simulate-gpu=80 tests/gpu_simulation

test-frameworks: .venv/dev
	$(BIN)/uv pip install --quiet --python .venv $(TORCH) -r requirements-frameworks.txt
	$(BIN)/python $(PYTEST) tests/frameworks

# Older torches fuse differently. They have no build for Python 3.15, so the package is not installed.
test-versions: .venv/dev
	set -e; for torch in 2.11 2.13; do \
		$(BIN)/uv venv --quiet --allow-existing --python 3.14 .venv-$$torch; \
		$(BIN)/uv pip install --quiet --python .venv-$$torch "torch==$$torch.*" -r requirements-dev.txt; \
		.venv-$$torch/bin/python $(PYTEST); \
	done

# Break each expression of the spec in turn, and see that a test fails.
test-teeth: .venv/dev
	$(BIN)/python tests/mutate_spec.py

bench: .venv/dev
	$(BIN)/python -m bench

# This uses $(PYTHON) as it is, since a CUDA build of torch depends on the machine.
ON_A_GPU := tests/runtime tests/kernels tests/functional tests/optimizer
ON_A_GPU += tests/explain/test_report.py tests/test_docs.py
gpu:
	$(PYTHON) -m pytest -n auto --maxprocesses 16 -m cuda $(ON_A_GPU)
	$(PYTHON) -m bench --device cuda

.venv/demo: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python .venv $(TORCH) scikit-learn tqdm -e .
	touch $@

.venv/dev: .venv/demo requirements-dev.txt
	$(BIN)/uv pip install --quiet --python .venv $(TORCH) -r requirements-dev.txt
	touch $@
