PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test lint gpu-check

demo: $(READY)
	$(BIN)/torchgauge bench examples/gelu.py

test: $(READY)
	$(BIN)/python -m pytest -n 2 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Uses the Python that it finds, since a GPU machine has its own build of torch.
gpu-check:
	$(PYTHON) scripts/gpu_check.py

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[cluster,dev,models]'
	touch $@
