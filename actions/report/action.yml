name: slurm-ci report
description: Write the reports, and fail unless the run passed. Use it under always().
outputs:
  verdict:
    description: passed, failed, error, cancelled, skipped or pending.
    value: ${{ steps.slurm-ci.outputs.verdict }}
  run-id:
    description: The run's id.
    value: ${{ steps.slurm-ci.outputs.run-id }}
  job-ids:
    description: Slurm's ids of the jobs, separated by spaces.
    value: ${{ steps.slurm-ci.outputs.job-ids }}
  passed-jobs:
    description: The names of the jobs that passed, as JSON.
    value: ${{ steps.slurm-ci.outputs.passed-jobs }}
  posted:
    description: true unless the commit status still waits for the verdict.
    value: ${{ steps.slurm-ci.outputs.posted }}
  unposted:
    description: That verdict, for the `post` action.
    value: ${{ steps.slurm-ci.outputs.unposted }}
runs:
  using: composite
  steps:
    # On a cancel, the runner goes by this step's own condition and not by the caller's.
    - id: slurm-ci
      if: always()
      shell: bash
      run: exec python3 -I "$GITHUB_ACTION_PATH/../../scripts/action.py" report
