"""Build Megatron's `TransformerConfig` and layer spec for a decoder on a given machine."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.activations import squared_relu
from megatron.core.distributed import finalize_model_grads
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import DecoderSpec, ModelSpec
from nemo_mm.engine import workarounds
from nemo_mm.engine.attention import AttentionSettings, PackedAttention
from nemo_mm.engine.delta_net import GatedDeltaNet
from nemo_mm.engine.grouped_experts import GroupedExperts
from nemo_mm.engine.machine import Machine, is_installed
from nemo_mm.engine.parallel_dims import ParallelDims

log = logging.getLogger(__name__)

ACTIVATIONS = {
    "swiglu": F.silu,
    "squared-relu": squared_relu,
    "gelu": F.gelu,
    "geglu": partial(F.gelu, approximate="tanh"),
}


class Norm(torch.nn.Module):
    """This is RMSNorm or LayerNorm, for runs without Transformer Engine.

    Without it, Megatron's own norms support neither sequence parallelism nor `layernorm1p`.
    """

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self._epsilon, self._zero_centred = eps, config.layernorm_zero_centered_gamma
        self.weight = torch.nn.Parameter(torch.empty(hidden_size))
        has_bias = config.normalization == "LayerNorm"
        self.bias = torch.nn.Parameter(torch.empty(hidden_size)) if has_bias else None
        for parameter in self.parameters():  # each rank sees a part of the tokens
            vars(parameter)["sequence_parallel"] = config.sequence_parallel

    def forward(self, hidden: Tensor) -> Tensor:
        if self._zero_centred and self.bias is None:  # in 16 bits, 1 + w would lose most of w
            normed = F.rms_norm(hidden, self.weight.shape, None, self._epsilon)
            return torch.addcmul(normed, normed, self.weight)
        weight = self.weight + 1 if self._zero_centred else self.weight
        if self.bias is None:
            return F.rms_norm(hidden, weight.shape, weight, self._epsilon)
        return F.layer_norm(hidden, weight.shape, weight, self.bias, self._epsilon)


def block_spec(
    spec: ModelSpec,
    layers: range,
    attention: AttentionSettings,
    config: TransformerConfig,
    machine: Machine,
) -> TransformerBlockSubmodules:
    """Return Megatron's spec for a block. `layers` has its layers' numbers in the whole model."""
    specs = [_layer_spec(spec, number, attention, config, machine) for number in layers]
    return TransformerBlockSubmodules(specs, _norm_class(machine))


def _norm_class(machine: Machine) -> Any:
    if not machine.transformer_engine:
        return Norm
    from megatron.core.extensions.transformer_engine import TENorm

    return TENorm


def _layer_spec(
    spec: ModelSpec,
    number: int,
    attention: AttentionSettings,
    config: TransformerConfig,
    machine: Machine,
) -> Any:
    decoder, norm = spec.decoder, _norm_class(machine)
    # An adapter needs the output of the norm, which TE's spec fuses into the next linear layer.
    if machine.transformer_engine and not spec.lora:
        layer = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
            num_experts=decoder.num_moe_experts,
            moe_grouped_gemm=config.moe_grouped_gemm,
            qk_layernorm=decoder.qk_norm,
        )
    else:
        layer = gpt_layer_specs.get_gpt_layer_local_spec(
            num_experts=decoder.num_moe_experts, moe_grouped_gemm=False
        )
        layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = norm
        if decoder.qk_norm:
            inside = layer.submodules.self_attention.submodules
            inside.q_layernorm = inside.k_layernorm = norm
        if config.moe_grouped_gemm and machine.grouped_mm:
            workarounds.submodules_of(layer.submodules.mlp).experts = GroupedExperts
    attention = replace(attention, window=decoder.window_of(number))
    layer.submodules.self_attention.submodules.core_attention = partial(PackedAttention, attention)
    if sizes := decoder.delta_net_of(number):
        is_fused = machine.on_gpu and machine.attention != "sdpa" and is_installed("fla")
        layer.submodules.input_layernorm = norm
        layer.submodules.self_attention = ModuleSpec(
            GatedDeltaNet, {"sizes": sizes, "is_fused": is_fused}
        )
    return layer


def add_post_norms(block: Any, machine: Machine) -> None:
    """Normalise the output of each attention and each MLP, once the tensor ranks have summed it."""
    config, norm = block.config, _norm_class(machine)
    for part in (part for layer in block.layers for part in (layer.self_attention, layer.mlp)):
        part.post_layernorm = norm(config, config.hidden_size, config.layernorm_epsilon)
        part.register_forward_hook(_normalise_output)


def _normalise_output(part: Any, arguments: Any, result: tuple[Tensor, Any]) -> tuple[Tensor, None]:
    output, bias = result
    return part.post_layernorm(output if bias is None else output + bias), None


def megatron_config(
    decoder: DecoderSpec,
    model: ModelConfig,
    dims: ParallelDims,
    layers: Sequence[int],
    machine: Machine,
) -> TransformerConfig:
    """Build Megatron's configuration. `layers` has the number of layers in each pipeline chunk."""
    return TransformerConfig(
        **_decoder_options(decoder),
        **_parallel_options(dims.for_decoder(decoder), layers),
        **_recompute_options(model, machine),
        **_speed_options(decoder, model, dims, machine),
        **model.fp8_options(),
        hidden_dropout=model.hidden_dropout,
        attention_dropout=model.attention_dropout,
        params_dtype=machine.dtype,
        pipeline_dtype=machine.dtype,
        bf16=machine.dtype == torch.bfloat16,
        fp16=machine.dtype == torch.float16,
        perform_initialization=False,  # every weight is filled by name afterwards
        calculate_per_token_loss=True,  # gradients stay sums, whatever the layout
        finalize_model_grads_func=_reduce_gradients,
    )


