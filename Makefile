# Every target sets itself up in .venv. `make TARGET PYTHON=python3` uses that interpreter as it is.
# ARGS goes to the target's command: `make report ARGS="nn_kernels --quick"`.
ifeq ($(origin PYTHON),undefined)
PYTHON := .venv/bin/python
SETUP := .venv/installed
endif

.PHONY: report stale lab test test-full lint torch peers

report: $(SETUP)
	$(PYTHON) -m perfkit report $(ARGS)

stale: $(SETUP)
	$(PYTHON) -m perfkit report --stale $(ARGS)

lab: $(SETUP)
	$(PYTHON) -m jupyterlab $(ARGS)

test-full: FULL := --full
test test-full: $(SETUP)
	$(PYTHON) -m pytest -q -n auto --dist loadgroup -m "not alone" $(FULL) $(ARGS)
	$(PYTHON) -m pytest -q -m alone tests/gpu $(FULL)

lint: $(SETUP)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

# Without PyTorch, `make test` skips the tests of pk.bench. This is the version that CI tests.
torch: $(SETUP)
	$(PYTHON) -m pip install -q torch==2.13.0

# PyTorch, Triton, CuPy and nvbench: several gigabytes, so they are installed only on request.
peers: $(SETUP)
	$(PYTHON) -m pip install -e ".[peers]"

.venv/installed: pyproject.toml
	@python3 -c 'import sys; sys.exit(sys.version_info < (3, 11) and "perfkit needs Python 3.11 or later as python3")'
	python3 -m venv .venv
	.venv/bin/python -m pip install -q -e ".[dev]"
	touch $@
