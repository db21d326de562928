name: slurm-ci plan
description: Read the config and choose the jobs. The later actions inherit these inputs.
inputs:
  name:
    description: Keeps this pipeline apart from the repository's others.
    default: slurm-ci
  config:
    description: The config file.
    default: .github/slurm-ci.yml
  out:
    description: The folder for the results.
    default: slurm-ci-results
  job:
    description: Run only the jobs that match this regular expression, and those they need.
  level:
    description: Run these levels, such as L0,L1, in place of the event's.
  detach:
    description: Submit and free the runner; the collector finishes the run.
    default: "false"
  supersede:
    description: Cancel the older run of this name for the pull request or branch.
    default: "false"
  sandbox:
    description: Use a throwaway Slurm on the runner in place of the cluster.
    default: "false"
  update-golden:
    description: Write this run's values to the golden files, and to golden/ in the results.
    default: "false"
  repeats:
    description: How often update-golden runs each job, to measure its noise. Empty means 3.
  rebuild:
    description: Build the images even if they are unchanged.
    default: "false"
  runner-jobs-only:
    description: "Run only the jobs with `where: runner`, as for a fork."
    default: "false"
  runner-jobs-passed:
    description: The `passed-jobs` output of an earlier `runner-jobs-only` call.
  aws-role:
    description: An AWS role to assume through OIDC, for storage and proxy commands.
  aws-region:
    description: The AWS region.
  checkout-token:
    description: A token for private submodules, where slurm-ci checks out another commit.
  github-token:
    description: The token for checks, statuses and comments.
    default: ${{ github.token }}
outputs:
  jobs:
    description: The names of the jobs that will run, separated by spaces.
    value: ${{ steps.slurm-ci.outputs.jobs }}
  can-skip:
    description: true when nothing has to run.
    value: ${{ steps.slurm-ci.outputs.can-skip }}
  ref:
    description: The commit under test.
    value: ${{ steps.slurm-ci.outputs.ref }}
  uv:
    description: true when a job that will run uses uv.
    value: ${{ steps.slurm-ci.outputs.uv }}
  builds:
    description: true when a job that will run needs an image prepared.
    value: ${{ steps.slurm-ci.outputs.builds }}
runs:
  using: composite
  steps:
    - id: slurm-ci
      shell: bash
      env:
        SLURM_CI_INPUT_NAME: ${{ inputs.name }}
        SLURM_CI_INPUT_CONFIG: ${{ inputs.config }}
        SLURM_CI_INPUT_OUT: ${{ inputs.out }}
        SLURM_CI_INPUT_JOB: ${{ inputs.job }}
        SLURM_CI_INPUT_LEVEL: ${{ inputs.level }}
        SLURM_CI_INPUT_DETACH: ${{ inputs.detach }}
        SLURM_CI_INPUT_SUPERSEDE: ${{ inputs.supersede }}
        SLURM_CI_INPUT_SANDBOX: ${{ inputs.sandbox }}
        SLURM_CI_INPUT_UPDATE_GOLDEN: ${{ inputs.update-golden }}
        SLURM_CI_INPUT_REPEATS: ${{ inputs.repeats }}
        SLURM_CI_INPUT_REBUILD: ${{ inputs.rebuild }}
        SLURM_CI_INPUT_RUNNER_JOBS_ONLY: ${{ inputs.runner-jobs-only }}
        SLURM_CI_INPUT_RUNNER_JOBS_PASSED: ${{ inputs.runner-jobs-passed }}
        SLURM_CI_INPUT_AWS_ROLE: ${{ inputs.aws-role }}
        SLURM_CI_INPUT_AWS_REGION: ${{ inputs.aws-region }}
        SLURM_CI_INPUT_CHECKOUT_TOKEN: ${{ inputs.checkout-token }}
        SLURM_CI_INPUT_GITHUB_TOKEN: ${{ inputs.github-token }}
      run: exec python3 -I "$GITHUB_ACTION_PATH/../../scripts/action.py" plan
