# NVIDIA's image brings torch, Transformer Engine, Apex and NCCL, built for each other.
ARG TAG=26.10-py3
FROM nvcr.io/nvidia/pytorch:${TAG}

WORKDIR /opt/nemo_mm
COPY pyproject.toml README.md LICENSE ./
COPY nemo_mm nemo_mm
COPY conf conf
COPY scripts scripts
RUN bash scripts/install_beside_torch.sh .

WORKDIR /workspace
CMD ["nemo-mm", "doctor"]
