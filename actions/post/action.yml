name: slurm-ci post
description: End the status that a run's job left pending. Use it in a later job, unless the output `posted` is true.
inputs:
  name:
    description: The `name` of the run.
    default: slurm-ci
  unposted:
    description: The run's output `unposted`.
  github-token:
    description: The token for checks, statuses and comments.
    default: ${{ github.token }}
runs:
  using: composite
  steps:
    - if: always()
      shell: bash
      env:
        SLURM_CI_INPUT_NAME: ${{ inputs.name }}
        SLURM_CI_INPUT_UNPOSTED: ${{ inputs.unposted }}
        SLURM_CI_INPUT_GITHUB_TOKEN: ${{ inputs.github-token }}
      run: exec python3 -I "$GITHUB_ACTION_PATH/../../scripts/action.py" post
