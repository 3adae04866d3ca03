# Each target sets up what it needs. Written for the make (3.81) and sh that macOS ships.

VENV ?= .venv
GATEPOST_FOOTAGE ?= $(abspath ../shared/footage)
export GATEPOST_FOOTAGE
export VIDEO

BIN := $(VENV)/bin
READY := $(VENV)/.ready
PIP_INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --constraint constraints.txt
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile
KERNEL_SOURCES := $(shell find metal -name '*.c' -o -name '*.h')

# The pins are for 3.11 to 3.13, so those come before whatever python3 happens to be.
PYTHONS := python3.13 python3.12 python3.11 python3.14 python3 python
CHECK := gatepost/supported.py
# The first that will do; or else the first that there is, so that its check can say what is wrong.
PYTHON ?= $(shell { for name in $(PYTHONS); do $$name -I $(CHECK) && $$name -c 'import ensurepip' && echo $$name && exit; done; \
	for name in $(PYTHONS); do $$name -c 'import sys; sys.exit(sys.version_info < (3, 8))' && echo $$name && exit; done; } 2>/dev/null)
NO_PYTHON := Gatepost needs Python 3.11 to 3.14 with its venv module. Install it, or name it: make PYTHON=/path/to/python

.PHONY: help setup demo test test-all lint bench bench-memory bench-live bench-workers soak

help:
	@echo "make demo        analyse a sample (or VIDEO=path), ask about it, and open the dashboard"
	@echo "make test        run the quick tests"
	@echo "make test-all    also run the slow ones, which use real models and servers"
	@echo "make lint        check style, types and imports"
	@echo "make bench       time the engine and the pipeline against their targets"
	@echo "make bench-memory  the same for TurboQuant and streamed experts; takes 40 minutes, and 24 GB of disk"
	@echo "make bench-live  the same for live cameras; takes 30 minutes, and needs mediamtx and ffmpeg"
	@echo "make bench-workers  one Celery worker against two; needs Linux and redis-server"
	@echo "make soak        half an hour of live cameras, traffic and faults; needs Linux, mediamtx and ffmpeg"
	@echo "make setup       only install, into $(VENV)"

setup: $(READY)

demo: $(READY)
	@$(BIN)/gatepost demo $${VIDEO:+"$$VIDEO"}

test: $(READY)
	$(PYTEST) -m "not slow"

test-all: test
	$(PYTEST) -m slow

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	@status=0; for name in frame $${LLAMA_CPP:+llama} analyze accuracy vqa language asking dashboard batching startup; do $(BIN)/python -m benchmarks.$$name || status=1; done; exit $$status

bench-memory: $(READY)
	@status=0; for name in kv kv_recall eviction $${LLAMA_CPP:+streaming} moe_large; do $(BIN)/python -m benchmarks.$$name || status=1; done; exit $$status

bench-live: $(READY)
	@status=0; for name in memory idle latency alerts replay crash_recovery many_cameras; do $(BIN)/python -m benchmarks.$$name || status=1; done; exit $$status

bench-workers: $(READY)
	$(BIN)/python -m benchmarks.workers

soak: $(READY)
	$(BIN)/python -m benchmarks.soak

$(BIN)/pip:
	@$(or $(PYTHON),$(error $(NO_PYTHON))) -I $(CHECK)
	$(PYTHON) -m venv $(VENV)

# mlx-vlm requires opencv-python, which cannot be imported without libGL. The headless wheel has the same
# files, so it is laid over them, which leaves the requirement satisfied.
$(READY): pyproject.toml constraints.txt $(wildcard setup.py) $(KERNEL_SOURCES) | $(BIN)/pip
	@$(BIN)/python -I $(CHECK)
	$(PIP_INSTALL) --editable '.[cluster,demo,dev]'
	$(BIN)/python -c 'import cv2' 2>/dev/null || $(PIP_INSTALL) --force-reinstall --no-deps opencv-python-headless
	$(BIN)/python -c 'import cv2'
	touch $@
