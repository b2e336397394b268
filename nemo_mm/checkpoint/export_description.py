"""Write what transformers needs beside an export's weights: configuration, tokenizer, processor."""

import json
from collections.abc import Sequence
from copy import copy, deepcopy
from pathlib import Path
from typing import Any

from nemo_mm.config.model_spec import ModelSpec, PublishedSpec
from nemo_mm.data.conversation import PLACEHOLDERS
from nemo_mm.data.processor import Processor
from nemo_mm.data.text.jinja.export import exported_source, fits_as_it_is
from nemo_mm.data.text.jinja.renderer import JinjaRenderer
from nemo_mm.data.text.jinja_template import jinja_template
from nemo_mm.data.text.tokenizer import rename_tokens
from nemo_mm.data.text.tokenizer_files import LEADING_SPACE, save_tokenizer
from nemo_mm.models.family import PLAIN, ExportFacts, ModelFamily, family_of, language_family_of
from nemo_mm.models.published.settings import PART_FILES
from nemo_mm.utils.files import read_json, write_json

_USUAL_TOKENS = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


def unexportable(spec: ModelSpec) -> str | None:
    """Name what transformers has no class for. Such a model is exported under our own names."""
    if spec.family == PLAIN:  # its files keep their names, and a score head lies beside them
        return None
    if not spec.published and not language_family_of(spec.decoder).decoder_to_hf(spec.decoder):
        return "this language model"
    return "a reward head" if spec.scores else family_of(spec).unexportable(spec)


def exported_tokenizer(processor: Processor, family: ModelFamily) -> Any:
    """Return the tokenizer with a chat template that writes what training saw."""
    original, renderer = processor.tokenizer.pretrained, processor.renderer
    template, has_media = processor.template, processor.spec.tower is not None
    if processor.spec.published:
        return _with_template(original, processor) if processor.exports_template() else original
    lead = " " if original.init_kwargs.get(LEADING_SPACE) else ""
    if isinstance(renderer, JinjaRenderer):
        if fits_as_it_is(renderer, has_media) and not lead:
            tokenizer = copy(original)
            # A template that ends no answer is wrapped, so that it writes the EOS that we added.
            is_open = has_media and not renderer.dialect.endings.answer.earlier
            same = PLACEHOLDERS["image"] if is_open else None
            tokenizer.chat_template = exported_source(renderer, original.eos_token, same)
            return tokenizer
    elif template.name == "auto" and (template.image or not has_media):
        return original  # an older checkpoint's record, which was derived from this template
    tokenizer = _plain_tokenizer(processor, family)
    image = family.chat_template_image(processor.spec)
    tokenizer.chat_template = (
        exported_source(renderer, tokenizer.eos_token, image, lead)
        if isinstance(renderer, JinjaRenderer)
        else jinja_template(renderer, tokenizer, image, bool(lead))
    )
    return tokenizer


def _with_template(original: Any, processor: Processor) -> Any:
    """Return a published model's own tokenizer, with the template that training used."""
    tokenizer, renderer = copy(original), processor.renderer
    image = processor.media.spellings.get("image", PLACEHOLDERS["image"])
    video = processor.media.spellings.get("video")
    if isinstance(renderer, JinjaRenderer):
        is_own = "image" in renderer.own_media or not processor.media.spellings
        source = exported_source(renderer, original.eos_token, None if is_own else image, "", video)
    else:
        source = jinja_template(renderer, tokenizer, image, False, video)
    tokenizer.chat_template = source
    return tokenizer


def _plain_tokenizer(processor: Processor, family: ModelFamily) -> Any:
    """Return a tokenizer that adds no token by itself, and has the family's name for a patch."""
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    original, marks = processor.tokenizer.pretrained, processor.spec.marks
    state = json.loads(original.backend_tokenizer.to_str())
    if family.image_token and family.image_token not in original.get_added_vocab():
        rename_tokens(state, {marks.patch: family.image_token})
    state.update(post_processor=None, truncation=None, padding=None)  # the template writes the BOS
    named = {name: getattr(original, f"{name}_token") for name in ("bos", "eos", "unk", "pad")}
    named["pad"] = named["pad"] or named["eos"]
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(state)),
        **{f"{name}_token": token for name, token in named.items() if token},
        **{
            name: value
            for name, value in original.init_kwargs.items()
            if name.startswith("nemo_mm")
        },
    )


