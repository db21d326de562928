# Tests a fork's commit once someone with write access has approved it. Read docs/forks.md,
# then copy this and fork-review.yml to .github/workflows/. Give both calls the `name` and
# `config` of your pull request workflow, so that they post the same required status.
name: Slurm for forks

# slurm-ci checks the approval itself, and until then reads nothing of the fork's.
on: # zizmor: ignore[dangerous-triggers]
  issue_comment:
    types: [created]
  workflow_run:
    workflows: [Fork review]
    types: [completed]

permissions: {}

jobs:
  # The jobs with `where: runner`. The fork's code runs in this GitHub job, so it must get no
  # secrets, no write permission and no self-hosted runner that outlives it.
  runner:
    if: >-
      github.event.workflow_run.conclusion == 'success'
      || github.event.issue.pull_request && startsWith(github.event.comment.body, '/ok-to-test')
    uses: OWNER/slurm-ci/.github/workflows/slurm-ci.yml@v1
    permissions:
      contents: read
      pull-requests: read
      statuses: read
    with:
      runner-jobs-only: true
      cancel-in-progress: true

  # All other jobs, and the reports. It also follows a failure above, in order to report it.
  cluster:
    needs: runner
    if: ${{ !cancelled() && needs.runner.result != 'skipped' && needs.runner.result != 'cancelled' }}
    uses: OWNER/slurm-ci/.github/workflows/slurm-ci.yml@v1
    permissions:
      contents: read
      checks: write
      statuses: write
      pull-requests: write
      id-token: write # Only for `storage.role` or `aws-role`.
    with:
      runner-jobs-passed: ${{ needs.runner.outputs.passed-jobs }}
      cancel-in-progress: true
    secrets:
      ssh-key: ${{ secrets.SLURM_SSH_KEY }}
      known-hosts: ${{ secrets.SLURM_KNOWN_HOSTS }}
      env-secrets: ${{ secrets.SLURM_ENV_SECRETS }}
