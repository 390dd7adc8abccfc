PYTHON ?= python3
# For development only: the package itself takes torch 2.11 and later.
TORCH := torch==2.13.0
BIN := .venv/bin
PYTEST := -m pytest -n 2 --dist loadgroup

.PHONY: demo test lint test-triton test-versions test-teeth bench gpu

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
test-triton: .venv-triton/ready
	.venv-triton/bin/python $(PYTEST) --simulate-gpu=90 $(SIMULATED)
	.venv-triton/bin/python $(PYTEST) --simulate-gpu=80 tests/gpu_simulation

# The oldest torch that is supported and the newest release, which fuse differently.
test-versions: .venv/dev
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-oldest
	$(BIN)/uv pip install --quiet --python .venv-oldest 'torch==2.11.*' -r requirements-dev.txt -e .
	.venv-oldest/bin/python $(PYTEST)
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-newest
	$(BIN)/uv pip install --quiet --python .venv-newest --upgrade torch -r requirements-dev.txt -e .
	.venv-newest/bin/python $(PYTEST)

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
	$(BIN)/pip install --quiet $(TORCH) scikit-learn tqdm -e .
	touch $@

.venv/dev: .venv/demo requirements-dev.txt
	$(BIN)/pip install --quiet $(TORCH) -r requirements-dev.txt
	touch $@

# Triton needs a CUDA build of torch, of several gigabytes.
.venv-triton/ready: .venv/dev
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-triton
	$(BIN)/uv pip install --quiet --python .venv-triton $(TORCH) -r requirements-dev.txt -e .
	touch $@
