PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-gpu lint

demo: .venv/installed
	$(BIN)/python demo.py --out runs/demo

test: .venv/installed
	$(BIN)/python -m pytest -n 2 --dist worksteal

test-gpu: .venv/installed
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'torch finds no GPU that it can use'"
	$(BIN)/python -m pytest -q -m gpu -n 4
	rm -rf runs/gpu-speed
	$(BIN)/python -m benchmarks.speed --out runs/gpu-speed --device cuda --only ft mip moco --compile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
