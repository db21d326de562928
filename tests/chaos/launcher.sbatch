#!/bin/bash
# Hands the work to a child job, in the way that LAUNCHER names, and checks nothing.
#SBATCH --job-name=launch
child=(--job-name=train $CHILD_OPTIONS)
case $LAUNCHER in
    child) sbatch "${child[@]}" workload.sbatch ;;
    wait) sbatch --wait "${child[@]}" workload.sbatch ;;
    wrap) sbatch "${child[@]}" --wrap='exec bash workload.sbatch' ;;
    chain)
        after=--dependency=afterok:$SLURM_JOB_ID
        if [ "${1:-1}" -lt 2 ]; then
            sbatch "$after" --exclude=n4 "$0" 2
        else
            sbatch "$after" "${child[@]}" workload.sbatch
        fi
        ;;
esac
echo submitted
