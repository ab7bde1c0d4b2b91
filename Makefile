PYTHON ?= python3
BIN := .venv/bin
ANY_PYTHON := $(or $(wildcard $(BIN)/python),$(PYTHON))
# Each test is in one of two suites: `long` if it has that marker, and otherwise `default`.
SUITE := default
MARKERS_default := not long
MARKERS_long := long
MARKERS := $(or $(MARKERS_$(SUITE)),$(error SUITE is "$(SUITE)"; it must be default or long))
# A folder need not have a long test, and pytest exits with 5 when it selects none.
ALLOW_EMPTY := $(if $(filter long,$(SUITE)),|| test $$? = 5)
SELECT = -m "$(MARKERS)" $(PYTEST_ARGS) $(ALLOW_EMPTY)
PYTEST := $(BIN)/pytest
# Only for tests that start no Ray, which misses its deadlines on a busy machine.
PARALLEL_PYTEST := $(PYTEST) --numprocesses=auto --maxprocesses=8 --dist=worksteal
# Ray's defaults reach for public addresses, so it runs in a network namespace with no route out.
ISOLATED := $(BIN)/python -m tests.isolated
CLUSTER := $(BIN)/python -m e2e.cluster
LOCK := $(BIN)/uv pip compile -q --universal --no-header --no-annotate pyproject.toml --extra operator

.DEFAULT_GOAL := help
.NOTPARALLEL:
.PHONY: help setup lock generate format lint quick test test-long test-folders test-unit test-simulation \
	test-packaging test-ray test-frameworks test-e2e test-steering chaos bench demo cluster-up cluster-down \
	check-demo check-tests

help: ## List the targets
	@awk -F':.*## ' '/^[a-z0-9-]+:.*## /{printf "  %-16s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

# These come before `setup` and the other tests, so that a user learns at once of all that is missing.
# A Python before 3.9 cannot even load the check.
check-demo check-tests: check-%:
	@$(ANY_PYTHON) -c 'import sys; sys.version_info >= (3, 9) or sys.exit("error: this needs Python 3.11 or later")' \
		&& $(ANY_PYTHON) -m e2e.cluster.backends $*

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

quick: MARKERS := not long and not slow
quick: lint ## The inner loop: lint and the fast unit tests
	$(PARALLEL_PYTEST) tests/unit $(SELECT)

test: check-tests lint test-folders ## Lint, and every test that is not marked long

test-long: check-tests ## The tests that are marked long, such as the upgrade and old Ray versions, and 100 faults
	$(MAKE) test-folders SUITE=long
	$(MAKE) chaos

test-folders: test-unit test-simulation test-packaging test-ray test-frameworks
	$(CLUSTER) run -- $(PYTEST) e2e $(SELECT)

test-unit: setup ## Tests that need neither Ray nor Kubernetes
	$(PARALLEL_PYTEST) tests/unit $(SELECT)

test-simulation: setup ## The controller against an in-memory API server and Ray, with seeded faults
	$(PARALLEL_PYTEST) tests/simulation $(SELECT)

test-packaging: setup ## Install the wheel and a git URL outside the checkout
	$(PYTEST) tests/packaging $(SELECT)

test-ray: setup ## Tests on multi-node Ray
	$(ISOLATED) $(PYTEST) tests/ray $(SELECT)

test-frameworks: setup ## Tests against the real RL frameworks, in an environment of their own
	$(BIN)/python -m tests.frameworks $(SELECT)

test-e2e: check-tests setup ## Tests on Kubernetes with KubeRay, but for steering
	$(CLUSTER) run -- $(PYTEST) e2e --ignore e2e/steering $(SELECT)

test-steering: check-tests setup ## Steering on Kubernetes with KubeRay
	$(CLUSTER) run -- $(PYTEST) e2e/steering $(SELECT)

chaos: check-tests setup ## A seeded run of faults: make chaos SEED=7 FAULTS=100
	$(CLUSTER) run -- $(BIN)/python -m e2e.chaos --seed $(or $(SEED),1) --faults $(or $(FAULTS),100)

bench: setup ## The benchmarks: all, or make bench ONLY=planner_speed
	$(BIN)/python -m benchmarks $(ONLY)

demo: check-demo setup ## From helm install to an actor on the right rack, on a throwaway cluster
	$(CLUSTER) demo

cluster-up: check-tests setup ## Start the test cluster and leave it up
	$(CLUSTER) up

cluster-down: setup ## Stop the test cluster
	$(CLUSTER) down
