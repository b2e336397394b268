"""The classes of transformers that a model can be exported as, each with its names and files."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_mm.config import decoder_shape, tower_shape
from nemo_mm.config.architecture import Architecture
from nemo_mm.config.assembled import SMOLVLM_MARKS
from nemo_mm.data.media_tokens import features_per_frame
from nemo_mm.data.processor import Processor
from nemo_mm.data.text.jinja_template import jinja_template
from nemo_mm.data.text.tokenizer import rename_tokens
from nemo_mm.data.text.tokenizer_files import LEADING_SPACE
from nemo_mm.files import write_json

IMAGE = "<image>"


@dataclass(frozen=True)
class ExportClass:
    loader: str | None
    """transformers' class that opens the folder."""
    prefixes: dict[str, str]
    """The start of a name, for the decoder in transformers' spelling -> its start in the files."""
    modules: dict[str, str]
    """The same in the loaded model, where that differs. PEFT goes by these."""

    def rename(self, name: str, as_loaded: bool = False) -> str:
        for ours, theirs in (self.prefixes | (self.modules if as_loaded else {})).items():
            if name.startswith(ours):
                return theirs + name.removeprefix(ours)
        return name


OURS = ExportClass(None, {}, {})
CAUSAL = ExportClass("AutoModelForCausalLM", {}, {})
LLAVA = ExportClass(
    "AutoModelForImageTextToText",
    {
        "model.": "language_model.model.",
        "lm_head.": "language_model.lm_head.",
        "tower.": "vision_tower.vision_model.",
        "projector.0.": "multi_modal_projector.linear_1.",
        "projector.2.": "multi_modal_projector.linear_2.",
    },
    {
        "model.": "model.language_model.",
        "projector.0.": "model.multi_modal_projector.linear_1.",
        "projector.2.": "model.multi_modal_projector.linear_2.",
    },
)
SMOLVLM = ExportClass(
    "AutoModelForImageTextToText",
    {
        "model.": "model.text_model.",
        "tower.": "model.vision_model.",
        "projector.0.": "model.connector.modality_projection.proj.",
    },
    {},
)


def choose_class(architecture: Architecture) -> tuple[ExportClass, str]:
    """With what transformers lacks, if that is why the class is ours."""
    tower, projector = architecture.tower, architecture.projector
    lacking = {
        "this language model": not decoder_shape.transformers_config(architecture.decoder),
        "a reward head": architecture.scores,
        "this audio encoder": architecture.audio,
        "LITA": architecture.lita,
        "pictures that keep their shape": tower and tower.aspect == "keep",
    }
    if reasons := [name for name, applies in lacking.items() if applies]:
        return OURS, reasons[0]
    if tower is None:
        return CAUSAL, ""
    if architecture.marks == SMOLVLM_MARKS:
        return (SMOLVLM, "") if tower.aspect == "square" else (OURS, "SmolVLM with padded pictures")
    is_llava = (projector.linear_layers, projector.merged_side) == (2, 1)
    return (LLAVA, "") if is_llava else (OURS, "this projector (LLaVA's is mlp2x_gelu)")


def exported_tokenizer(processor: Processor, kind: ExportClass) -> Any:
    """With a chat template that writes what training saw, and `<image>` for LLaVA's patches."""
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    original = processor.tokenizer.pretrained
    template = processor.template
    marks = processor.architecture.marks
    if template.name == "auto" and (template.image or not processor.architecture.tower):
        return original
    state = json.loads(original.backend_tokenizer.to_str())
    if kind is LLAVA and IMAGE not in original.get_added_vocab():
        rename_tokens(state, {marks.patch: IMAGE})
    state.update(post_processor=None, truncation=None, padding=None)  # the template writes the BOS
    named = {name: getattr(original, f"{name}_token") for name in ("bos", "eos", "unk", "pad")}
    named["pad"] = named["pad"] or named["eos"]
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(state)),
        **{f"{name}_token": token for name, token in named.items() if token},
        **{
            name: value
            for name, value in original.init_kwargs.items()
            if name.startswith("nemo_mm")
        },
    )
    image = (
        "".join([*marks.start, IMAGE, *marks.end]) if marks.keeps_ends and kind is LLAVA else IMAGE
    )
    has_space = bool(original.init_kwargs.get(LEADING_SPACE))
    tokenizer.chat_template = jinja_template(processor.renderer, tokenizer, image, has_space)
    return tokenizer


