name: slurm-ci cleanup
description: Cancel what is left, and remove the run's files and the credentials. Use it last, under always().
runs:
  using: composite
  steps:
    # On a cancel, the runner goes by this step's own condition and not by the caller's.
    - if: always()
      shell: bash
      run: exec python3 -I "$GITHUB_ACTION_PATH/../../scripts/action.py" cleanup
