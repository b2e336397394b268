"""Run `nemo-mm export`. It builds no model, and holds one file's worth of tensors at a time."""

import shutil
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from nemo_mm.checkpoint.card_example import Loading, nemo_mm_example, transformers_example
from nemo_mm.checkpoint.export_description import (
    exported_tokenizer,
    unexportable,
    write_config,
    write_processor,
    write_tokenizer,
)
from nemo_mm.checkpoint.fused_experts import in_form
from nemo_mm.checkpoint.hf import TransformersReader, hf_tensors
from nemo_mm.checkpoint.manifest import EXPORT_FORMAT, EXPORT_MANIFEST
from nemo_mm.checkpoint.model_card import model_card
from nemo_mm.checkpoint.peft import peft_tensors, write_adapter
from nemo_mm.checkpoint.plain_weights import PlainReader
from nemo_mm.checkpoint.quantized_export import bitsandbytes_config, note_on_base
from nemo_mm.checkpoint.saved_model import SavedModel
from nemo_mm.checkpoint.vllm_adapter import VllmAdapter
from nemo_mm.checkpoint.weight_files import save_tensors
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import ModelSpec, part_of
from nemo_mm.errors import ConfigError, WeightsError, first_line
from nemo_mm.models.family import ModelFamily, family_of
from nemo_mm.models.weight_list import list_weights
from nemo_mm.utils.files import sync, write_json, write_text
from nemo_mm.utils.hub import ModelFiles

FILE_BYTES = 2 << 30
# The settings that shape a prompt, which the model's user would not know.
_DATA_SETTINGS = (
    "tool_format enable_thinking sep_image_conv_front image_max_pixels image_min_pixels "
    "video_max_pixels video_min_pixels num_frames video_fps video_maxlen splice_single_frame "
    "use_audio_in_video chat_template_kwargs"
)

Named = Iterator[tuple[str, Tensor]]


