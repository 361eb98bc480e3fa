PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile --disable-pip-version-check -c constraints.txt
# On every core, where pip would use one. Some packages ship files that do not compile.
COMPILE := $(BIN)/python -W ignore -m compileall -qq -j 0 .venv/lib runtime infra cli || true
TOOLS := .venv/.dev-installed node_modules/.installed

.PHONY: demo test test-quick test-gpu test-gpu-image lint bench fake-aws setup clean

demo: .venv/.installed
	@$(BIN)/batchgang demo

# More workers than two cores, as many tests wait for a timer.
test: $(TOOLS)
	$(BIN)/pytest -n 4 --dist loadgroup $(ARGS)

test-quick: $(TOOLS)
	$(BIN)/pytest -n 2 -m "not slow" $(ARGS)

# Installs nothing: it runs in the Python that has the machine's own torch, and pytest.
BACKEND = nccl
LOGS = gpu-logs
test-gpu:
	TEST_BACKEND="$(BACKEND)" TEST_LOGS="$(LOGS)" $(PYTHON) -m pytest -c tests/gpu/pytest.ini tests/gpu $(ARGS)

# Not in CI: it builds an image of over 5 GB. With CI set, a missing tool is a failure, not a skip.
test-gpu-image: .venv/.dev-installed
	CI=true $(BIN)/pytest -s tests/containers/real_gpu_recipe.py $(ARGS)

lint: .venv/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

# One of them: make bench ONLY=scale ARGS=--help
ONLY ?= start_up launch_scripts packages log_lines faults recovery network hangs stragglers probe_cost clean_exit scale soak transfers help_time chart
bench: .venv/.dev-installed
	@missed=0; for name in $(ONLY); do \
	  echo "== $$name"; PYTHONPATH=tests $(BIN)/python benchmarks/$$name.py $(ARGS) || missed=1; \
	done; exit $$missed

fake-aws: $(TOOLS)
	@PYTHONPATH=tests exec $(BIN)/python -m fake_aws $(ARGS)

setup: $(TOOLS)

clean:
	rm -rf .venv node_modules cdk.out dist .fake-aws .hypothesis .mypy_cache .pytest_cache .ruff_cache

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "batchgang needs Python 3.10 or later: try make PYTHON=python3.12")'
	@echo "Installing batchgang and PyTorch into .venv; the first time takes a few minutes."
	@test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@$(PIP) -e ".[torch]"
	@$(COMPILE)
	@touch $@

.venv/.dev-installed: .venv/.installed
	@echo "Installing the test tools into .venv."
	@$(PIP) -e ".[torch,dev]"
	@$(COMPILE)
	@touch $@

node_modules/.installed: package.json package-lock.json
	@npm ci --no-audit --no-fund --no-update-notifier --loglevel=error
	@touch $@
