PYTHON ?= python3
UV := .uv/bin/uv
# --frozen installs exactly what uv.lock names; no interpreter is ever downloaded.
RUN := $(UV) run --frozen --compile-bytecode --no-python-downloads --python .uv/bin/python

.PHONY: serve test test-fast lint benchmark exporters real-model-exporters mlflow platforms example lock

serve: $(UV)
	$(RUN) --no-dev epcache serve $(ARGS)

# A sandboxed step cannot save the bytecode of what it imports.
test: $(UV)
	$(RUN) --all-extras python -m compileall -q ep_context epcache_base
	$(RUN) --all-extras pytest -n 4 --dist loadgroup --no-loadscope-reorder $(ARGS)

# The rules, with no server and no compiler.
test-fast: $(UV)
	$(RUN) --all-extras pytest tests/domain tests/build $(ARGS)

lint: $(UV)
	$(UV) lock --check --no-python-downloads --python .uv/bin/python
	$(RUN) --all-extras ruff check .
	$(RUN) --all-extras ruff format --check .
	$(RUN) --all-extras mypy
	$(RUN) --all-extras lint-imports --no-cache

benchmark: $(UV) exporters
	$(RUN) --all-extras --group plots python -m benchmarks $(ARGS)

# The tools that export and run whole folders. Each has an environment of its own, as they disagree on transformers.
exporters: .tools/optimum/installed .tools/genai/installed

# `python -m benchmarks.real_models` asks for these when a model is not cached.
real-model-exporters: .tools/optimum/installed .tools/real_models/installed

define INSTALL_TOOLS
	$(UV) venv --quiet --clear --no-python-downloads --python .uv/bin/python $(@D)
	$(UV) pip install --quiet --python $(@D)/bin/python --requirement $< $(addprefix --find-links=,$(PIP_FIND_LINKS))
	touch $@
endef

.tools/%/installed: tests/runtimes/%.txt | $(UV)
	$(INSTALL_TOOLS)

.tools/real_models/installed: benchmarks/real_models/requirements.txt | $(UV)
	$(INSTALL_TOOLS)

# In an environment of its own, so that MLflow's many dependencies have no say in ours.
mlflow: .tools/mlflow/bin/mlflow

.tools/mlflow/bin/mlflow: | $(UV)
	$(UV) venv --quiet --clear --no-python-downloads --python .uv/bin/python .tools/mlflow
	$(UV) pip install --quiet --python .tools/mlflow/bin/python mlflow==3.18.2

# Real Pythons for Wine and qemu-aarch64. The runtimes lie apart, so that a test can do without them.
platforms: .tools/windows/installed .tools/arm64/installed

CONDA_CREATE = micromamba create --quiet --yes --prefix $(abspath $(@D)) --override-channels -c conda-forge python=3.11
PIP_INSTALL = $(UV) pip install --quiet --python .uv/bin/python --python-version 3.11 --only-binary :all: --compile-bytecode

.tools/windows/installed: $(addprefix tests/platforms/,windows.txt windows_ml.txt slim.txt bcryptprimitives.def) | $(UV)
	rm -rf $(@D)
	$(CONDA_CREATE) --platform win-64
	$(PIP_INSTALL) --python-platform x86_64-pc-windows-msvc --target $(@D)/Lib/site-packages --requirement tests/platforms/slim.txt
	$(PIP_INSTALL) --python-platform x86_64-pc-windows-msvc --target $(@D)/runtime --requirement $<
	$(PIP_INSTALL) --python-platform x86_64-pc-windows-msvc --target $(@D)/windows_ml --no-deps --requirement tests/platforms/windows_ml.txt
	ld -m i386pep --dll --entry 0 -o $(@D)/bcryptprimitives.dll tests/platforms/bcryptprimitives.def
	touch $@

.tools/arm64/installed: $(addprefix tests/platforms/,arm64.txt slim.txt) | $(UV)
	rm -rf $(@D)
	CONDA_OVERRIDE_GLIBC=2.34 $(CONDA_CREATE) --platform linux-aarch64 sysroot_linux-aarch64=2.34 libstdcxx
	$(PIP_INSTALL) --python-platform aarch64-manylinux_2_34 --target $(@D)/lib/python3.11/site-packages --requirement tests/platforms/slim.txt
	$(PIP_INSTALL) --python-platform aarch64-manylinux_2_34 --target $(@D)/runtime --requirement $<
	touch $@

# The C++ example. ONNX Runtime's wheel has the library, and conda-forge has the headers.
example: .tools/example/open_model

.tools/example/include:
	micromamba create --quiet --yes --no-deps --prefix $(abspath $(@D)) --override-channels -c conda-forge 'onnxruntime-cpp=1.24.2=*_cpu'

.tools/example/open_model: $(wildcard examples/cpp/*) uv.lock | .tools/example/include $(UV)
	mkdir -p $(@D)/runtime
	$(RUN) --all-extras python -c ''
	cp .venv/lib/python*/site-packages/onnxruntime/capi/libonnxruntime.so.* $(@D)/runtime/libonnxruntime.so.1
	$(CXX) -std=c++17 -Wall -Werror -isystem $(@D)/include/onnxruntime/core/session examples/cpp/open_model.cc -o $@ \
		$(@D)/runtime/libonnxruntime.so.1 -Wl,-rpath,'$$ORIGIN/runtime' -lzip

lock: $(UV)
	$(UV) lock

# Debian's Python can make a venv without python3-venv only if it leaves pip out.
$(UV):
	$(PYTHON) -m venv .uv || { $(PYTHON) -m venv --clear --without-pip .uv && $(PYTHON) -m pip --python .uv/bin/python install pip; }
	.uv/bin/python -m pip install --quiet 'uv>=0.13,<0.14'
