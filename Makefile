# Every target sets up what it needs. To choose the interpreter: make test PYTHON=python3.12

VENV ?= .venv
IS_SUPPORTED := import sys; sys.exit(sys.version_info[:2] not in ((3, 11), (3, 12)))
PYTHON ?= $(shell for python in python3 python3.12 python3.11; do \
	$$python -c '$(IS_SUPPORTED)' 2>/dev/null && echo $$python && break; done)
RUN := $(VENV)/bin/python
NATIVE_SOURCES := $(wildcard magpy_nb/_C/*.c magpy_nb/_C/*.h)

.PHONY: build test test-install lint lint-native format bench demo lab clean

build: $(VENV)/.built

test: build
	$(RUN) -m pytest $(PYTEST_FLAGS)

test-install: build
	$(RUN) -m pytest -m install tests/test_install.py

lint: build lint-native
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy --strict

# CPython's headers count as system headers, so that only our own code is held to the warnings.
lint-native: build
	include=$$($(RUN) -c 'import sysconfig; print(sysconfig.get_path("include"))') && \
	CFLAGS="-Wall -Wextra -Werror -isystem $$include" $(RUN) setup.py --quiet build_ext \
		--force --build-lib build/lint --build-temp build/lint

format: build
	$(RUN) -m ruff check --fix-only .
	$(RUN) -m ruff format .

bench: build
	$(RUN) benchmarks/time_workloads.py benchmarks/workloads/*.py --engines magpy
	$(RUN) benchmarks/memory.py

demo: build
	$(RUN) notebooks/execute.py notebooks/quickstart.ipynb

lab: build $(VENV)/.lab-installed
	$(RUN) -m jupyterlab notebooks/quickstart.ipynb $(LAB_FLAGS)

clean:
	rm -rf build dist magpy_nb/_C.*.so $(VENV)/.built

$(RUN):
	@"$(PYTHON)" -c '$(IS_SUPPORTED)' 2>/dev/null || \
		{ echo "magpy_nb needs Python 3.11 or 3.12. Name one: make PYTHON=/path/to/python"; exit 1; }
	"$(PYTHON)" -m venv $(VENV)

$(VENV)/.dev-installed $(VENV)/.lab-installed: $(VENV)/.%-installed: pyproject.toml | $(RUN)
	$(RUN) -m pip install --editable '.[$*]'
	touch $@

$(VENV)/.built: $(VENV)/.dev-installed setup.py $(NATIVE_SOURCES)
	$(RUN) setup.py --quiet build_ext --inplace --force
	touch $@
