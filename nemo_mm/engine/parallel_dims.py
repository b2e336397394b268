"""The parallel degrees, checked against the model and the number of processes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import DecoderSpec
from nemo_mm.config.schema import Config
from nemo_mm.errors import ConfigError
from nemo_mm.utils.console import counted

_TP = "model.tensor_model_parallel_size"
_CP = "model.context_parallel_size"
_PP = "model.pipeline_model_parallel_size"
_EP = "model.expert_model_parallel_size"
_VPP = "model.virtual_pipeline_model_parallel_size"


@dataclass(frozen=True, kw_only=True)
class ParallelDims:
    """These are the tensor, context, pipeline, data, virtual pipeline and expert parallel sizes."""

    tp: int = 1
    cp: int = 1
    pp: int = 1
    dp: int = 1
    vpp: int = 1
    """Model chunks per pipeline stage; more than one means the interleaved schedule."""
    sequence_parallel: bool = False
    ep: int = 1
    """Of the data- and context-parallel ranks, this many share one copy of the experts."""
    spreads_tower: bool = False
    """Whether all pipeline stages run the frozen tower."""

    @classmethod
    def of(cls, model: ModelConfig, processes: int) -> "ParallelDims":
        """Derive the sizes for this many processes, and check that they fit.

        Sizes that are left to the planner are the least that the other settings allow.
        """
        tp, pp = model.tensor_model_parallel_size, _pipeline_stages(model)
        vpp = model.virtual_pipeline_model_parallel_size or 1
        cp = model.context_parallel_size or 1
        if processes % (tp * cp * pp):
            context = f", {_CP}={cp}" if cp > 1 else ""
            raise ConfigError(
                f"{_TP}={tp}{context} and {_PP}={pp} need a multiple of {tp * cp * pp} "
                f"processes, but the job has {processes}. Change them, or trainer.devices "
                "(torchrun's --nproc-per-node)."
            )
        if vpp > 1 and pp == 1:
            raise ConfigError(f"{_VPP}={vpp} needs {_PP} of 2 or more.")
        dp = processes // (tp * cp * pp)
        ep = model.expert_model_parallel_size
        if dp * cp % ep:
            kinds = "data- and context-parallel" if cp > 1 else "data-parallel"
            raise ConfigError(
                f"{_EP}={ep} must divide the job's {counted(dp * cp, f'{kinds} rank')}. Start a "
                f"multiple of {tp * pp * math.lcm(ep, cp)} processes."
            )
        return cls(
            ep=ep,
            tp=tp,
            cp=cp,
            pp=pp,
            dp=dp,
            vpp=vpp,
            sequence_parallel=model.sequence_parallel and tp > 1,
        )

    @classmethod
    def as_configured(cls, config: Config) -> "ParallelDims":
        """Derive the sizes without a launcher, from `trainer.devices` and `num_nodes`.

        Without a number of devices, assume the fewest processes that the settings allow.
        """
        model, devices = config.model, config.trainer.devices
        fewest = model.tensor_model_parallel_size * _pipeline_stages(model)
        fewest *= math.lcm(model.expert_model_parallel_size, model.context_parallel_size or 1)
        is_given = isinstance(devices, int) and devices > 0
        return cls.of(
            model, int(devices or 1) * (config.trainer.num_nodes or 1) if is_given else fewest
        )

    def __str__(self) -> str:
        tp = f"TP{self.tp}" + ("+SP" if self.sequence_parallel else "")
        pp = f"PP{self.pp}" + (f" ({self.vpp} chunks each)" if self.vpp > 1 else "")
        pp += " with the tower on all stages" if self.spreads_tower else ""
        cp = f" x CP{self.cp}" if self.cp > 1 else ""
        return f"{tp}{cp} x {pp} x DP{self.dp}" + (f" (EP{self.ep})" if self.ep > 1 else "")

    @property
    def stages(self) -> int:
        return self.pp * self.vpp

    @property
    def replicas(self) -> int:
        """Count the ranks that hold the same weights, and share their gradients and optimizer."""
        return self.dp * self.cp

    @property
    def frame_ranks(self) -> int:
        """Count the ranks of one stage that divide a micro-batch's frames among them."""
        return self.tp * self.cp

    def can_group_experts(self, decoder: DecoderSpec) -> bool:
        """Return whether grouped GEMMs fit: they need no bias, and rows of 16-byte multiples."""
        widths = (decoder.hidden_size, decoder.ffn_hidden_size // self.tp)
        return bool(decoder.num_moe_experts) and not decoder.bias and math.gcd(*widths) % 8 == 0

    def token_multiple(self, fp8: bool) -> int:
        """Return what a micro-batch's length must be a multiple of, for the layers to run."""
        return (self.tp if self.sequence_parallel else 1) * (16 if fp8 else 1)

    def fitted_to(
        self, decoder: DecoderSpec, layers: Sequence[int] | None, teacher: DecoderSpec | None = None
    ) -> "ParallelDims":
        """Check the sizes against the decoder, and turn on sequence parallelism if it needs that.

        Megatron trains experts under tensor parallelism only with sequence parallelism. A
        `teacher` runs under the same layout, and it is enough that one of the two has experts.
        """
        has_experts = any(one and one.num_moe_experts for one in (decoder, teacher))
        (self.for_decoder(decoder) if has_experts else self)._check_fits(decoder, layers)
        if teacher:
            try:
                self.for_decoder(teacher)._check_fits(teacher, None)
            except ConfigError as error:
                raise ConfigError(f"The teacher runs under the same layout. {error}") from error
        return replace(self, sequence_parallel=True) if has_experts and self.tp > 1 else self

    def for_decoder(self, decoder: DecoderSpec) -> "ParallelDims":
        """Return the sizes as one of a job's models sees them. It may have no experts to spread."""
        return self if decoder.num_moe_experts else replace(self, ep=1)

    def _check_fits(self, decoder: DecoderSpec, layers: Sequence[int] | None) -> None:
        if (decoder.num_moe_experts or 1) % self.ep:
            raise ConfigError(
                f"{_EP}={self.ep} does not divide the model's {decoder.num_moe_experts or 'no'} "
                "experts."
            )
        if self.cp > 1 and decoder.delta_net:
            raise ConfigError(
                f"{_CP}={self.cp} cannot be used with this model: the linear attention (gated "
                "delta net) of Qwen3.5 hands a state from each token to the next. Use "
                f"{_TP} with model.sequence_parallel=true."
            )
        divisor = math.gcd(decoder.num_query_groups, decoder.ffn_hidden_size)
        if divisor % self.tp:
            choices = [str(size) for size in range(1, divisor + 1) if divisor % size == 0]
            raise ConfigError(
                f"{_TP}={self.tp} does not divide the model's {decoder.num_attention_heads} "
                f"attention heads, {decoder.num_query_groups} query groups and MLP width of "
                f"{decoder.ffn_hidden_size}. Choose from {', '.join(choices)}."
            )
        others = {
            "delta nets' key heads": decoder.delta_net.key_heads if decoder.delta_net else 0,
            "shared expert's width": decoder.shared_expert_size,
        }
        for name, size in others.items():
            if size % self.tp:
                raise ConfigError(f"{_TP}={self.tp} does not divide the {name}, {size}. Lower it.")
        if self.stages > decoder.num_layers:
            raise ConfigError(
                f"{_PP}={self.pp} with {counted(self.vpp, 'chunk')} each needs at least "
                f"{self.stages} layers, but the model has {decoder.num_layers}. Use fewer stages."
            )
        if layers and (len(layers) != self.stages or sum(layers) != decoder.num_layers):
            raise ConfigError(
                f"model.pipeline_layers={list(layers)} must have {self.stages} entries that add up "
                f"to the model's {decoder.num_layers} layers. Null chooses a balanced split."
            )
        deepest_first = layers[0] if layers else decoder.num_layers - self.stages + 1
        if deepest_first < decoder.deepstack_layers:
            raise ConfigError(
                f"This model adds the tower's features after each of its first "
                f"{decoder.deepstack_layers} layers (DeepStack), so the first pipeline chunk needs "
                f"that many, but would have {deepest_first}. Change model.pipeline_layers, or "
                f"lower {_PP}."
            )

    def split_layers(
        self, layers: int, first_extra: float, last_extra: float, first_least: int = 1
    ) -> list[int]:
        """Return a balanced number of layers for each pipeline chunk, in order.

        The extras are the tower's and the head's work, measured in layers. The first chunk gets
        at least `first_least` layers.
        """
        counts = [max(first_least, 1)] + [1] * (self.stages - 1)
        extras = [0.0] * self.stages
        extras[0] += first_extra
        extras[-1] += last_extra

        def load(stage: int) -> tuple[float, float, int]:
            on_rank = range(stage % self.pp, self.stages, self.pp)
            # On a tie the later stage takes the layer: it holds fewer activations.
            return (
                sum(counts[at] + extras[at] for at in on_rank),
                counts[stage] + extras[stage],
                -stage,
            )

        for _ in range(layers - sum(counts)):
            counts[min(range(self.stages), key=load)] += 1
        return counts


def _pipeline_stages(model: ModelConfig) -> int:
    if "pipeline_model_parallel_size" not in model.planned_keys():
        return model.pipeline_model_parallel_size
    vpp = model.virtual_pipeline_model_parallel_size or 1
    return max(len(model.pipeline_layers or ()) // vpp, 2 if vpp > 1 else 1)
