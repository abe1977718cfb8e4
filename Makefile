PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: demo test test-full lint proto

demo: $(VENV)/examples.installed
	examples/text_embedding/run.sh build/demo

test: lint
	pytest -n auto

test-full: $(VENV)/full.installed
	pytest -m full

lint: $(VENV)/dev.installed
	ruff check
	ruff format --check
	mypy
	lint-imports

proto: $(VENV)/dev.installed
	python -m grpc_tools.protoc -I. --descriptor_set_out=trtbuild/shapes/shape_range.desc shape_range.proto

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --editable '.[$*]'
	touch $@
