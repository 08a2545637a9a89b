# Each target sets up what it needs. docs/install.md describes them.
PYTHON ?= python3
VENV ?= .venv
CONDA ?= micromamba
CONDA_ENV ?= .venv-conda

BIN = $(VENV)/bin
PIP = $(BIN)/python -m pip install --constraint constraints.txt
NATIVE = $(wildcard support/fairseq_wumbr_native/*.cpp support/fairseq_wumbr_native/*.h)

.PHONY: install demo test lint test-slow test-gpu test-conda benchmark bundle

install: $(VENV)/.installed

demo: install
	$(BIN)/python examples/demo/run.py

test: lint
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(VENV)/.test-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-slow: $(VENV)/.test-tools $(VENV)/.benchmark-peers $(CONDA_ENV)/.installed
	WUMBR_OTHER_FAIRSEQ=$(abspath $(CONDA_ENV)) $(BIN)/python -m pytest -m slow --timeout 3600

test-gpu: $(VENV)/.test-tools
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no GPU")'
	$(BIN)/python -m pytest -m cuda

test-conda: $(CONDA_ENV)/.installed
	$(CONDA_ENV)/bin/python -m pytest tests/decoding tests/posterior tests/plugin

benchmark: $(VENV)/.benchmark-peers
	$(BIN)/python benchmarks/run.py "$(WUMBR_DATA)" $(FLAGS)

bundle:
	$(PYTHON) support/bundle/build.py --data "$(WUMBR_DATA)"

# pip 24.1 and later reject the metadata of omegaconf 2.0, which fairseq needs.
$(VENV)/.installed: setup.py constraints.txt $(NATIVE)
	@$(PYTHON) -c 'import sys; (3, 10) <= sys.version_info < (3, 13) or sys.exit("fairseq_wumbr needs Python 3.10 to 3.12; name one, as in: make PYTHON=python3.12")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) pip==24.0
	$(PIP) --editable '.[examples,plot]'
	touch $@

# An extra's packages alone: installing '.[extra]' would compile the kernels again.
EXTRAS = $(BIN)/python -c 'import importlib.metadata as m, sys; print(*(r.partition(";")[0] for r in m.requires("fairseq_wumbr") if r.split("== ")[-1][1:-1] in sys.argv), sep="\n")'

$(VENV)/.test-tools: $(VENV)/.installed
	$(EXTRAS) test comet labse > $@.txt
	$(PIP) --requirement $@.txt
	touch $@

$(VENV)/.benchmark-peers: $(VENV)/.installed
	$(EXTRAS) benchmarks comet labse > $@.txt
	$(PIP) --requirement $@.txt
	touch $@

# That build's metadata asks for an omegaconf that it does not use, hence --no-deps.
$(CONDA_ENV)/.installed: setup.py $(NATIVE)
	test -x $(CONDA_ENV)/bin/python || $(CONDA) create --yes --prefix $(abspath $(CONDA_ENV)) \
		--override-channels --channel conda-forge python=3.10 fairseq=0.12.3 'pytorch=*=cpu*' pip
	$(CONDA_ENV)/bin/python -m pip install hypothesis jinja2 msgspec pytest pytest-timeout rapidfuzz \
		huggingface-hub langcodes sacremoses safetensors sentencepiece subword-nmt tabulate tensorboard tokenizers
	$(CONDA_ENV)/bin/python -m pip install --no-deps ivon-opt --editable .
	touch $@
