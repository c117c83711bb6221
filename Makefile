# The project's tasks. Only `ci` needs root. CONTRIBUTING.md says when to use which.
PYTHON ?= python3
WORKERS ?= logical
BIN := .venv/bin
# A file's tests stay on one worker, so that they share their fixtures and keep their order.
PYTEST := $(BIN)/pytest -q --numprocesses $(WORKERS) --maxprocesses 8 --dist loadfile
# The tests start thousands of Pythons, each of which would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help setup setup-torch setup-fake-gpu lint format types quick test ci

help:  ## list the tasks
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 16

setup: .venv/installed  ## make .venv, with firstfault and the tools for its development

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e '.[dev]'
	touch $@

setup-torch: setup  ## add torch and the training frameworks, for the tests that start real jobs
	$(BIN)/pip install -q torch==2.13.0  # first, or the next line would choose a version
	$(BIN)/pip install -q numpy ninja accelerate transformers lightning hydra-core
	DS_ACCELERATOR=cpu $(BIN)/pip install -q deepspeed

setup-fake-gpu:  ## install a CUDA wheel of torch (5 GB) in build/, and compile the fake GPU for it
	$(PYTHON) tests/nccl/environments.py 2.14.1
	build/torch-2.14.1/bin/python tests/nccl/launch.py --ranks 1 /dev/null

lint: setup  ## check the style and the format of all code
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

format: setup  ## reformat all code, and fix what ruff can
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

types: setup  ## check the types of the source, with mypy in strict mode
	$(BIN)/mypy

quick: setup  ## run the quick tests, which take under a minute
	$(PYTEST) -m 'not (slow or cluster or thorough or hypothesis)'

test: setup  ## run all tests, and skip those that need something that is missing
	$(PYTEST)

ci:  ## install everything and run every check, as root on Debian
	.ci/run
