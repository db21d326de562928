# Continues detached runs: submits dependent jobs, judges, reports and cleans up.
# Copy it to .github/workflows/.
name: Slurm collector

on:
  schedule:
    - cron: "7,37 * * * *"
  workflow_dispatch:

permissions: {}

concurrency: slurm-ci-collector

jobs:
  collect:
    runs-on: ubuntu-latest
    permissions:
      contents: read
      checks: write
      statuses: write
      pull-requests: write
      id-token: write # Only for `storage.role` or `aws-role`.
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: OWNER/slurm-ci@v1
        with:
          command: collect
          ssh-key: ${{ secrets.SLURM_SSH_KEY }}
          known-hosts: ${{ secrets.SLURM_KNOWN_HOSTS }}
          env-secrets: ${{ secrets.SLURM_ENV_SECRETS }}
          # Give it the same aws- inputs as the calls that detach, if they have any.
