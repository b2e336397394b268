"""Every weight's name and whole shape, in the order of the model's parameters, without a model."""

from collections.abc import Iterator
from typing import NamedTuple

from nemo_mm.config.architecture import Architecture, ProjectorShape
from nemo_mm.config.audio_shape import AudioShape
from nemo_mm.config.decoder_shape import DecoderShape
from nemo_mm.config.tower_shape import TowerShape
from nemo_mm.config.vocabulary import Vocabulary

Shape = tuple[int, ...]
Weights = Iterator[tuple[str, Shape]]
EMBEDDING, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"
# The end of a name -> the axis that is split over the tensor ranks.
_AXES = {
    EMBEDDING: 0,
    OUTPUT: 0,
    **{
        f"{name}.{kind}": 0
        for name in ("linear_qkv", "linear_fc1")
        for kind in ("weight", "bias", "lora.up")
    },
    **{
        f"{name}.{kind}": 1
        for name in ("linear_proj", "linear_fc2")
        for kind in ("weight", "lora.down")
    },
}


class ListedWeights(NamedTuple):
    first: dict[str, Shape]
    """What the first pipeline stage holds before its layers."""
    layers: list[dict[str, Shape]]
    last: dict[str, Shape]

    def all(self) -> dict[str, Shape]:
        return {k: v for group in (self.first, *self.layers, self.last) for k, v in group.items()}


def split_axis(key: str) -> int | None:
    return next((axis for end, axis in _AXES.items() if key.endswith(end)), None)


def list_weights(architecture: Architecture, vocabulary: Vocabulary) -> ListedWeights:
    """A tied output layer is listed under the embedding's name."""
    decoder, width = architecture.decoder, architecture.decoder.hidden_size
    first: dict[str, Shape] = {"embedding.row_changes": (len(vocabulary.trained_ids), width)}
    first = {k: shape for k, shape in first.items() if shape[0]} | {
        EMBEDDING: (vocabulary.size, width)
    }
    last = dict(_norm("decoder.final_layernorm.", width, decoder.normalization != "rmsnorm"))
    if architecture.scores:
        last["head.weight"] = (architecture.scores, width)
    elif decoder.share_embeddings_and_output_weights:
        last |= reversed(first.items())
    else:
        names = {EMBEDDING: OUTPUT, "embedding.row_changes": "output_layer.row_changes"}
        last |= {names[key]: shape for key, shape in reversed(first.items())}
    if tower := architecture.tower:
        merged = tower.hidden_size * architecture.projector.merged_side**2
        first |= [*_tower(tower), *_projector("projector", architecture.projector, merged, width)]
    if audio := architecture.audio:
        stacked = audio.hidden_size * audio.stack
        first |= [
            *_audio(audio),
            *_projector("audio_projector", architecture.audio_projector, stacked, width),
        ]
    layers = [dict(_layer(architecture, number)) for number in range(decoder.num_layers)]
    return ListedWeights(first, layers, last)


def _linear(name: str, outputs: int, inputs: int, bias: bool = True) -> Weights:
    yield f"{name}.weight", (outputs, inputs)
    yield from [(f"{name}.bias", (outputs,))] * bias


def _norm(prefix: str, width: int, bias: bool = True) -> Weights:
    return ((prefix + kind, (width,)) for kind in ["weight", "bias"][: 1 + bias])


