# Every target sets up what it needs. To choose the interpreter: make test PYTHON=python3.12

VENV ?= .venv
EXTRA ?= dev
JOBS ?= 2
PYTHONS := 3.15 3.14 3.13 3.12 3.11
IS_SUPPORTED := import sys; sys.exit(sys.version_info[:2] not in [(3, n) for n in range(11, 16)])
PYTHON ?= $(shell for python in python3 $(PYTHONS:%=python%); do \
	$$python -c '$(IS_SUPPORTED)' 2>/dev/null && echo $$python && break; done)
RUN := $(VENV)/bin/python
NATIVE_SOURCES := $(wildcard magpy_nb/_C/*.c magpy_nb/_C/*.h)

.PHONY: build test test-ops test-schedules test-install lint lint-native format bench replay demo lab clean
.PHONY: test-asan bench-claims bench-guarantees parity wheel
.PHONY: build-gpu test-gpu bench-gpu bench-gpu-host gpu-report
.PHONY: test-matrix test-pythons $(PYTHONS:%=test-%) test-oldest-torch test-colab
.PHONY: test-torch-2.12 test-torch-2.14

build: $(VENV)/.built

# OpenMP's spinning threads would starve the compile workers, and each subprocess would compile our
# modules again.
test: build
	OMP_WAIT_POLICY=PASSIVE PYTHONDONTWRITEBYTECODE= $(RUN) -m pytest --numprocesses $(JOBS) --dist loadfile $(PYTEST_FLAGS)

# Every operator in every variant, through Inductor. It takes up to an hour on two cores.
test-ops: build
	PYTHONPATH=tests $(RUN) -m ops.sweep --jobs $(JOBS) $(OPS_FLAGS)

# The same operators, from schedules of eager's kernels. It takes a few minutes.
test-schedules: build
	PYTHONPATH=tests $(RUN) -m ops.schedules $(OPS_FLAGS)

test-install: build
	$(RUN) -m pytest -m install tests/test_install.py

# In a copy of the package, so that the usual build stays as it is. Python's own allocator would
# hide freed objects from the sanitizer, and torch never frees what it sets up at import.
ASAN := build/asan
ASAN_TESTS := tests/native tests/capture tests/safety
test-asan: build
	rm -rf $(ASAN) && mkdir -p $(ASAN) && cp -r magpy_nb tests pyproject.toml $(ASAN)
	CFLAGS="-g -fsanitize=address -fno-omit-frame-pointer" LDFLAGS=-fsanitize=address \
		$(RUN) setup.py --quiet build_ext --force --build-lib $(ASAN) --build-temp $(ASAN)/objects
	# torch_compat/hooks.py reads past objects on purpose, through a pipe.
	echo interceptor_name:write > $(ASAN)/suppressions
	cd $(ASAN) && PYTHONMALLOC=malloc PYTHONPATH="$$PWD" \
		ASAN_OPTIONS=detect_leaks=0:suppressions=suppressions \
		LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(abspath $(RUN)) -m pytest --capture=sys -m "not inductor" $(ASAN_TESTS) $(PYTEST_FLAGS)

# Each of these runs what its versions can affect, in an environment of its own.
CAPTURE_TESTS := tests/native tests/capture
# Signals, recursion and reference counts reach into the interpreter too.
CAPTURE_TESTS += $(addprefix tests/safety/test_,interrupts.py threads.py reach.py cpython.py)
CAPTURE_TESTS += tests/safety/test_leaks.py::test_reference_counts_hold -m "not inductor"
ONE_COMPILE := tests/compiler/test_sizes.py::test_one_compile_serves_every_size
INDUCTOR_TESTS := $(wildcard $(foreach topic,atomic bad_data convolutions history inductor \
	numbers products sizes training worker,tests/compiler/test_$(topic).py))

test-matrix: test-pythons test-oldest-torch test-torch-2.14 test-colab

test-pythons: $(patsubst %,test-%,$(filter-out $(EXCEPT),$(PYTHONS)))

# Each Python gets another torch. Colab's, the oldest, also gets a slice of the compiler's tests.
TORCH_3.11 := 2.12
TORCH_3.12 := 2.13
TORCH_3.13 := 2.11
TORCH_3.14 := 2.15
TORCH_3.15 := 2.16
TESTS_2.11 := $(addprefix tests/compiler/test_,atomic.py hooks.py) tests/runtime/test_schedules.py \
	tests/gpu/test_host.py \
	tests/cases/test_cases.py::test_inductors_code_is_right_without_the_check_before_use
# Only the oldest torch and `make test` get this one, which starts a process for each name.
NO_NAME := tests/native/test_torch_compat.py::test_a_missing_name_costs_only_its_features
$(foreach torch,2.12 2.13 2.15 2.16,$(eval TESTS_$(torch) := --deselect $(NO_NAME)))
ONE_STEP := tests/runtime/test_compiled_training.py::test_failed_step_leaves_what_eager_leaves

# Colab's Python also gets Colab's IPython and widgets.
PINS_3.13 := ipython==7.34.* ipywidgets==7.7.* ipykernel==6.17.* nbclient
TESTS_2.11 += $(addprefix tests/notebook/test_,cells.py magics.py statistics.py kernel.py)

$(PYTHONS:%=test-%): test-%:
	.ci/test-in $* $* $(TORCH_$*) "$(PINS_$*)" $(CAPTURE_TESTS) $(ONE_COMPILE) $(ONE_STEP) \
		$(TESTS_$(TORCH_$*))

test-oldest-torch:
	.ci/test-in oldest-torch 3.11 2.11 "" $(CAPTURE_TESTS) $(INDUCTOR_TESTS) tests/runtime \
		tests/gpu tests/distributed

test-torch-2.12: test-3.11

test-torch-2.14:
	.ci/test-in torch-2.14 3.11 2.14 "" $(CAPTURE_TESTS) tests/runtime tests/compiler/test_sizes.py

test-colab:
	.ci/test-in colab 3.13 2.11 "$(PINS_3.13)" $(CAPTURE_TESTS) tests/notebook tests/cases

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
	$(RUN) benchmarks/time_sittings.py benchmarks/workloads/*.py
	$(RUN) benchmarks/time_workloads.py benchmarks/workloads/*.py
	$(RUN) benchmarks/memory.py
	$(RUN) benchmarks/latency.py

# Fails if the speed-ups that cells report are far from the measured ones.
bench-claims: build
	$(RUN) benchmarks/reported_speed_ups.py $(WORKLOADS) $(BENCH_FLAGS)

bench-guarantees: build
	status=0; for name in stopping overhead growth; do \
		$(RUN) benchmarks/$$name.py || status=1; done; exit $$status

# PARITYBENCH is a checkout of github.com/jansel/pytorch-jit-paritybench, whose code this runs.
parity: build
	PYTHONPATH=tests/cases $(RUN) benchmarks/parity.py '$(PARITYBENCH)/generated' $(PARITY_FLAGS)

# For this machine's system and Python. .github/workflows/wheels.yml builds all of them.
wheel: build
	$(RUN) -m pip install --quiet auditwheel patchelf
	rm -rf build/wheel && $(RUN) -m build --outdir build/wheel
	PATH="$(abspath $(VENV))/bin:$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl

# Fails if the working tree generates other code for the workloads' graphs than a commit does.
BASE ?= HEAD
WORKLOADS ?= $(wildcard benchmarks/workloads/*.py)

replay: build
	$(RUN) benchmarks/replay_workloads.py '$(BASE)' $(WORKLOADS) --assert-same $(REPLAY_FLAGS)

# A GPU machine may have no network. So with no .venv, a Python that has all it needs is used as it is.
DEVICE ?= cuda
HAS_PACKAGES := import importlib.util as u, sys; \
	sys.exit(not all(map(u.find_spec, "torch pytest transformers setuptools".split())))
READY_PYTHON = $(shell test ! -e $(RUN) && "$(PYTHON)" -c '$(HAS_PACKAGES)' && echo "$(PYTHON)")
GPU_RUN = PYTHONPATH="$(CURDIR):$(CURDIR)/tests" $(or $(READY_PYTHON),$(RUN))

build-gpu:
	$(if $(READY_PYTHON),$(READY_PYTHON) setup.py --quiet build_ext --inplace,$(MAKE) build)

test-gpu: build-gpu
	MAGPY_TEST_DEVICE=$(DEVICE) $(GPU_RUN) -m pytest -rs tests/gpu/on_device $(PYTEST_FLAGS)

gpu-report: build-gpu
	$(GPU_RUN) benchmarks/gpu/report.py --device $(DEVICE) $(BENCH_FLAGS)

bench-gpu: build-gpu
	$(GPU_RUN) benchmarks/gpu/report.py --device $(DEVICE) --parts sittings steady $(BENCH_FLAGS)

# It needs no GPU.
bench-gpu-host: build
	PYTHONPATH=tests $(RUN) benchmarks/gpu/host.py $(BENCH_FLAGS)

demo: build
	$(RUN) notebooks/execute.py notebooks/quickstart.ipynb

lab: build
	$(RUN) -m jupyterlab notebooks/quickstart.ipynb $(LAB_FLAGS)

clean:
	rm -rf build dist magpy_nb/_C.*.so $(VENV)/.built

$(RUN):
	@"$(PYTHON)" -c '$(IS_SUPPORTED)' 2>/dev/null || \
		{ echo "magpy_nb needs Python 3.11 to 3.15. Name one: make PYTHON=/path/to/python"; exit 1; }
	"$(PYTHON)" -m venv $(VENV)

INSTALLED := $(foreach extra,dev test,$(VENV)/.$(extra)-installed)
$(INSTALLED): $(VENV)/.%-installed: pyproject.toml | $(RUN)
	$(RUN) -m pip install --editable '.[$*]' $(PIP_FLAGS)
	touch $@

$(VENV)/.built: $(VENV)/.$(EXTRA)-installed setup.py $(NATIVE_SOURCES)
	$(RUN) setup.py --quiet build_ext --inplace --force
	touch $@
