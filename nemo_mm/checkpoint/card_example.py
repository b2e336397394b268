"""Write the Python example of an export's model card, which loads the export and answers."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from nemo_mm.config.model_spec import ModelSpec

_PILLOW = "from PIL import Image"
_IMAGE = 'image = Image.radial_gradient("L").convert("RGB")  # or Image.open("photo.jpg")'
_DEVICE = '"cuda" if torch.cuda.is_available() else "cpu"'


@dataclass(frozen=True, kw_only=True)
class Loading:
    """This says how transformers must load an export, so that it computes what the run did."""

    auto_class: str
    dtype: str
    base: Literal["named", "written"] | None = None
    """An adapter's base is named in its configuration, or was written into its folder."""
    quantization: str | None = None
    """The expression for the base's `quantization_config`."""
    resizes_with_pillow: bool = False
    has_template: bool = True
    spare_rows: range = range(0)
    """The rows of the output layer that no token has. We never draw them."""


def nemo_mm_example(name: str, spec: ModelSpec) -> str:
    """Return the example of an export that only nemo_mm loads. Its folder has this name."""
    images = ", images=[image]" if spec.tower else ""
    call = f'score(prompt, "A circle."{images})' if spec.scores else f"generate(prompt{images})"
    return _block(
        ["import os"],
        ["import nemo_mm", _PILLOW if spec.tower else ""],
        [_folder(name), "model = nemo_mm.load(folder)"],
        _question(spec),
        [f"answer = model.{call}", "print(answer)"],
    )


def transformers_example(name: str, spec: ModelSpec, loading: Loading) -> str:
    """Return the example of an export that transformers loads, with PEFT if it is an adapter."""
    reader = "AutoProcessor" if spec.tower else "AutoTokenizer"
    classes = [loading.auto_class, reader, "GenerationConfig"]
    if loading.quantization:
        classes.append("BitsAndBytesConfig")
    of_peft = {None: "", "named": "PeftConfig, PeftModel", "written": "PeftModel"}[loading.base]
    backend = ', backend="pil"' if loading.resizes_with_pillow else ""
    return _block(
        ["import os"],
        [
            "" if loading.quantization else "import torch",
            of_peft and f"from peft import {of_peft}  # pip install peft",
            _PILLOW if spec.tower else "",
            f"from transformers import {', '.join(sorted(classes))}",
        ],
        [
            _folder(name),
            f"processor = {reader}.from_pretrained(folder{backend})",
            "generation = GenerationConfig.from_pretrained(folder)",
            *_model(loading),
        ],
        [*_question(spec), *_inputs(spec, loading)],
        _answer(spec, loading.spare_rows),
    )


def _folder(name: str) -> str:
    quoted = json.dumps(name, ensure_ascii=False)
    return f'folder = {quoted} if os.path.isdir({quoted}) else "."'


def _model(loading: Loading) -> list[str]:
    load, dtype = f"{loading.auto_class}.from_pretrained", f'dtype="{loading.dtype}"'
    placing = "" if loading.quantization else f"model.to({_DEVICE})"  # bitsandbytes does its own
    if not loading.base:
        return [f"model = {load}(folder, {dtype})", placing]
    base = [f'base = {load}(os.path.join(folder, "base"), {dtype})']
    if loading.base == "named":
        base = [
            "adapter = PeftConfig.from_pretrained(folder)",
            f"base = {load}(",
            f"    adapter.base_model_name_or_path, revision=adapter.revision, {dtype},",
            f"    quantization_config={loading.quantization}," if loading.quantization else "",
            ")",
        ]
    return [*base, "model = PeftModel.from_pretrained(base, folder)", placing]


def _question(spec: ModelSpec) -> list[str]:
    if spec.tower:
        return [_IMAGE, 'prompt = "What is in the image?"']
    return ['prompt = "Name a round shape."']


def _inputs(spec: ModelSpec, loading: Loading) -> list[str]:
    if not loading.has_template:
        return ['inputs = processor(prompt, return_tensors="pt").to(model.device)']
    content, place = "prompt", "model.device"
    if spec.tower:
        content = '[{"type": "image", "image": image}, {"type": "text", "text": prompt}]'
        place = "model.device, model.dtype"
    return [
        f"content = {content}",
        "inputs = processor.apply_chat_template(",
        '    [{"role": "user", "content": content}],',
        '    add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt",',
        f").to({place})",
    ]


def _answer(spec: ModelSpec, spare_rows: range) -> list[str]:
    """Decode as `nemo-mm generate` does: greedily, and with special tokens such as a box's."""
    start = "1" if "decoder_start" in spec.extra else 'inputs["input_ids"].shape[1]'
    return [
        "greedy = dict(do_sample=False, num_beams=1, repetition_penalty=1.0)",
        f'greedy["suppress_tokens"] = list({spare_rows})  # rows of no token' if spare_rows else "",
        "ends = generation.eos_token_id",
        "output = model.generate(**inputs, **greedy, eos_token_id=ends, max_new_tokens=256)",
        f"tokens = output[0, {start} :].tolist()",
        "answer = processor.decode([token for token in tokens if token not in ends]).strip()",
        "print(answer)",
    ]


def _block(*paragraphs: Iterable[str]) -> str:
    code = "\n\n".join("\n".join(filter(None, lines)) for lines in paragraphs)
    return f"Run this in the export's folder, or beside it:\n\n```python\n{code}\n```"
