# The release gate on a self-hosted GPU runner. Copy it to .github/workflows/.
# Set the repository variable DIFFTEST_SOURCE to what pip should install: a git+https URL with a commit, or a path.
name: difftest on GPUs

# Not pull_request: a case can run code, and this runner is yours.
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
  gate:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 240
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
      - name: Gate
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: >-
          difftest gate cases/ --baseline baseline-gpu.json --out reports/gate --require-gpu --served --install
          ${{ inputs.update && '--update' || '' }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: difftest-gpu
          path: |
            reports/gate
            baseline-gpu.json
