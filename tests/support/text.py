"""Real tokenizers, and processors that use them."""

import importlib.util
import re
from copy import deepcopy
from functools import cache
from pathlib import Path

from nemo_mm.checkpoint.resolve import resolve_model
from nemo_mm.config import load_config
from nemo_mm.data.text import tokenizer_files
from nemo_mm.models.processing import build_processor

LLAMA_3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def package_file(package, name):
    return Path(importlib.util.find_spec(package).submodule_search_locations[0], name)


MISTRAL_FILE = package_file("mistral_common", "data/tokenizer.model.v1")


def _llama_3():
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    reserved = [f"<|reserved_special_token_{number}|>" for number in range(6)]
    specials = [  # as numbered in Llama 3.0
        *("<|begin_of_text|>", "<|end_of_text|>", *reserved[:4]),
        *("<|start_header_id|>", "<|end_header_id|>", reserved[4], "<|eot_id|>", reserved[5]),
    ]
    path = package_file("llama_models", "llama3/tokenizer.model")
    backend = TikTokenConverter(
        str(path), pattern=LLAMA_3_PATTERN, extra_special_tokens=specials
    ).converted()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=specials[0], eos_token=specials[1]
    )


@cache
def pretrained(name):
    makers = {
        "builtin": tokenizer_files.built_in,
        "mistral_v1": lambda: tokenizer_files.from_sentencepiece(MISTRAL_FILE),
        "llama3": _llama_3,
    }
    return makers[name]()


@cache
def model_settings(*overrides):
    """A tower that gives 4 features for each picture."""
    return load_config(["+conf=demo", "model.mm_cfg.vision_encoder.patch_dim=16", *overrides]).model


@cache
def _with_tokens(name, *key):
    return deepcopy(pretrained(name))


_backends = {}


def processor(template, *overrides, tokenizer="builtin", chat_template=None):
    model = model_settings(f"model.data.conv_template={template}", *overrides)
    key = (
        template,
        model.mm_cfg.llm.model_type,
        str(model.tokenizer.additional_special_tokens),
        chat_template,
    )
    own = _with_tokens(tokenizer, *key)
    own.chat_template = chat_template or own.chat_template
    spec = resolve_model(model)
    made = build_processor(model, spec, own)
    # Copying a large vocabulary takes a second, so equal tokenizers share one copy.
    made.tokenizer = _backends.setdefault((tokenizer, *key), made.tokenizer)
    return made


# What the models' own tokenizers have as special tokens, among all that their templates write.
_SPECIAL = re.compile(
    r"<[|\uff5c][^<>\s'{}]+>|<\w+\|>|<(?:start|end)_of_\w+>|</?assistant>|<sop>"
    r"|\[/?(?:INST|TOOL_\w+|ARGS|IMG|SYSTEM_PROMPT)\]"
)


def with_template(source, *overrides):
    """A processor under `auto`, whose small tokenizer has the template's special tokens."""
    own = deepcopy(pretrained("builtin"))
    roles = ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]
    own.add_tokens(sorted({*_SPECIAL.findall(source), *roles}), special_tokens=True)
    own.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    own.chat_template = source
    model = model_settings("model.data.conv_template=auto", *overrides)
    return build_processor(model, resolve_model(model), own)
