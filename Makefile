# SPDX-License-Identifier: Apache-2.0

PYTHON ?= python3
BIN := .venv/bin
FORK := $(BIN)/python -m tools.fork
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadgroup --durations 15

export PATH := $(CURDIR)/$(BIN):$(PATH)
# vLLM otherwise reports usage, and finds its address by routing to a public one.
export VLLM_NO_USAGE_STATS := 1
export VLLM_HOST_IP ?= 127.0.0.1
# Without bytecode, every vLLM process spends seconds compiling its imports.
unexport PYTHONDONTWRITEBYTECODE

.NOTPARALLEL:
.PHONY: help setup demo demo-audit lint test test-all test-go test-upstream test-install \
	gpu-check scoreboard experiments evidence soak wheel check-wheel patches \
	try-upstream move-upstream lock install-go

help: ## List these targets
	@awk -F':.*## ' '/^[a-z-]+:.*## / {printf "%-15s%s\n", $$1, $$2}' Makefile

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15))' \
		|| { echo "vLLM needs Python 3.11 to 3.14: make PYTHON=python3.12"; exit 1; }
	@echo "==> Creating .venv"
	@$(PYTHON) -m venv .venv

# For the targets that download without `setup`, which installs the whole lock.
$(BIN)/unearth: | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint requirements/cpu.txt unearth

setup: $(BIN)/pip ## Build .venv and .upstream, or bring them up to date
	@$(FORK) setup

install-go: $(BIN)/pip
	@$(FORK) install-go

demo: setup ## Serve a small model, then validate an honest and a tampered answer
	@$(BIN)/python examples/demo.py

demo-audit: setup ## Catch a provider that runs a 4-bit copy, with vllm-audit
	@$(BIN)/python examples/demo_audit.py

lint: setup install-go ## Run ruff, mypy, import-linter, gofmt and go vet
	$(BIN)/pre-commit run --all-files

test-go: install-go
	cd go/detsample && go test ./...

test: lint test-go ## Lint, then run all but the slow tests
	$(PYTEST) -m "not slow"

test-all: lint test-go test-upstream ## Run every test
	$(PYTEST)

test-upstream: setup ## Run upstream's sampler tests on the patched tree
	$(BIN)/python -m tools.fork.upstream_tests

test-install: setup ## Install from git and from a wheel, and run the demo on each
	$(BIN)/python -m pytest tests/fork/test_install.py

gpu-check: setup ## Check the fork on this machine's GPU
	$(BIN)/python -m tools.gpu_check

# With its dependencies, token-difr would bring the client of a hosted service.
scoreboard: setup ## Audit real engines, beside token-difr and Gonka's checks
	$(BIN)/pip install --quiet --no-deps token-difr==0.1.2
	$(BIN)/python -m benchmarks.scoreboard $(ARGS)

experiments: setup ## Rerun the experiments behind the design
	$(BIN)/python -m benchmarks.experiments

evidence: experiments

soak: setup ## Run the soak test
	$(BIN)/python -m benchmarks.soak

wheel: $(BIN)/unearth ## Build a wheel in dist/ (VLLM_TARGET_DEVICE=cpu or cuda)
	@$(FORK) wheel

check-wheel: $(BIN)/unearth ## Compare the CUDA wheel WHEEL=path with the official one
	@$(FORK) check-wheel "$(WHEEL)"

patches: $(BIN)/pip ## Rewrite patches/ from the commits in .upstream
	@$(FORK) patches

try-upstream: $(BIN)/unearth ## Try the patches on vLLM VERSION=x, changing nothing
	@$(FORK) try-upstream "$(VERSION)"

move-upstream: $(BIN)/unearth ## Rebase .upstream onto vLLM VERSION=x and pin it
	@$(FORK) move-upstream "$(VERSION)"

lock: $(BIN)/unearth ## Resolve the locks in requirements/ again (after `make setup`)
	@$(FORK) lock
