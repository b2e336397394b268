"""Build transformers' module, and give its weights our names: a part, a dot and their own name."""

import json
import re
from collections.abc import Iterator, Mapping
from copy import deepcopy
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nemo_mm.config.model_spec import ModelSpec, part_of
from nemo_mm.engine.shards import Shape
from nemo_mm.errors import ConfigError
from nemo_mm.models.family import hf_config
from nemo_mm.models.published.settings import published_of

WITH_MEDIA, CAUSAL, SEQ2SEQ = (
    f"AutoModelFor{task}" for task in ("ImageTextToText", "CausalLM", "Seq2SeqLM")
)
_TOWER = re.compile(
    r"(vision|image|video)_(tower|model|encoder|backbone|tokenizer)$|visual$|vqmodel"
)
_PROJECTOR = re.compile(r"merger|projector|connector")
_SOUND = re.compile(r"audio|speech|sound")
_ROUTERS = ("gate", "router")


class Skeleton(NamedTuple):
    """Holds transformers' model without memory, and the part that each weight belongs to."""

    model: Any
    parts: dict[str, str]
    """The part of each parameter and stored buffer. A tied weight has only its first name."""

    @property
    def has_encoders(self) -> bool:
        return set(self.parts.values()) != {"llm"}

    def key(self, name: str) -> str:
        """Return our name for one of transformers' weights, or for an adapter's."""
        owner, is_adapter, _ = name.partition(".lora.")
        return f"{self.parts[f'{owner}.weight' if is_adapter else name]}.{name}"


def auto_class_of(config: Any) -> str | None:
    """Return the name of the class of transformers that loads this model, if the route takes it."""
    from transformers.models.auto import modeling_auto as known

    name = config.model_type
    is_listed_with_media = name in known.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if config.is_encoder_decoder:
        is_text = name in known.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
        return SEQ2SEQ if is_text and not is_listed_with_media else None
    if is_listed_with_media:
        return WITH_MEDIA
    return CAUSAL if name in known.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES else None


def _has_media(config: Any) -> bool:
    """Tell the text models apart that transformers also lists among those with images."""
    return bool(config.sub_configs) or any("image" in name for name in vars(config))


def config_from(values: Mapping[str, Any], origin: str = "the model") -> Any:
    config = hf_config(deepcopy(dict(values)), origin)
    if getattr(config, "rescale_every", 0):  # RWKV would divide its weights in place
        config.rescale_every = 0
    return config


def build_module(values: Mapping[str, Any], dtype: torch.dtype) -> Any:
    """Build the model of this `config.json` on the default device, without drawing its weights."""
    import transformers
    from transformers.initialization import no_init_weights

    config = config_from(values)
    with no_init_weights():
        model = getattr(transformers, str(auto_class_of(config))).from_config(config, dtype=dtype)
    model.tie_weights()
    # T5's class always ties its head, and unties it only on finding two matrices in the files.
    if any(values.get(name) is False for name in ("tie_word_embeddings", "scale_decoder_outputs")):
        head = model.get_output_embeddings()
        if head is not None and head.weight is model.get_input_embeddings().weight:
            head.weight = nn.Parameter(torch.empty_like(head.weight))
    return model.eval()


def config_values(spec: ModelSpec, rows: int | None = None) -> dict[str, Any]:
    """Return the content of `config.json`, for a vocabulary that may have grown to `rows`."""
    values, rows = published_of(spec).config, rows or spec.decoder.vocab_size
    if rows == len(skeleton_from(values).model.get_input_embeddings().weight):
        return values
    values = deepcopy(values)
    for section in (values, values.get("text_config") or {}):
        section.update({"vocab_size": rows} if "vocab_size" in section else {})
    return values


def skeleton_of(spec: ModelSpec, rows: int | None = None) -> Skeleton:
    return skeleton_from(config_values(spec, rows))


