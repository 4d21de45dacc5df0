PYTHON ?= python3
TOX := .envs/tools/bin/tox
NEEDS_MICROMAMBA := (torch|tensorflow)-horovod|oldest|newest

.PHONY: demo test quick stress bench

demo quick stress: $(TOX)
	$(TOX) run -e $@

bench: $(TOX)
	$(TOX) run -e mxnet-horovod -- --version
	$(TOX) run -e bench -- $(ARGS)

# Installing keeps one core busy, so it is done in parallel. The tests use all cores, and time limits.
test: $(TOX)
	$(TOX) run-parallel --notest --parallel-no-spinner
ifneq ($(shell command -v micromamba),)
	$(TOX) run --skip-pkg-install
else ifdef NO_SKIPS
	$(error micromamba is not installed, and NO_SKIPS forbids skipping the tests that need it)
else
	$(TOX) run --skip-pkg-install --skip-env '$(NEEDS_MICROMAMBA)'
	@echo "SKIPPED: torch and TensorFlow on real Horovod, and other Pythons. Install micromamba to run them."
endif

$(TOX):
	$(PYTHON) -m venv .envs/tools
	.envs/tools/bin/pip install --quiet tox