def write_tokenizer(folder: Path, tokenizer: Any) -> None:
    """Save the tokenizer with its settings spelt so that transformers 4 reads them too."""
    save_tokenizer(tokenizer, folder)
    settings = read_json(path := folder / "tokenizer_config.json")
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    settings.pop("model_specific_special_tokens", None)
    own = tokenizer.special_tokens_map.items()
    if named := {name: token for name, token in own if name not in _USUAL_TOKENS}:
        settings["extra_special_tokens"] = named
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    write_json(path, settings)


def write_config(
    folder: Path, spec: ModelSpec, tokenizer: Any, dtype: str, weight_names: Sequence[str]
) -> None:
    """Write `config.json`. An adapter has none, or it would be taken for a whole model."""
    if spec.published:
        write_json(folder / "config.json", _published_config(spec.published, spec, dtype))
        return
    family = family_of(spec)
    text = language_family_of(spec.decoder).decoder_to_hf(spec.decoder)
    text.update(_token_ids(tokenizer))
    image_id = tokenizer.convert_tokens_to_ids(family.image_token) if family.image_token else None
    config = family.to_hf(spec, text, ExportFacts(image_id, weight_names))
    task = "ForConditionalGeneration" if spec.tower else "ForCausalLM"
    config.architectures = [
        type(config).__name__.removesuffix("Config").removesuffix("Text") + task
    ]
    config.dtype = dtype
    config.save_pretrained(folder)
    _add_older_rope_keys(folder / "config.json")


def _add_older_rope_keys(path: Path) -> None:
    """transformers 4 ignores `rope_parameters`, and would take its default base in silence."""
    config = read_json(path)
    text = config.get("text_config", config)
    rope = text.get("rope_parameters") or {}
    if "full_attention" in rope:  # as in Gemma 3, whose sliding layers have a base of their own
        text["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    text |= {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    if rope.get("rope_type", "default") != "default":
        text["rope_scaling"] = rope
    write_json(path, config)


def _published_config(published: PublishedSpec, spec: ModelSpec, dtype: str) -> dict[str, Any]:
    """Return the publisher's own, changed only where training has changed the model."""
    config, vocab_size = deepcopy(published.config), spec.decoder.vocab_size
    config.get("text_config", config)["vocab_size"] = vocab_size
    for section in (config, *(value for value in config.values() if isinstance(value, dict))):
        section.update(dict.fromkeys(section.keys() & {"dtype", "torch_dtype"}, dtype))
    if "vocab_size" in config:
        config["vocab_size"] = vocab_size
    return config | {"dtype": dtype}


def write_processor(folder: Path, spec: ModelSpec, tokenizer: Any, stop_ids: set[int]) -> None:
    """Write how training prepared images and video, and at which tokens its answers ended."""
    from transformers import GenerationConfig

    if not (published := spec.published):
        ids = _token_ids(tokenizer) | {"eos_token_id": sorted(stop_ids)}
        GenerationConfig(**ids).save_pretrained(folder)
        for name, content in family_of(spec).processor_files(spec).items():
            write_json(folder / name, content)
        return
    ends = published.generation.get("eos_token_id") or []
    ends = sorted({*stop_ids, *(ends if isinstance(ends, list) else [ends])})
    write_json(folder / "generation_config.json", published.generation | {"eos_token_id": ends})
    if published.processor:
        write_json(folder / "processor_config.json", published.processor)
    kind = {"processor_class": published.processor.get("processor_class")}
    for part, name in PART_FILES.items():
        if part in published.processor:
            write_json(folder / name, published.processor[part] | kind)


def _token_ids(tokenizer: Any) -> dict[str, Any]:
    names = ("bos_token_id", "eos_token_id", "pad_token_id")
    return {name: getattr(tokenizer, name) for name in names}
