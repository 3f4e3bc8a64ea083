# `make help` lists the targets. ARGS go to the target's command.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
RUN := $(BIN)/quora-han
PARALLEL := --numprocesses auto --maxprocesses 4 --dist worksteal

# Paths travel in the environment, so that spaces and quotes in them stay text.
export QUORA_HAN_INPUT := $(value INPUT)
export QUORA_HAN_STORE := $(value STORE)

.PHONY: help install submit test test-all lint lock notebook bundle download upload-vectors \
	push kaggle-submit bench growth contest gpu-check ablation rehearsal

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-15s %s\n", $$1, $$2}' Makefile

$(READY): pyproject.toml requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(None if (3, 11) <= sys.version_info < (3, 14) else \
		"quora-han needs Python 3.11 to 3.13. Name one: make install PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	@touch $@

install: $(READY) ## Make .venv. EXTRAS=transformer adds PyTorch
ifneq ($(EXTRAS),)
	$(BIN)/pip install --quiet --constraint requirements.txt --constraint constraints.txt \
		--editable ".[$(EXTRAS)]"
endif

submit: $(READY) ## Train on INPUT (default input/, or the sample) and write submission.csv
	@$(BIN)/python -m quora_han.cli.submit $(ARGS)

test: $(READY) ## Run the quick tests
	$(BIN)/pytest $(PARALLEL) -m "not slow" $(ARGS)

test-all: $(READY) ## Run every test; needs Chromium and Python 3.13
	$(BIN)/pytest $(PARALLEL) $(ARGS)

lint: $(READY) ## Run ruff and mypy, and check that the kernel is fresh
	$(BIN)/ruff check .
	$(BIN)/ruff format --check --exclude kernel .
	$(BIN)/mypy
	$(RUN) bundle --check

lock: ## Pin requirements.txt from pyproject.toml
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --extra dev --no-annotate \
		--custom-compile-command "make lock" pyproject.toml --output-file requirements.txt $(ARGS)

notebook: $(READY) ## Open the notebooks
	$(BIN)/jupyter lab --LabApp.default_url=/lab/tree/notebooks $(ARGS)

bundle: $(READY) ## Build kernel/kernel.py from src/
	@$(RUN) bundle $(ARGS)

download: $(READY) ## Fetch the competition's files into input/
	@$(RUN) kaggle download $(ARGS)

upload-vectors: $(READY) ## Upload the vector store STORE as a private dataset
	@$(RUN) kaggle upload-vectors "$${QUORA_HAN_STORE:?name the store: STORE=folder}" $(ARGS)

push: $(READY) ## Run the kernel on Kaggle and fetch its output
	@$(RUN) kaggle push $(ARGS)

kaggle-submit: $(READY) ## Spend one of the day's submissions on the last pushed version
	@$(RUN) kaggle submit $(ARGS)

bench: $(READY) ## Time the product beside its peers, on the questions in INPUT
	$(BIN)/python -m benchmarks.speed $(ARGS)

growth: $(READY) ## Check time and memory at ten times the rows, text length and seeds
	$(BIN)/python -m benchmarks.growth

contest: $(READY) ## Count the GPU step's copies, simulate the two hours, and throttle real runs
	$(BIN)/python -m benchmarks.gpu_step
	$(BIN)/python -m benchmarks.contest
	$(BIN)/python -m benchmarks.budget

# It installs nothing, so that it runs on a borrowed machine that has only PyTorch's libraries.
gpu-check: ## Train on the GPU with PyTorch, and compare with the CPU. ARGS may name an encoder's folder
	PYTHONPATH="$$PWD/src$${PYTHONPATH:+:$$PYTHONPATH}" HF_HUB_OFFLINE=1 \
		$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

ablation: $(READY) ## Rebuild the tables in docs/scores.md, on the questions in INPUT
	$(BIN)/python -m benchmarks.ablation $(ARGS)

rehearsal: $(READY) ## Run the kernel on generated inputs of the competition's size
	$(BIN)/python -m benchmarks.rehearsal $(ARGS)
