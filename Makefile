PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest $(PYTEST_ARGS)
# Ray's defaults reach for public addresses, so it runs in a network namespace with no route out.
ISOLATED := $(BIN)/python -m tests.isolated
CLUSTER := $(BIN)/python -m e2e.cluster
LOCK := $(BIN)/uv pip compile -q --universal --no-header --no-annotate pyproject.toml --extra operator

.DEFAULT_GOAL := help
.NOTPARALLEL:
.PHONY: help setup lock generate format lint quick test test-unit test-ray test-frameworks test-packaging \
	test-e2e test-steering chaos bench demo cluster-up cluster-down

help: ## List the targets
	@awk -F':.*## ' '/^[a-z0-9-]+:.*## /{printf "  %-16s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

setup: .venv/.installed ## Create .venv with the rlplacement command and the development tools

.venv/.installed: pyproject.toml requirements/dev.txt
	test -x $(BIN)/uv || { $(PYTHON) -m venv .venv && $(BIN)/pip install -q -c requirements/dev.txt uv; }
	$(BIN)/uv pip install -q --compile-bytecode --python $(BIN)/python -r requirements/dev.txt -e .
	touch $@

lock: ## Write the lock files from pyproject.toml
	$(LOCK) --python-version 3.11 --group dev -o requirements/dev.txt
	$(LOCK) --python-version 3.11 --generate-hashes -c requirements/dev.txt -o requirements/operator.txt

generate: setup ## Write the CRDs, the chart's schema and the reference pages from their sources
	$(BIN)/python -m tools.generate

format: setup ## Format the code
	$(BIN)/ruff check -q --fix-only .
	$(BIN)/ruff format -q .

lint: setup ## Run ruff, mypy and the layer check
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

quick: lint test-unit ## The inner loop: lint and unit tests, with no cluster

test: quick test-packaging test-ray test-frameworks ## Everything that CI runs
	$(CLUSTER) run -- $(PYTEST) e2e

test-unit: setup ## Tests that need neither Ray nor Kubernetes
	$(PYTEST) tests/unit

test-packaging: setup ## Install the wheel and a git URL outside the checkout
	$(PYTEST) tests/packaging

test-ray: setup ## Tests on multi-node Ray
	$(ISOLATED) $(PYTEST) tests/ray

test-frameworks: setup ## Tests against the real RL frameworks, in an environment of their own
	$(BIN)/python -m tests.frameworks $(PYTEST_ARGS)

test-e2e: setup ## Tests on Kubernetes with KubeRay, but for steering
	$(CLUSTER) run -- $(PYTEST) e2e --ignore e2e/steering

test-steering: setup ## Steering on Kubernetes with KubeRay
	$(CLUSTER) run -- $(PYTEST) e2e/steering

chaos: setup ## A seeded run of faults: make chaos SEED=7 FAULTS=100
	$(CLUSTER) run -- $(BIN)/python -m e2e.chaos --seed $(or $(SEED),1) --faults $(or $(FAULTS),100)

bench: setup ## The benchmarks: all, or make bench ONLY=planner_speed
	$(BIN)/python -m benchmarks $(ONLY)

demo: setup ## From helm install to an actor on the right rack, on a throwaway cluster
	$(CLUSTER) run -- $(BIN)/python -m e2e.demo

cluster-up: setup ## Start the test cluster and leave it up
	$(CLUSTER) up

cluster-down: setup ## Stop the test cluster
	$(CLUSTER) down
