PYTHON ?= python3
TOX := .envs/tools/bin/tox
ifeq ($(shell command -v micromamba),)
SKIP := --skip-env '(torch|tensorflow)-horovod|oldest|newest'
endif

.PHONY: demo test quick stress bench

demo quick stress: $(TOX)
	$(TOX) run -e $@

bench: $(TOX)
	$(TOX) run -e mxnet-horovod -- --version
	$(TOX) run -e bench -- $(ARGS)

test: $(TOX)
ifneq ($(and $(SKIP),$(NO_SKIPS)),)
	$(error micromamba is not installed, and NO_SKIPS forbids skipping the tests that need it)
endif
	$(TOX) run-parallel $(SKIP) --parallel-no-spinner --notest
	$(TOX) run $(SKIP) --skip-pkg-install -m alone
	$(TOX) run-parallel $(SKIP) --parallel-no-spinner --skip-pkg-install -m together
ifdef SKIP
	@echo "SKIPPED: torch and TensorFlow on real Horovod, and other Pythons. Install micromamba to run them."
endif

$(TOX):
	$(PYTHON) -m venv .envs/tools
	.envs/tools/bin/pip install --quiet tox
