# Runs the `schedule` levels every night. Copy it to .github/workflows/.
name: Slurm nightly

on:
  schedule:
    - cron: "23 2 * * *"

permissions: {}

jobs:
  slurm:
    uses: OWNER/slurm-ci/.github/workflows/slurm-ci.yml@v1
    permissions:
      contents: read
      checks: write
      statuses: write
      pull-requests: write
      id-token: write # Only for `storage.role` or `aws-role`.
    with:
      name: nightly
      retention-days: 30
      # For runs longer than six hours, set this and add collector.yml.
      detach: false
    secrets:
      ssh-key: ${{ secrets.SLURM_SSH_KEY }}
      known-hosts: ${{ secrets.SLURM_KNOWN_HOSTS }}
