#!/usr/bin/env bash
# One task per GPU. Options given to sbatch win over those below:
#   sbatch --nodes 4 scripts/slurm/train.sbatch RUN_FOLDER +conf=NAME key=value ...
# --mem=0 takes all of a node's memory: a save copies 12 bytes per trained parameter to the host.
#SBATCH --job-name=nemo-mm
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

run=${1:?Give the folder of the run, then the settings}
shift

# Slurm sets this itself from 23.02 on. The run saves and stops shortly before that time.
if [[ -z ${SLURM_JOB_END_TIME:-} ]] &&
  end=$(date --date "$(squeue --noheader --job "$SLURM_JOB_ID" --format %e)" +%s 2>/dev/null); then
  export SLURM_JOB_END_TIME=$end
fi

# On pre-emption the ranks get the signal too. This script must outlive their save.
trap : TERM USR1
srun_options+=(--kill-on-bad-exit "--cpus-per-task=${SLURM_CPUS_PER_TASK:-1}")
srun "${srun_options[@]}" nemo-mm train "$@" "exp_manager.explicit_log_dir=$run"

# Slurm requeues a job that it pre-empts. One that ran out of time asks for it here.
reasons='the end of the Slurm allocation|trainer.max_time|SIGUSR1'
if grep --quiet --extended-regexp "\"reason\": \"($reasons)\"" "$run/status.json"; then
  scontrol requeue "$SLURM_JOB_ID"
fi
