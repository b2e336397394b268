#!/usr/bin/env bash
# As train.sbatch, inside a container (Pyxis). Submit it from the repository's root:
#   IMAGE=nemo-mm.sqsh MOUNTS=/data:/data \
#     sbatch --nodes 4 scripts/slurm/train_container.sbatch RUN_FOLDER +conf=NAME key=value ...
#SBATCH --job-name=nemo-mm
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

run=$(realpath --canonicalize-missing "${1:?Give the folder of the run, then the settings}")
shift
mkdir --parents "$run"

srun_options=(
  "--container-image=${IMAGE:?Set IMAGE to the image built from the Dockerfile}"
  "--container-mounts=$PWD:$PWD,$run:$run${MOUNTS:+,$MOUNTS}"
  "--container-workdir=$PWD"
)
# shellcheck source=scripts/slurm/train.sbatch
source scripts/slurm/train.sbatch "$run" "$@"
