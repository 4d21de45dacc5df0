PYTHON ?= python3
TOX := .envs/tools/bin/tox
NEEDS_MICROMAMBA := (torch|tensorflow)-horovod|oldest|newest

.PHONY: demo test quick bench

demo quick: $(TOX)
	$(TOX) run -e $@

bench: $(TOX)
	$(TOX) run -e mxnet-horovod -- --version
	$(TOX) run -e bench

test: $(TOX)
ifneq ($(shell command -v micromamba),)
	$(TOX) run
else ifdef NO_SKIPS
	$(error micromamba is not installed, and NO_SKIPS forbids skipping the tests that need it)
else
	$(TOX) run --skip-env '$(NEEDS_MICROMAMBA)'
	@echo "SKIPPED: torch and TensorFlow on real Horovod, and other Pythons. Install micromamba to run them."
endif

$(TOX):
	$(PYTHON) -m venv .envs/tools
	.envs/tools/bin/pip install --quiet tox
