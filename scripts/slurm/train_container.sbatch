#!/usr/bin/env bash
# As train.sbatch, inside a container (Pyxis). Submit it from the repository's root:
#   IMAGE=nemo-mm.sqsh MOUNTS=/data:/data \
#     sbatch --nodes 4 scripts/slurm/train_container.sbatch RUN_FOLDER +conf=NAME key=value ...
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

run=$(realpath --canonicalize-missing "${1:?Give the folder of the run, then the settings}")
shift

# The container sees no home folder. Without these it would lack the hub's token, and would
# download, index and compile again after each requeue.
export HF_HOME=${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}
export NEMO_MM_CACHE=${NEMO_MM_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/nemo_mm}
export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-$NEMO_MM_CACHE/triton}
export TORCHINDUCTOR_CACHE_DIR=${TORCHINDUCTOR_CACHE_DIR:-$NEMO_MM_CACHE/inductor}
mounts=$PWD:$PWD
for folder in "$run" "$HF_HOME" "$NEMO_MM_CACHE" "$TRITON_CACHE_DIR" "$TORCHINDUCTOR_CACHE_DIR"; do
  mkdir --parents "$folder"
  mounts+=,$folder:$folder
done

srun_options=(
  "--container-image=${IMAGE:?Set IMAGE to the image built from the Dockerfile}"
  "--container-mounts=$mounts${MOUNTS:+,$MOUNTS}"
  "--container-env=HF_HOME,NEMO_MM_CACHE,TRITON_CACHE_DIR,TORCHINDUCTOR_CACHE_DIR"
  "--container-workdir=$PWD"
)
# shellcheck source=scripts/slurm/train.sbatch
source scripts/slurm/train.sbatch "$run" "$@"