def write_description(
    folder: Path,
    kind: ExportClass,
    architecture: Architecture,
    tokenizer: Any,
    stop_ids: set[int],
    dtype: str,
    has_head: bool,
) -> None:
    """The configuration and the processor. `has_head` is about SigLIP's pooling head."""
    from transformers import GenerationConfig

    text = decoder_shape.transformers_config(architecture.decoder)
    ids = {
        f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")
    }
    text.update(ids)
    config = text
    if kind is not CAUSAL:
        describe = _llava if kind is LLAVA else _smolvlm
        config, processor = describe(
            architecture, text, tokenizer.convert_tokens_to_ids(IMAGE), has_head
        )
        write_json(folder / "preprocessor_config.json", processor.pop("image_processor"))
        write_json(folder / "processor_config.json", processor)
    config.architectures = [
        type(config).__name__.removesuffix("Config")
        + ("ForCausalLM" if kind is CAUSAL else "ForConditionalGeneration")
    ]
    config.dtype = dtype
    config.save_pretrained(folder)
    GenerationConfig(**ids | {"eos_token_id": sorted(stop_ids)}).save_pretrained(folder)


def _pictures(tower: tower_shape.TowerShape) -> dict[str, Any]:
    return {"image_mean": tower.mean, "image_std": tower.std, "resample": tower.resample}


def _llava(
    architecture: Architecture, text: Any, image_id: int, has_head: bool
) -> tuple[Any, dict[str, Any]]:
    from transformers import LlavaConfig

    tower = architecture.tower
    assert tower is not None
    strategy = "default" if tower.class_token_length and not tower.keeps_class_token else "full"
    head = {} if tower.model_type == "clip" else {"vision_use_head": has_head}
    square = {"height": tower.image_size, "width": tower.image_size}
    config = LlavaConfig(
        vision_config=tower_shape.transformers_config(tower, tower.num_layers, **head),
        text_config=text,
        image_token_index=image_id,
        image_seq_length=features_per_frame(architecture, *tower.crop_size),
        vision_feature_layer=tower.used_layers - tower.num_layers - 1,
        vision_feature_select_strategy=strategy,
        multimodal_projector_bias=architecture.projector.bias,
        tie_word_embeddings=text.tie_word_embeddings,
    )
    return config, {
        "processor_class": "LlavaProcessor",
        "patch_size": tower.patch_dim,
        "num_additional_image_tokens": tower.class_token_length,
        "vision_feature_select_strategy": strategy,
        "image_processor": _pictures(tower)
        | {
            "image_processor_type": "LlavaImageProcessor",
            "do_pad": tower.aspect == "pad",
            "size": {"shortest_edge": tower.short_side} if tower.short_side else square,
            "crop_size": square,
        },
    }


def _smolvlm(
    architecture: Architecture, text: Any, image_id: int, has_head: bool
) -> tuple[Any, dict[str, Any]]:
    from transformers import Idefics3Config

    tower = architecture.tower
    assert tower is not None
    vision = tower_shape.transformers_config(tower, tower.num_layers).to_dict()
    config = Idefics3Config(
        vision_config={name: value for name, value in vision.items() if name != "model_type"},
        text_config=text,
        image_token_id=image_id,
        scale_factor=architecture.projector.merged_side,
        tie_word_embeddings=text.tie_word_embeddings,
        pad_token_id=text.pad_token_id,
    )
    return config, {
        "processor_class": "Idefics3Processor",
        "image_seq_len": features_per_frame(architecture, *tower.crop_size),
        "image_processor": _pictures(tower)
        | {
            "image_processor_type": "Idefics3ImageProcessor",
            "do_image_splitting": False,
            "do_resize": bool(tower.long_side),
            "size": {"longest_edge": tower.long_side or tower.image_size},
            "max_image_size": {"longest_edge": tower.image_size},
        },
    }
