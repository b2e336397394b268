"""The parallel degrees, checked against the model and the number of processes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nemo_mm.config.decoder_shape import DecoderShape
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.schema import Config
from nemo_mm.errors import ConfigError

_TP = "model.tensor_model_parallel_size"
_PP = "model.pipeline_model_parallel_size"
_EP = "model.expert_model_parallel_size"
_VPP = "model.virtual_pipeline_model_parallel_size"


@dataclass(frozen=True, kw_only=True)
class Layout:
    tensor: int = 1
    pipeline: int = 1
    data: int = 1
    chunks: int = 1
    """Model chunks per pipeline stage; more than one means the interleaved schedule."""
    sequence_parallel: bool = False
    expert: int = 1
    """Of the data-parallel ranks, this many share one copy of the experts."""

    @classmethod
    def of(cls, model: ModelConfig, processes: int) -> "Layout":
        """Sizes that are left to the planner are the least that the other settings allow."""
        tensor, pipeline = model.tensor_model_parallel_size, _pipeline_stages(model)
        chunks = model.virtual_pipeline_model_parallel_size or 1
        if processes % (tensor * pipeline):
            raise ConfigError(
                f"{_TP}={tensor} and {_PP}={pipeline} need a multiple of {tensor * pipeline} "
                f"processes, but the job has {processes}. Change them, or trainer.devices "
                "(torchrun's --nproc-per-node)."
            )
        if chunks > 1 and pipeline == 1:
            raise ConfigError(f"{_VPP}={chunks} needs {_PP} of 2 or more.")
        data = processes // (tensor * pipeline)
        expert = model.expert_model_parallel_size
        if data % expert:
            raise ConfigError(
                f"{_EP}={expert} must divide the job's {data} data-parallel rank(s). Start a "
                f"multiple of {tensor * pipeline * expert} processes."
            )
        return cls(
            expert=expert,
            tensor=tensor,
            pipeline=pipeline,
            data=data,
            chunks=chunks,
            sequence_parallel=model.sequence_parallel and tensor > 1,
        )

    @classmethod
    def as_configured(cls, config: Config) -> "Layout":
        """Without a launcher: on `trainer.devices` and `num_nodes`, or on the fewest processes."""
        model, devices = config.model, config.trainer.devices
        fewest = model.tensor_model_parallel_size * _pipeline_stages(model)
        fewest *= model.expert_model_parallel_size
        is_given = isinstance(devices, int) and devices > 0
        return cls.of(
            model, int(devices or 1) * (config.trainer.num_nodes or 1) if is_given else fewest
        )

    def __str__(self) -> str:
        tensor = f"TP{self.tensor}" + "+SP" * self.sequence_parallel
        pipeline = f"PP{self.pipeline}" + f" ({self.chunks} chunks each)" * (self.chunks > 1)
        return f"{tensor} x {pipeline} x DP{self.data}" + f" (EP{self.expert})" * (self.expert > 1)

    @property
    def stages(self) -> int:
        return self.pipeline * self.chunks

    def can_group_experts(self, shape: DecoderShape) -> bool:
        """Grouped products have no bias, and need rows of a multiple of 16 bytes."""
        widths = (shape.hidden_size, shape.ffn_hidden_size // self.tensor)
        return bool(shape.num_moe_experts) and not shape.bias and math.gcd(*widths) % 8 == 0

    def row_multiple(self, fp8: bool) -> int:
        """Return what a micro-batch's length must be a multiple of, for the layers to run."""
        return (self.tensor if self.sequence_parallel else 1) * (16 if fp8 else 1)

    def fitted_to(self, shape: DecoderShape, layers: Sequence[int] | None) -> "Layout":
        """Megatron trains experts under tensor parallelism only with sequence parallelism."""
        self._check_fits(shape, layers)
        return (
            replace(self, sequence_parallel=True)
            if shape.num_moe_experts and self.tensor > 1
            else self
        )

    def _check_fits(self, shape: DecoderShape, layers: Sequence[int] | None) -> None:
        if (shape.num_moe_experts or 1) % self.expert:
            raise ConfigError(
                f"{_EP}={self.expert} does not divide the model's {shape.num_moe_experts or 'no'} "
                "experts."
            )
        divisor = math.gcd(shape.num_query_groups, shape.ffn_hidden_size)
        if divisor % self.tensor:
            choices = [str(size) for size in range(1, divisor + 1) if divisor % size == 0]
            raise ConfigError(
                f"{_TP}={self.tensor} does not divide the model's {shape.num_attention_heads} "
                f"attention heads, {shape.num_query_groups} query groups and MLP width of "
                f"{shape.ffn_hidden_size}. Choose from {', '.join(choices)}."
            )
        if self.stages > shape.num_layers:
            raise ConfigError(
                f"{_PP}={self.pipeline} with {self.chunks} chunk(s) each needs at least "
                f"{self.stages} layers, but the model has {shape.num_layers}. Use fewer stages."
            )
        if layers and (len(layers) != self.stages or sum(layers) != shape.num_layers):
            raise ConfigError(
                f"model.pipeline_layers={list(layers)} must have {self.stages} entries that add up "
                f"to the model's {shape.num_layers} layers. Null chooses a balanced split."
            )

    def split_layers(self, layers: int, first_extra: float, last_extra: float) -> list[int]:
        """Layers per chunk, in order. The extras are the tower's and the head's work, in layers."""
        counts = [1] * self.stages
        extras = [0.0] * self.stages
        extras[0] += first_extra
        extras[-1] += last_extra

        def load(stage: int) -> tuple[float, float, int]:
            on_rank = range(stage % self.pipeline, self.stages, self.pipeline)
            # On a tie the later stage takes the layer: it holds fewer activations.
            return (
                sum(counts[at] + extras[at] for at in on_rank),
                counts[stage] + extras[stage],
                -stage,
            )

        for _ in range(layers - self.stages):
            counts[min(range(self.stages), key=load)] += 1
        return counts


def _pipeline_stages(model: ModelConfig) -> int:
    if "pipeline_model_parallel_size" not in model.planned_keys():
        return model.pipeline_model_parallel_size
    chunks = model.virtual_pipeline_model_parallel_size or 1
    return max(len(model.pipeline_layers or ()) // chunks, 2 if chunks > 1 else 1)
