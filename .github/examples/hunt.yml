# A nightly hunt in four shards. Copy it to .github/workflows/, and keep the ledger in hunt/ledger.json.
# Set the repository variable DIFFTEST_SOURCE to what pip should install: a git+https URL with a commit, or a path.
# The run fails when there is a new finding. Commit the artifact "hunt" to accept it, and the next night resumes there.
name: difftest hunt

on:
  schedule:
    - cron: "0 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

env:
  SOURCE: ${{ vars.DIFFTEST_SOURCE }}

jobs:
  shard:
    runs-on: ubuntu-latest
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4]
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
        run: pip install --no-cache-dir "${SOURCE:?Set the repository variable DIFFTEST_SOURCE}"
      - name: Hunt
        # Exit code 1 means a new finding, which the last job reports.
        run: >-
          difftest hunt --engines vllm,sglang --install --budget 2h --ledger hunt/ledger.json
          --shard ${{ matrix.shard }}/${{ strategy.job-total }} || test $? -eq 1
      - uses: actions/upload-artifact@v4
        with:
          name: shard-${{ matrix.shard }}
          path: hunt

  merge:
    needs: shard
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install --no-cache-dir "${SOURCE:?Set the repository variable DIFFTEST_SOURCE}"
      - uses: actions/download-artifact@v4
        with:
          pattern: shard-*
          path: shards
      - name: Merge
        run: |
          for ledger in shards/*/ledger.json; do flags+=(--merge "$ledger"); done
          difftest hunt --ledger hunt/ledger.json --out hunt "${flags[@]}"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: hunt
          path: hunt
