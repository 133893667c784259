# Every target sets itself up in .venv. `make TARGET PYTHON=python3` uses that interpreter as it is.
# ARGS goes to the target's command: `make report ARGS="nn_kernels --quick"`.
ifeq ($(origin PYTHON),undefined)
PYTHON := .venv/bin/python
SETUP := .venv/installed
endif

# The driver decides between CUDA 12 and 13. With no driver it is 13. `make CUDA=12` overrides that.
CUDA := $(shell nvidia-smi 2>/dev/null | grep -q 'CUDA Version: 12' && echo 12 || echo 13)
PEERS_12 := ".[cu12,peers-cu12]" --extra-index-url https://download.pytorch.org/whl/cu128
PEERS_13 := ".[cu13,peers]"

.PHONY: report stale lab test test-full lint torch peers

report: $(SETUP)
	$(PYTHON) -m perfkit report $(ARGS)

stale: $(SETUP)
	$(PYTHON) -m perfkit report --stale $(ARGS)

lab: $(SETUP)
	$(PYTHON) -m jupyterlab $(ARGS)

test-full: FULL := --full
test test-full: $(SETUP)
	@# Tests start many processes, which would each compile perfkit under PYTHONDONTWRITEBYTECODE.
	$(PYTHON) -m compileall -q perfkit
	@# There is a worker for each core, so PyTorch and BLAS get one thread in each.
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -n auto --dist loadgroup -m "not alone" $(FULL) $(ARGS)
	$(PYTHON) -m pytest -q -m alone tests/gpu $(FULL)

lint: $(SETUP)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

# Without PyTorch, `make test` skips the tests of pk.bench, and without transformers those of the
# reference forward pass. These are the versions that CI tests.
torch: $(SETUP)
	$(PYTHON) -m pip install -q torch==2.13.0 "transformers==5.*"

# PyTorch, Triton, CuPy and nvbench: several gigabytes, so they are installed only on request.
peers: $(SETUP)
	$(PYTHON) -m pip install -e $(PEERS_$(CUDA))

.venv/installed: pyproject.toml
	@python3 -c 'import sys; sys.exit(sys.version_info < (3, 11) and "perfkit needs Python 3.11 or later as python3")'
	python3 -m venv .venv
	.venv/bin/python -m pip install -q -e ".[dev,cu$(CUDA)]"
ifeq ($(CUDA),12)
	@# Its own pin of cuda-bindings is older than numba-cuda allows, so pip cannot resolve it.
	.venv/bin/python -m pip install -q --no-deps cupti-python==12.8.0
endif
	touch $@
