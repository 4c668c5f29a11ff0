PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml setup.py $(wildcard src/abreast/transport/kernel/*)

.PHONY: demo test lint benchmark cluster gpu endurance

demo: $(VENV)/.installed
	$(BIN)/abreast train code -n 2 --out runs/demo --resume never
	$(BIN)/abreast complete runs/demo 'def __init__(se' --temperature 0.7

test: $(VENV)/.installed-test
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.installed-benchmark
	$(BIN)/abreast run -n 2 --keep-gloo benchmarks/peers.py
	$(BIN)/abreast run -n 4 --keep-gloo benchmarks/peers.py --loads linear mnist --rounds 7
	$(BIN)/abreast run -n 2 --keep-gloo benchmarks/exactness.py
	$(BIN)/python benchmarks/sharding.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/mpiexec -n 2 $(BIN)/python benchmarks/all_reduce.py
	$(BIN)/python benchmarks/launchers.py $(if $(MNIST),--data "$(MNIST)")
	$(BIN)/python benchmarks/check.py
	$(BIN)/python benchmarks/records.py
	$(BIN)/python benchmarks/report.py
	$(BIN)/python benchmarks/corpus.py

cluster: $(VENV)/.installed-cluster
	$(BIN)/pytest tests/test_hosts.py tests/test_schedulers.py -m ''
	$(BIN)/python benchmarks/hosts.py $(if $(MNIST),--accuracy "$(MNIST)")

# Offline, with the torch and the other packages that $(PYTHON) has.
gpu:
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation --upgrade --target build/gpu .
	PYTHONPATH="$(CURDIR)/build/gpu:$$PYTHONPATH" $(PYTHON) -m pytest tests/test_cuda.py
	PYTHONPATH="$(CURDIR)/build/gpu:$$PYTHONPATH" $(PYTHON) -m abreast run -n 2 --keep-gloo benchmarks/gpu.py

endurance: $(VENV)/.installed
	$(BIN)/abreast run -n 3 --hang-timeout 60 benchmarks/stress.py
	$(BIN)/python benchmarks/kills.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

$(VENV)/.installed-%: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[$*]'
	touch $@ $(VENV)/.installed
