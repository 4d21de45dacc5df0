PYTHON ?= python3
TOX := .envs/tools/bin/tox
UV := .envs/tools/bin/uv
OUT ?= build/gpu
WHEEL := .envs/wheel/built

# One of the Pythons of tests/make-env, or this machine's where micromamba is missing.
from_conda = $(if $(shell command -v micromamba),$$(tests/make-env $(1)),$(PYTHON))

.PHONY: demo test quick stress versions slurm bench gpu tools wheel dist clients fuzz docs

demo quick stress versions slurm dist: tools
	$(TOX) run -e $@ -- $(ARGS)

docs: tools
	$(TOX) run -e docs
	@echo Open build/manual/docs/index.html

clients: tools
	$(TOX) run -e deepmd,recommenders,trainers

bench: tools
	$(TOX) run -e bench -- $(ARGS)

# It needs neither tox nor a network, so that it runs on any host with a card.
gpu:
	$(PYTHON) tests/check_gpu.py "$(OUT)"

fuzz:
	$(MAKE) -C tests/core fuzz

test: wheel
	@tests/with-packages tests/run-all

# The newest Python builds the one wheel that all the others run, which tests the stable ABI.
wheel: tools $(WHEEL)
$(WHEEL): $(shell find hvdbind csrc -name __pycache__ -prune -o -type f -print) setup.py pyproject.toml
	python=$(call from_conda,newest) && tests/build-wheel "$$python" $(@D)
	touch $@

# These tools give their own Python to every environment. One that was built without optimisation,
# as by pyenv, makes the tests a fifth slower. So conda-forge's is taken, unless PYTHON is set.
tools: $(UV)
$(UV):
	python=$(if $(filter file,$(origin PYTHON)),$(call from_conda,usual),$(PYTHON)) \
	    && "$$python" -m venv .envs/tools
	.envs/tools/bin/pip install --quiet tox uv
