VENV := .venv
BIN := $(VENV)/bin
GPU_EXTRA := $(if $(shell command -v nvidia-smi),[cu12])
TYPED := build/typed

# For gpu-check: see docs/cli.md.
OUT ?= gpu-check-output
CHECK_PYTHON = $(or $(PYTHON),$(shell $(BIN)/python -c "import numpy" 2>/dev/null && echo $(BIN)/python),python3)
switch = $(if $(filter-out 0,$(1)),$(2))

.PHONY: bench test lint kernels gpu-check

bench: $(VENV)/base.stamp
	$(BIN)/python -m cuquant bench $(ARGS)

test: $(VENV)/dev.stamp
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 $(ARGS)

# mypy must see bench/ where it is installed, inside the package, so it checks a tree of links.
lint: $(VENV)/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@rm -rf $(TYPED) && mkdir -p $(TYPED)/cuquant && ln -s "$(CURDIR)"/cuquant/* "$(CURDIR)/bench" $(TYPED)/cuquant/
	cd $(TYPED) && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p cuquant

kernels: $(VENV)/dev.stamp
	$(BIN)/python -m cuquant.bench.compile_gate

# Installs nothing, because a GPU machine may have no network.
gpu-check:
	@$(CHECK_PYTHON) -m cuquant.bench.gpu_check --out "$(OUT)" --steps "$(STEPS)" \
		$(call switch,$(PEERS),--peers) $(call switch,$(REHEARSE),--rehearse)

$(BIN)/pip:
	$(or $(PYTHON),python3) -m venv $(VENV)

$(VENV)/base.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install -q --disable-pip-version-check -e ".$(GPU_EXTRA)"
	@touch $@

$(VENV)/dev.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install -q --disable-pip-version-check -e ".[dev]"
	@touch $@ $(VENV)/base.stamp
