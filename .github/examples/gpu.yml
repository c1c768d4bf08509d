# The release gate on self-hosted GPU runners. Copy it to .github/workflows/.
# Set the repository variable DIFFTEST_SOURCE to what pip should install: a git+https URL with a commit, or a path.
# To use an engine's own Docker image instead of installing the engines, see docs/docker.md.
name: difftest on GPUs

# Not pull_request: a case can run code, and these runners are self-hosted.
on:
  workflow_dispatch:
    inputs:
      update:
        description: Record the baseline, and upload it for review
        type: boolean
  schedule:
    - cron: "17 2 * * *"
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  cases:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 240
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2] # one for each runner, counting from 1
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install difftest
        env:
          SOURCE: ${{ vars.DIFFTEST_SOURCE }}
        run: |
          python -m venv "$RUNNER_TEMP/difftest"
          "$RUNNER_TEMP/difftest/bin/pip" install "${SOURCE:?Set the repository variable DIFFTEST_SOURCE}"
          echo "$RUNNER_TEMP/difftest/bin" >> "$GITHUB_PATH"
      # A runner that cannot test fails here, with the fix. The log also records the GPU's clean margins.
      - name: Check the runner
        run: difftest doctor --require-gpu --install
      # Exit codes 1 and 3 are verdicts, which the gate job checks. It rejects a shard that did not finish.
      - name: Cases
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: >-
          difftest run cases/ --shard ${{ matrix.shard }}/${{ strategy.job-total }} --out reports/shard
          --no-cache --require-gpu --served --install || [[ $? == [13] ]]
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: difftest-shard-${{ matrix.shard }}
          path: reports/shard
          overwrite: true

  gate:
    needs: cases
    # A job that is skipped counts as a pass, so this one runs even if a shard failed.
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install difftest
        env:
          SOURCE: ${{ vars.DIFFTEST_SOURCE }}
        run: pip install --no-cache-dir "${SOURCE:?Set the repository variable DIFFTEST_SOURCE}"
      - uses: actions/download-artifact@v4
        with:
          pattern: difftest-shard-*
          path: shards
      - name: Gate
        run: >-
          difftest gate --baseline baseline-gpu.json --out reports/gate --from shards/*/report.json
          ${{ inputs.update && '--update' || '' }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: difftest-gpu
          path: |
            reports/gate
            baseline-gpu.json
