PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml setup.py $(wildcard src/abreast/comm/shm/kernel/*)
# Container images often set it, and each of the tests' thousands of processes would then compile abreast again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint benchmark cluster endurance
.PHONY: gpu gpu-install gpu-doctor gpu-resnet gpu-transformer gpu-tests
.NOTPARALLEL:

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

test: $(VENV)/.installed-test
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not (slow or root or ray)"

test-all: test
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "(slow or root) and not ray"

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.installed-benchmark
	$(BIN)/abreast run -n 2 --keep-gloo benchmarks/peers.py
	$(BIN)/abreast run -n 4 --keep-gloo benchmarks/peers.py --loads linear mnist --rounds 3
	$(BIN)/abreast run -n 2 --keep-gloo benchmarks/exactness.py --rounds 12
	$(BIN)/abreast run -n 2 --keep-gloo benchmarks/lengths.py
	$(BIN)/abreast run -n 2 --keep-gloo benchmarks/joint.py
	$(BIN)/abreast run -n 2 --keep-gloo benchmarks/stragglers.py
	$(BIN)/python benchmarks/many_workers.py --python
	$(BIN)/python benchmarks/trainer.py
	$(BIN)/python benchmarks/strategy.py
	$(BIN)/python benchmarks/sharding.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/loading.py
	$(BIN)/python benchmarks/streams.py
	$(BIN)/mpiexec -n 2 $(BIN)/python benchmarks/all_reduce.py
	$(BIN)/python benchmarks/launchers.py $(if $(MNIST),--data "$(MNIST)")
	$(BIN)/python benchmarks/check.py --rounds 7
	$(BIN)/python benchmarks/records.py
	$(BIN)/python benchmarks/report.py
	$(BIN)/python benchmarks/corpus.py
	$(BIN)/abreast train code -n 2 --out runs/benchmark
	$(BIN)/python benchmarks/autocomplete.py runs/benchmark

cluster: $(VENV)/.installed-cluster
	$(BIN)/pytest -m "root or ray"
	$(BIN)/python benchmarks/hosts.py $(if $(MNIST),--accuracy "$(MNIST)")
	$(BIN)/python benchmarks/lost_host.py

# Offline, with the torch and the other packages that $(PYTHON) has. A part that fails or hangs does not stop the
# others, and their limits add up to under 8 minutes. GPU_SECONDS replaces every limit. A part that reaches its limit
# gets SIGINT, at which the doctor and pytest print what they have.
gpu:
	@$(MAKE) --keep-going --no-print-directory gpu-doctor gpu-resnet gpu-transformer gpu-tests

GPU_BENCHMARK = -n gpu --keep-gloo benchmarks/gpu.py
within = PYTHONPATH="$(CURDIR)/build/gpu$${PYTHONPATH:+:$$PYTHONPATH}" PYTHONUNBUFFERED=1 \
	timeout --verbose --foreground --signal=INT --kill-after=5 $(or $(GPU_SECONDS),$(1)) $(PYTHON)

gpu-install:
	$(call within,40) -m pip install --quiet --no-index --no-deps --no-build-isolation --upgrade --target build/gpu .

gpu-doctor: gpu-install
	$(call within,130) -m abreast doctor --timeout 60

gpu-resnet gpu-transformer: gpu-%: gpu-install
	$(call within,65) -m abreast run $(GPU_BENCHMARK) $*

gpu-tests: gpu-install
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(call within,150) -m pytest --verbose -m cuda tests/accelerator/test_cuda.py

endurance: $(VENV)/.installed-test
	$(BIN)/abreast run -n 3 --hang-timeout 60 benchmarks/stress.py
	$(BIN)/python benchmarks/kills.py
	PROGRAMS=500 $(BIN)/pytest --numprocesses 2 tests/training/test_programs.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

$(VENV)/.installed-%: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[$*]'
	touch $@ $(VENV)/.installed
