# The jobs of the self-test workflow.
jobs:
  passes:
    # upload-artifact refuses a name with a colon.
    run: echo "on $SLURMD_NODENAME" | tee "$SLURM_CI_OUTPUT/12:30.log"
  fails:
    run: echo "failing on purpose"; exit 3
