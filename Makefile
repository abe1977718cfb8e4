PYTHON ?= python3
VENV ?= .venv
TRITON := build/triton/installed
LEAN := build/lean10/installed build/lean11/installed
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: demo test test-full lint generate

demo: $(VENV)/examples.installed
	examples/text_embedding/run.sh build/demo

test: lint $(TRITON) $(LEAN)
	pytest -n auto

test-full: $(VENV)/full.installed
	pytest -m full

lint: $(VENV)/dev.installed
	ruff check
	ruff format --check
	clang-format --dry-run --Werror plugins/*.cuh plugins/*/*.cu* plugins/native/src/*.cpp \
		plugins/native/src/*.h plugins/native/src/cuda/*.h tests/plugins/native/*.cpp examples/cpp/*.cpp
	mypy
	lint-imports

generate: $(VENV)/dev.installed
	python docs/reference.py > docs/api.md
	python -m grpc_tools.protoc -I. --descriptor_set_out=trtbuild/shapes/shape_range.desc shape_range.proto

# A real server for tests/project/test_triton_server.py. Its Python back end corrupts arrays under NumPy 2.
$(TRITON): | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --no-deps --upgrade --target $(@D) \
		nvidia-pytriton==0.7.0 numpy==1.26.4 ml_dtypes==0.5.3
	touch $@

# TensorRT's real plugin registries, for tests/plugins/native/test_library.py.
build/lean10/installed: PACKAGE := tensorrt-lean-cu12-libs==10.16.*
build/lean11/installed: PACKAGE := tensorrt-lean-cu13-libs==11.4.*
$(LEAN): | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --no-deps --no-compile --upgrade --target $(@D) '$(PACKAGE)'
	touch $@

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --editable '.[$*]'
	touch $@
