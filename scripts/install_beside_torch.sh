#!/usr/bin/env bash
# Install nemo_mm into an environment whose GPU libraries must stay as they are. If it needed
# other versions of them, pip would stop with a conflict rather than replace them.
set -euo pipefail

# NVIDIA's images pin every package they hold through this variable, which would keep us from
# upgrading pyarrow or huggingface-hub. Only the GPU libraries are held, below.
unset PIP_CONSTRAINT

kept=$(mktemp)
trap 'rm -f "$kept"' EXIT
python -m pip list --format freeze |
  grep -iE '^(torch|triton|pytorch.triton|transformer.engine|apex|flash.attn)[a-z0-9_-]*==' >"$kept"
python -m pip install --no-cache-dir --constraint "$kept" "${1:-.}"
nemo-mm --version

# Transformer Engine needs the driver, which `docker build` lacks; `nemo-mm doctor` tries it later.
python -W ignore -c 'import sys; sys.modules["transformer_engine"] = None; import megatron.core'
