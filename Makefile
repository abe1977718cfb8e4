PYTHON ?= python3
VENV ?= .venv
TRITON := build/triton/installed
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: demo test test-full lint generate

demo: $(VENV)/examples.installed
	examples/text_embedding/run.sh build/demo

test: lint $(TRITON)
	pytest -n auto

test-full: $(VENV)/full.installed
	pytest -m full

lint: $(VENV)/dev.installed
	ruff check
	ruff format --check
	clang-format --dry-run --Werror plugins/*.cuh plugins/*/*.cu*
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

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --editable '.[$*]'
	touch $@
