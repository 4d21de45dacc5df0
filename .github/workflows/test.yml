name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  # These suites need system packages, or network namespaces.
  AS_ROOT: >-
    ["network", "transports", "ray", "torch", "jax", "spark", "processors",
    "core-address", "core-thread"]

jobs:
  environments:
    runs-on: ubuntu-22.04
    outputs:
      list: ${{ steps.list.outputs.list }}
    steps:
      - uses: actions/checkout@v4
      - id: list
        run: echo "list=$(pipx run tox list -d --no-desc --quiet | jq -Rcn '[inputs]')" >>"$GITHUB_OUTPUT"

  tox:
    needs: environments
    runs-on: ubuntu-22.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        environment: ${{ fromJSON(needs.environments.outputs.list) }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: pip install tox
      # The sanitizers of this GCC cannot start among addresses as random as the runner's.
      - run: sudo sysctl vm.mmap_rnd_bits=28
      - if: ${{ !contains(fromJSON(env.AS_ROOT), matrix.environment) }}
        run: tox run -e ${{ matrix.environment }}
      - if: contains(fromJSON(env.AS_ROOT), matrix.environment)
        run: |
          sudo .ci/install-packages
          sudo env "PATH=$PATH" NO_SKIPS=1 tox run -e ${{ matrix.environment }}