def _layer(architecture: Architecture, number: int) -> Weights:
    shape, lora, prefix = architecture.decoder, architecture.lora, f"decoder.layers.{number}."
    width, has_norm_bias = shape.hidden_size, shape.normalization != "rmsnorm"
    queries, keys = (
        n * shape.kv_channels for n in (shape.num_attention_heads, shape.num_query_groups)
    )

    def linear(name: str, outputs: int, inputs: int, bias: bool = shape.bias) -> Weights:
        yield from _linear(prefix + name, outputs, inputs, bias)
        if lora and number in lora.layers and name in lora.targets:
            yield f"{prefix}{name}.lora.down", (lora.rank, inputs)
            yield f"{prefix}{name}.lora.up", (outputs, lora.rank)

    yield from _norm(f"{prefix}self_attention.linear_qkv.layer_norm_", width, has_norm_bias)
    yield from linear("self_attention.linear_proj", width, queries)
    yield from linear(
        "self_attention.linear_qkv", queries + 2 * keys, width, shape.bias or shape.qkv_bias
    )
    for name in "qk" if shape.qk_norm else "":
        yield from _norm(
            f"{prefix}self_attention.{name}_layernorm.", shape.kv_channels, has_norm_bias
        )
    yield from _norm(f"{prefix}mlp.linear_fc1.layer_norm_", width, has_norm_bias)
    if shape.num_moe_experts:
        yield from linear("mlp.router", shape.num_moe_experts, width)
    for mlp in _mlps(shape):
        yield from linear(f"{mlp}.linear_fc1", shape.ffn_hidden_size * (1 + shape.gated), width)
        yield from linear(f"{mlp}.linear_fc2", width, shape.ffn_hidden_size)


def _mlps(shape: DecoderShape) -> list[str]:
    return [f"mlp.experts.{number}" for number in range(shape.num_moe_experts or 0)] or ["mlp"]


def _projector(name: str, shape: ProjectorShape, inputs: int, width: int) -> Weights:
    yield from _norm(f"{name}.1.", inputs) if shape.norm else ()
    for at in range(shape.linear_layers):
        yield from _linear(
            f"{name}.{2 * (at + shape.norm)}", width, width if at else inputs, shape.bias
        )


def _encoder_layer(prefix: str, width: int, inner: int, names: str, key_bias: bool) -> Weights:
    first_norm, up, down, second_norm = names.split()
    for name in ("k", "v", "q", "out"):
        yield from _linear(f"{prefix}self_attn.{name}_proj", width, width, key_bias or name != "k")
    yield from _norm(f"{prefix}{first_norm}.", width)
    yield from _linear(prefix + up, inner, width)
    yield from _linear(prefix + down, width, inner)
    yield from _norm(f"{prefix}{second_norm}.", width)


def _tower(tower: TowerShape) -> Weights:
    width, side, is_clip = tower.hidden_size, tower.patch_dim, tower.model_type == "clip"
    positions = (tower.image_size // side) ** 2 + tower.class_token_length
    yield from [("tower.embeddings.class_embedding", (width,))] * is_clip
    yield "tower.embeddings.patch_embedding.weight", (width, 3, side, side)
    yield from [("tower.embeddings.patch_embedding.bias", (width,))] * (not is_clip)
    yield "tower.embeddings.position_embedding.weight", (positions, width)
    for number in range(tower.used_layers):
        names = "layer_norm1 mlp.fc1 mlp.fc2 layer_norm2"
        yield from _encoder_layer(
            f"tower.encoder.layers.{number}.", width, tower.ffn_hidden_size, names, True
        )
    yield from _norm("tower.pre_layrnorm.", width) if is_clip else ()
    yield from _norm("tower.post_layernorm.", width) if tower.final_norm else ()


def _audio(audio: AudioShape) -> Weights:
    width = audio.hidden_size
    for name, inputs in (("conv1", audio.mel_bins), ("conv2", width)):
        yield f"audio_tower.{name}.weight", (width, inputs, 3)
        yield f"audio_tower.{name}.bias", (width,)
    yield "audio_tower.embed_positions.weight", (audio.positions, width)
    for number in range(audio.num_layers):
        names = "self_attn_layer_norm fc1 fc2 final_layer_norm"
        yield from _encoder_layer(
            f"audio_tower.layers.{number}.", width, audio.ffn_hidden_size, names, False
        )
    yield from _norm("audio_tower.layer_norm.", width)
