# Tries this copy of slurm-ci against the real GitHub. It needs no cluster and no secret.
name: self-test

on: workflow_dispatch

permissions: {}

concurrency: self-test

jobs:
  green:
    uses: $/.github/workflows/slurm-ci.yml
    permissions:
      contents: read
      checks: write
      statuses: write
    with:
      name: self-test-green
      config: .github/self-test.yml
      job: ^passes$
      sandbox: true
      timeout-minutes: 20
      retention-days: 1

  red:
    uses: $/.github/workflows/slurm-ci.yml
    permissions:
      contents: read
      checks: write
      statuses: write
    with:
      name: self-test-red
      config: .github/self-test.yml
      sandbox: true
      continue-on-error: true
      timeout-minutes: 20
      retention-days: 1

  check:
    needs: [green, red]
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    permissions:
      actions: read
      checks: read
      contents: read
      statuses: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Ask GitHub what the runs left
        env:
          GITHUB_TOKEN: ${{ github.token }}
          GREEN_VERDICT: ${{ needs.green.outputs.verdict }}
          RED_VERDICT: ${{ needs.red.outputs.verdict }}
        run: python3 tools/self_test.py
