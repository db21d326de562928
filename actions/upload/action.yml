name: slurm-ci upload
description: Upload the results as an artifact, whatever their files are named. Use it under always().
inputs:
  artifact:
    description: The artifact's name.
    required: true
  retention-days:
    description: Days to keep it; 0 is the repository's default.
    default: "0"
runs:
  using: composite
  steps:
    - id: results
      if: always()
      shell: bash
      run: exec python3 -I "$GITHUB_ACTION_PATH/../../scripts/action.py" upload
    - if: always() && steps.results.outputs.path
      uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
      with:
        name: ${{ inputs.artifact }}
        path: ${{ steps.results.outputs.path }}
        retention-days: ${{ inputs.retention-days }}
        include-hidden-files: true
        if-no-files-found: ignore
