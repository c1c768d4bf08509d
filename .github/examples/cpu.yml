# The cases on hosted runners with no GPU, for pull requests. Copy it to .github/workflows/.
# Set the repository variable DIFFTEST_SOURCE to what pip should install: a git+https URL with a commit, or a path.
name: difftest on a CPU

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  cases:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2] # add numbers for more jobs
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for two engines
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - name: Install difftest
        env:
          SOURCE: ${{ vars.DIFFTEST_SOURCE }}
        run: pip install --no-cache-dir "${SOURCE:?Set the repository variable DIFFTEST_SOURCE}" pytest-xdist
      - name: Cases
        run: >-
          pytest cases/ -n 2 --difftest-shard ${{ matrix.shard }}/${{ strategy.job-total }}
          --difftest-install --difftest-out reports/cases
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: difftest-cpu-${{ matrix.shard }}
          path: reports/cases