def can_grow(spec: ModelSpec, rows: int) -> bool:
    """Return whether all that has a place for each token is a matrix that gets the new rows."""
    before, after = (dict(stored_tensors(skeleton_of(spec, n).model)) for n in (None, rows))
    return all(
        tensor.ndim == 2 and after[name].shape == (rows, tensor.shape[1])
        for name, tensor in before.items()
        if spec.decoder.vocab_size in tensor.shape
    )


def has_grown(spec: ModelSpec, key: str, shape: Shape) -> bool:
    """Return whether a weight of this shape has rows for tokens that the spec does not know."""
    if len(shape) != 2 or shape[0] <= spec.decoder.vocab_size or part_of(key) != "llm":
        return False
    return shape != skeleton_of(spec).model.get_parameter_or_buffer(own_name(key)).shape


def skeleton_from(values: Mapping[str, Any]) -> Skeleton:
    return _skeleton(json.dumps(values))


@lru_cache(maxsize=4)
def _skeleton(text: str) -> Skeleton:
    with torch.device("meta"):
        model = build_module(json.loads(text), torch.float32)
    names = [name for name, _ in stored_tensors(model)]
    if auto_class_of(model.config) != WITH_MEDIA or not _has_media(model.config):
        return Skeleton(model, dict.fromkeys(names, "llm"))
    return Skeleton(model, _divide(model, names))


def _divide(model: Any, names: list[str]) -> dict[str, str]:
    """Divide the weights into tower, projector and language model, as the freezing keys need."""
    modules = dict(model.named_modules())
    language = [model.get_decoder(), model.get_output_embeddings(), model.get_input_embeddings()]
    of_llm = ("lm_head.", *(f"{name}." for name, module in modules.items() if module in language))
    of_tower = tuple(f"{name}." for name in modules if _TOWER.search(name.rpartition(".")[2]))

    def part(name: str) -> str:
        if name.startswith(of_llm) and not name.startswith(of_tower):
            return "llm"
        # Qwen's mergers lie inside its tower. A sound encoder is listed with the tower.
        is_tower = name.startswith(of_tower) and not _PROJECTOR.search(name)
        return "tower" if is_tower or is_for_sound(name) else "projector"

    parts = {name: part(name) for name in names}
    if model.get_decoder() in (model, model.base_model):
        raise ConfigError(
            f"{type(model).__name__} does not keep its language model apart from its encoders, so "
            "they could not be frozen apart"
        )
    return parts


def is_for_sound(name: str) -> bool:
    """Return whether a weight belongs to an encoder of sound, which this route never runs."""
    return bool(_SOUND.search(".".join(name.split(".")[:3])))


def stored_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the parameters, and the buffers that files hold, such as Gemma 4's `layer_scalar`."""
    seen = set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in seen and tensor.numel():
            seen.add(id(tensor))
            yield name, tensor


def shape_of(tensor: Tensor) -> Shape:
    """Return a weight's shape as we store it. Shards need a first axis, so a scalar gets one."""
    return tuple(tensor.shape) or (1,)


def own_name(key: str) -> str:
    """Return the name in transformers' loaded model of one of our weights or modules."""
    return key.partition(".")[2]


def adaptable_layers(skeleton: Skeleton) -> Iterator[str]:
    """Yield our names of the linear layers, without the head, routers and those of sound."""
    head = skeleton.model.get_output_embeddings()
    # Torch's own attention reads the weight of this kind of layer, and never calls the layer.
    uncalled = nn.modules.linear.NonDynamicallyQuantizableLinear
    for name, layer in skeleton.model.named_modules():
        is_linear = isinstance(layer, nn.Linear) or is_transposed(layer)
        is_left_out = layer is head or isinstance(layer, uncalled) or is_for_sound(name)
        part = skeleton.parts.get(f"{name}.weight")
        if is_linear and part and not is_left_out and name.rpartition(".")[2] not in _ROUTERS:
            yield f"{part}.{name}"


def is_transposed(layer: nn.Module) -> bool:
    """Return whether a layer's weight is [inputs, outputs], as in GPT-2."""
    from transformers.pytorch_utils import Conv1D

    return isinstance(layer, Conv1D)