def export_model(
    saved: SavedModel, folder: Path, as_adapter: bool = False, dtype: str | None = None
) -> str:
    """Write the export, and return a note on how to load it.

    The folder appears whole or not at all.
    """
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(f"{folder} exists already. Choose a new or empty folder.")
    if as_adapter and not saved.processor.spec.lora:
        raise ConfigError("This model has no adapters. Export it without --adapter.")
    exporter = _Exporter(saved, dtype)
    partial = folder.resolve().with_name(f".{uuid.uuid4().hex[:8]}.partial")
    try:
        usage = (exporter.adapter if as_adapter else exporter.whole)(partial, folder.resolve())
        for path in partial.rglob("*"):
            sync(path)
        partial.replace(folder.resolve())
    except (OSError, SafetensorError) as error:
        raise WeightsError(f"Cannot write {folder}: {first_line(error)}.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return f"Wrote {folder}. {usage}"


class _Exporter:
    def __init__(self, saved: SavedModel, dtype: str | None) -> None:
        self._saved, self._weights, self._asked_dtype = saved, saved.weights, dtype
        original = saved.processor.spec
        self._shapes = list_weights(original, replace(saved.vocabulary, trained_ids=())).all()
        self._spec = replace(
            original, decoder=replace(original.decoder, vocab_size=saved.vocabulary.size)
        )
        self._lacking = unexportable(self._spec)
        # The base class renames nothing, which suits a model that only we can load.
        self._family = ModelFamily() if self._lacking else family_of(self._spec)
        self._names = self._family.weight_map(self._spec)
        self._tokenizer = exported_tokenizer(saved.processor, self._family)
        if (token := self._family.image_token) and not original.published:
            self._spec = replace(self._spec, marks=replace(original.marks, patch=token))
        norm = "decoder.final_layernorm.weight"
        if norm not in self._shapes:  # transformers' own module has its own names
            norm = next(key for key in self._shapes if key.endswith("weight"))
        stored = (
            saved.checkpoint.manifest["precision"]
            if saved.checkpoint
            else self._weights.read(norm, self._shapes[norm]).dtype
        )
        self._dtype = dtype or str(stored).removeprefix("torch.")

    def whole(self, folder: Path, final: Path, merges: bool = True) -> str:
        """Write a whole model into `folder`, which will become `final`. Return a note on it."""
        folder.mkdir(parents=True)
        spec, unused = self._with_unused_layers(
            replace(self._spec, lora=None, quantization_bit=None)
        )
        keys = [key for key in self._shapes if part_of(key) != "adapter"]
        tensors = hf_tensors(self._spec, ((key, self._tensor(key, merges)) for key in keys))
        tensors = in_form(tensors, spec.decoder, self._weights.expert_form())
        named = ((self._names.file_name(name), tensor) for name, tensor in chain(tensors, unused))
        write_weight_files(folder, chain(self._family.as_stored(spec, named), self._carried_over()))
        usage = f"It loads with nemo_mm only: transformers has no class for {self._lacking}."
        example = nemo_mm_example(final.name, spec)
        if not self._lacking:
            write_config(folder, spec, self._tokenizer, self._dtype, [*keys, *self._unused_names()])
            if spec.scores:
                usage = "It scores with nemo_mm only: transformers would leave out the reward head."
            else:
                loading, reader = (
                    self._loading(),
                    "AutoProcessor" if spec.tower else "AutoTokenizer",
                )
                usage = f"It loads with transformers' `{loading.auto_class}` and `{reader}`."
                example = transformers_example(final.name, spec, loading)
        role = "" if merges else "This is only the base of the adapter in the folder above. "
        self._describe(folder, spec, f"{role}{usage}\n\n{example}")
        return f"{usage} Its README.md has an example."

    def adapter(self, folder: Path, final: Path) -> str:
        """Write a PEFT adapter, and return a note on how to load it.

        Where no model of transformers has all other weights, one is written beside it.
        """
        if lacking := self._lacking or (self._spec.scores and "a reward head"):
            raise ConfigError(
                f"transformers has no class for {lacking}, so PEFT could not load the "
                "adapter. Export it merged."
            )
        keys = [key for key in self._shapes if part_of(key) == "adapter"]
        projector = []
        if source := self._base_model():
            projector = [
                key
                for key in self._shapes
                if part_of(key) == "projector" and not self._is_from(source, key)
            ]
        else:
            self.whole(folder / "base", final / "base", merges=False)
        base = source or ModelFiles(str(final / "base"))
        named = peft_tensors(self._spec, ((k, self._tensor(k, False)) for k in keys + projector))
        write_adapter(folder, self._spec, {self._names.module_name(n): t for n, t in named}, base)
        rounding = note_on_base(self._spec, self._shapes, self._names, is_written=not source)
        readable = source or ModelFiles(str(folder / "base"))
        serving = VllmAdapter(self._spec, readable, bool(projector), is_base_written=not source)
        self._describe_adapter(folder, final.name, source, rounding, serving)
        return (
            f"It loads with `PeftModel.from_pretrained` (pip install peft), on top of "
            f"{base.name}.{rounding} Take the "
            f"{'processor' if self._spec.tower else 'tokenizer'} from the adapter's folder, as the "
            f"example in its README.md does.\n{serving.note(base.name, str(final))}"
        )

    def _describe_adapter(
        self, folder: Path, name: str, base: ModelFiles | None, rounding: str, serving: VllmAdapter
    ) -> None:
        loading, base_name = replace(self._loading(), base="written"), f"{name}/base"
        if base:
            rounded = bitsandbytes_config(self._spec, self._shapes, self._names)
            loading = replace(loading, base="named", quantization=rounded)
            base_name = base.name if base.revision else Path(base.name).name
        paragraphs = (
            f"It is a LoRA adapter in PEFT's format.{rounding}",
            transformers_example(name, self._spec, loading),
            serving.note(base_name, name),
        )
        self._describe(folder, self._spec, "\n\n".join(paragraphs))

    def _loading(self) -> Loading:
        spec, with_pillow = self._spec, self._saved.config.model.data.resize_with == "pillow"
        return Loading(
            auto_class=self._family.loader_class(spec),
            dtype=self._dtype,
            resizes_with_pillow=bool(spec.tower and not spec.published and with_pillow),
            has_template=self._saved.processor.exports_template(),
            spare_rows=range(len(self._tokenizer), spec.decoder.vocab_size),
        )

    def _base_model(self) -> ModelFiles | None:
        original = self._saved.processor.spec
        rest = [key for key in self._shapes if part_of(key) not in ("adapter", "projector")]
        readers = {self._weights.reader(key) for key in rest}
        is_same = original.decoder == self._spec.decoder and not self._saved.vocabulary.trained_ids
        if (
            is_same
            and len(readers) == 1
            and isinstance(reader := readers.pop(), TransformersReader | PlainReader)
        ):
            return reader.origin.source
        return None

    def _is_from(self, base: ModelFiles, key: str) -> bool:
        reader = self._weights.reader(key)
        return reader is not None and reader.origin.source.name == base.name

    def _tensor(self, key: str, merges: bool) -> Tensor:
        tensor = self._weights.merged(key, self._shapes[key], adapters=merges)
        if tensor.is_floating_point() and (self._asked_dtype or not self._is_as_stored(key)):
            return tensor.to(getattr(torch, self._dtype))
        return tensor

    def _is_as_stored(self, key: str) -> bool:
        """Return whether a weight has come unchanged, with a type of its own, from its source."""
        if self._weights.is_changed(key):
            return False
        reader = self._weights.reader(key)
        return not (reader and reader.has_quantized_files)

    def _carried_over(self) -> Named:
        if self._spec.published and not self._lacking:
            asked = getattr(torch, self._asked_dtype or "", None)
            for name, tensor in self._weights.carried_over():
                yield self._names.respelt(name), tensor.to(asked or tensor.dtype, copy=True)

    def _tower_files(self) -> TransformersReader | None:
        if self._spec.published:
            return None
        key = next((key for key in self._shapes if part_of(key) == "tower"), None)
        reader = self._weights.reader(key) if key else None
        return reader if isinstance(reader, TransformersReader) else None

    def _unused_names(self) -> dict[str, str]:
        """Map our names to the stored ones, for a frozen tower's weights past the layer in use."""
        if not (reader := self._tower_files()):
            return {}
        prefix = reader.prefixes["tower"]
        stored_names = {
            f"tower.{name.removeprefix(prefix)}": name
            for name in reader.files.names()
            if name.startswith(prefix)
        }
        family = family_of(self._spec)
        return {
            key: name
            for key, name in stored_names.items()
            if family.is_unused(key) and key not in self._shapes
        }

    def _with_unused_layers(self, spec: ModelSpec) -> tuple[ModelSpec, Named]:
        """Return the spec to export, and the tower's weights past the layer in use.

        If no files of transformers hold those weights, the exported tower ends at that layer.
        """
        tower, reader = spec.tower, self._tower_files()
        if tower is None or spec.published:
            return spec, iter(())
        if reader:
            stored = ((key, reader.files.read(name)) for key, name in self._unused_names().items())
            asked = getattr(torch, self._asked_dtype or "", None)
            return spec, ((key, t.to(asked or t.dtype, copy=True)) for key, t in stored)
        spec, needed = family_of(spec).without_unused_layers(spec)
        return spec, ((key, t.to(getattr(torch, self._dtype))) for key, t in needed.items())

    def _describe(self, folder: Path, spec: ModelSpec, usage: str) -> None:
        saved, model = self._saved, self._saved.config.model
        settings = {
            # A score head is read by its objective. Any other model is used as a fine-tuned one.
            "objective": model.objective if spec.scores else ModelConfig().objective,
            "objective_options": model.objective_options if spec.scores else None,
            "reward": asdict(model.reward),
            "encoder_seq_length": model.encoder_seq_length,
            "tokenizer": {"additional_special_tokens": model.tokenizer.additional_special_tokens},
            "data": {name: getattr(model.data, name) for name in _DATA_SETTINGS.split()},
        }
        manifest = {
            "format": EXPORT_FORMAT,
            "architecture": asdict(spec.without_sources()),
            "template": asdict(saved.processor.template),
            "settings": settings,
        }
        write_json(folder / EXPORT_MANIFEST, manifest)
        write_tokenizer(folder, self._tokenizer)
        if not self._lacking:
            write_processor(folder, spec, self._tokenizer, saved.processor.stop_ids())
        step = saved.checkpoint.step if saved.checkpoint else None
        write_text(
            folder / "README.md",
            model_card(saved.config, saved.processor.spec, step, usage),
        )


def write_weight_files(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    files: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total = written = 0

    def flush() -> None:
        save_tensors(pending, folder / str(len(files)))
        files.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if pending and total + tensor.nbytes - written > FILE_BYTES:
            flush()
            written = total
        pending[name], total = tensor, total + tensor.nbytes
    flush()
    titles = [f"model-{at + 1:05d}-of-{len(files):05d}.safetensors" for at in range(len(files))]
    for at, title in enumerate(titles):
        (folder / str(at)).rename(folder / (title if files[1:] else "model.safetensors"))
    if files[1:]:
        places = {name: title for title, held in zip(titles, files, strict=True) for name in held}
        write_json(
            folder / "model.safetensors.index.json",
            {"metadata": {"total_size": total}, "weight_map": places},
        )
