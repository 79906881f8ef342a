PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BOOTSTRAP := $(VENV:/=)-uv
UV := $(or $(shell command -v uv),$(BOOTSTRAP)/bin/uv)
PYTHON_VERSION := $(shell cat .python-version)
DATA ?= mitstates
BACKBONE ?= clip-vit-l14 resnet18
RECIPES ?= pipelines
WORKERS ?= auto
DEMO := --data shapes --backbone clip-vit-b32

.PHONY: install demo extract reproduce bench docs test lint

install: $(VENV)/installed

# $(PYTHON) only bootstraps uv, which finds or downloads the interpreter in .python-version.
$(BOOTSTRAP)/bin/uv:
	$(PYTHON) -m venv $(BOOTSTRAP)
	$(BOOTSTRAP)/bin/pip install --quiet --disable-pip-version-check uv

$(VENV)/installed: pyproject.toml .python-version | $(filter $(BOOTSTRAP)/bin/uv,$(UV))
	$(BIN)/python --version 2>/dev/null | grep -qF "Python $(PYTHON_VERSION)." \
		|| "$(UV)" venv --quiet --clear --python $(PYTHON_VERSION) $(VENV)
	"$(UV)" pip install --quiet --python $(BIN)/python --editable .
	touch $@

# Without bytecode, each process of the tests compiles torch again where PYTHONDONTWRITEBYTECODE is set.
$(VENV)/installed-dev: $(VENV)/installed
	"$(UV)" pip install --quiet --compile-bytecode --python $(BIN)/python --editable ".[dev]"
	touch $@

# ULAO comes first, because its extraction includes what zero-shot scoring reads.
demo: install
	$(BIN)/czsl reproduce pipelines/shapes/ulao.toml pipelines/shapes/zeroshot.toml $(DEMO) --seeds 0

extract: install
	$(BIN)/czsl data get "$(DATA)" $(addprefix --archive ,$(ARCHIVES))
	$(BIN)/czsl extract --data "$(DATA)" $(addprefix --backbone ,$(BACKBONE)) $(OPTIONS)

reproduce: install
	$(BIN)/czsl data get "$(DATA)" $(addprefix --archive ,$(ARCHIVES))
	$(BIN)/czsl reproduce $(RECIPES) --data "$(DATA)" \
		$(if $(filter file,$(origin BACKBONE)),,--backbone $(BACKBONE)) $(OPTIONS)

bench: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks $(OPTIONS)

docs: install
	$(BIN)/python docs/generate_reference.py

test: $(VENV)/installed-dev
	$(BIN)/pytest --numprocesses $(WORKERS) --maxprocesses 4 --dist worksteal $(OPTIONS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
