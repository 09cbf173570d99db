PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-gpu lint

demo: .venv/installed
	$(BIN)/python demo.py --out runs/demo

test: .venv/installed
	$(BIN)/python -m pytest -n 2 --dist worksteal

# This target installs nothing: it uses the torch of $(PYTHON), which also needs requirements.txt and pytest.
test-gpu:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'torch finds no GPU that it can use'"
	$(PYTHON) -m pytest -q -m gpu tests/training/test_cuda.py
	rm -rf runs/gpu-speed
	$(PYTHON) -m benchmarks.speed --out runs/gpu-speed --device cuda --sizes large --only ft mip moco

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
