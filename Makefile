PYTHON ?= python3
TOX := .envs/tools/bin/tox
NEEDS_MICROMAMBA := .*horovod|oldest|newest

.PHONY: demo test quick bench

demo quick bench: $(TOX)
	$(TOX) run -e $@

test: $(TOX)
ifneq ($(shell command -v micromamba),)
	$(TOX) run
else ifdef NO_SKIPS
	$(error micromamba is not installed, and NO_SKIPS forbids skipping the tests that need it)
else
	$(TOX) run --skip-env '$(NEEDS_MICROMAMBA)'
	@echo "SKIPPED: the tests on real Horovod and on other Pythons. Install micromamba to run them."
endif

$(TOX):
	$(PYTHON) -m venv .envs/tools
	.envs/tools/bin/pip install --quiet tox