def _reduce_gradients(models: list[Any], num_tokens: Tensor, **options: Any) -> None:
    """All-reduce the gradients, without Megatron's division by the number of tokens.

    The optimizer divides them, which takes no extra pass.
    """
    finalize_model_grads(models, None, **options)


def _decoder_options(decoder: DecoderSpec) -> dict[str, Any]:
    same = (
        "num_layers",
        "hidden_size",
        "ffn_hidden_size",
        "num_attention_heads",
        "num_query_groups",
    )
    return {
        name: getattr(decoder, name) for name in (*same, "kv_channels", "layernorm_epsilon")
    } | {
        "normalization": "LayerNorm" if decoder.has_norm_bias else "RMSNorm",
        "layernorm_zero_centered_gamma": decoder.has_centred_norms,
        "gated_linear_unit": decoder.gated,
        "add_bias_linear": decoder.bias,
        "add_qkv_bias": decoder.qkv_bias,
        "qk_layernorm": decoder.qk_norm,
        "attention_output_gate": decoder.attention_gate,
        "num_moe_experts": decoder.num_moe_experts,
        "moe_shared_expert_intermediate_size": decoder.shared_expert_size or None,
        "moe_shared_expert_gate": bool(decoder.shared_expert_size),
        "moe_router_topk": decoder.moe_router_topk,
        "moe_router_pre_softmax": decoder.moe_router_topk == 1,  # else it would get no gradient
        "moe_router_dtype": "fp32",
        "moe_router_load_balancing_type": "none",  # ours knows padding and the step's divisor
    }


def _parallel_options(dims: ParallelDims, layers: Sequence[int]) -> dict[str, Any]:
    stages = [["decoder"] * count for count in layers]
    stages[0].insert(0, "embedding")
    stages[-1].append("loss")
    return {
        "tensor_model_parallel_size": dims.tp,
        "context_parallel_size": dims.cp,
        "expert_model_parallel_size": dims.ep,
        "sequence_parallel": dims.sequence_parallel,
        "pipeline_model_parallel_size": dims.pp,
        "virtual_pipeline_model_parallel_size": dims.vpp if dims.vpp > 1 else None,
        "pipeline_model_parallel_layout": stages if dims.pp > 1 else None,
        # Groups of this size always work, as the plan gives a multiple of it.
        "microbatch_group_size_per_vp_stage": dims.pp,
        "variable_seq_lengths": True,
        "moe_token_dispatcher_type": "alltoall",  # variable lengths demand it of dense models too
        "batch_p2p_comm": False,
    }


def _recompute_options(model: ModelConfig, machine: Machine) -> dict[str, Any]:
    granularity = model.activations_checkpoint_granularity
    if granularity == "selective" and machine.attention != "sdpa":
        log.warning(
            "model.activations_checkpoint_granularity=selective is ignored: flash attention keeps "
            "no scores, so recomputing it would save nothing. To save memory, use `full`."
        )
        granularity = None
    if granularity != "full":
        return {"recompute_granularity": granularity}
    return {
        "recompute_granularity": granularity,
        "recompute_method": model.activations_checkpoint_method or "uniform",
        "recompute_num_layers": model.activations_checkpoint_num_layers or 1,
    }


def _speed_options(
    decoder: DecoderSpec, model: ModelConfig, dims: ParallelDims, machine: Machine
) -> dict[str, Any]:
    fusion = model.gradient_accumulation_fusion
    can_fuse = decoder.gated and (model.compile_kernels or not machine.on_gpu)  # Triton needs gcc
    # Megatron knows its fused GeGLU by `F.gelu`, although that kernel computes the tanh form.
    is_fused_geglu = can_fuse and decoder.activation == "geglu"
    return {
        "activation_func": F.gelu if is_fused_geglu else ACTIVATIONS[decoder.activation],
        # The fused SwiGLU keeps only its input, which spares a CPU memory too. Megatron has none
        # for experts with a bias.
        "bias_activation_fusion": can_fuse and not (decoder.num_moe_experts and decoder.bias),
        "bias_dropout_fusion": machine.on_gpu and bool(decoder.bias or model.hidden_dropout),
        "gradient_accumulation_fusion": machine.on_gpu if fusion == "auto" else fusion,
        "moe_grouped_gemm": model.moe_grouped_gemm and dims.can_group_experts(decoder),
    }
