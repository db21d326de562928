# Runs chosen jobs from the Actions tab. Copy it to .github/workflows/.
name: Slurm by hand

on:
  workflow_dispatch:
    inputs:
      job:
        description: Jobs to run, as a regular expression
        type: string
      level:
        description: Levels to run, such as L0,L1
        type: string
      detach:
        description: Free the runner, and let the collector finish the run
        type: boolean
      update-golden:
        description: Put new golden files in the artifact
        type: boolean
      rebuild:
        description: Build the images again
        type: boolean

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
      name: manual
      job: ${{ inputs.job }}
      level: ${{ inputs.level }}
      detach: ${{ inputs.detach }}
      update-golden: ${{ inputs.update-golden }}
      rebuild: ${{ inputs.rebuild }}
    secrets:
      ssh-key: ${{ secrets.SLURM_SSH_KEY }}
      known-hosts: ${{ secrets.SLURM_KNOWN_HOSTS }}
