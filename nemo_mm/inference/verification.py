"""Run `nemo-mm verify`: the same few chats through our model and through transformers'."""

import gc
import logging
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from nemo_mm.checkpoint.export_description import unexportable
from nemo_mm.checkpoint.manifest import is_run
from nemo_mm.config.data_schema import SourceOptions
from nemo_mm.config.model_spec import ModelSpec
from nemo_mm.data.batches.micro_batch import collate
from nemo_mm.data.conversation import PLACEHOLDERS, Conversation, Message
from nemo_mm.data.processor import Processor
from nemo_mm.data.read_stats import ReadStats
from nemo_mm.data.sample import IGNORE_INDEX, MediaItem, Pixels, Sample
from nemo_mm.data.text.render import text_of
from nemo_mm.data.text.templates import BOS, EOS
from nemo_mm.errors import ConfigError, DataError, first_line
from nemo_mm.inference.trained_model import TrainedModel
from nemo_mm.models.family import family_of
from nemo_mm.models.published.processor import video_metadata

log = logging.getLogger(__name__)
_QUESTION, _ANSWER = "What is shown here?", "Patches of many colours, side by side."
_DEFAULTS = ("trainer.precision=32", "model.data.do_image_splitting=auto")
_PIXEL_TOLERANCE = 1e-4
# The error of the logits, relative to their spread. A wrong position or mask gives far more.
_EXACT_TOLERANCE, _HALF_TOLERANCE = 1e-3, 5e-2


class Check(NamedTuple):
    sample: str
    subject: str
    """`ids`, `pixels` or `logits`."""
    passed: bool
    finding: str


@dataclass(frozen=True)
class _Ours:
    """This holds what our side made of one chat, so that our model can be freed."""

    title: str
    text: str
    """The chat as our template writes it, with the placeholders that a processor expands."""
    sample: Sample
    frames: list[list[Image.Image]]
    pixels: list[Pixels]
    logits: Tensor
    """[targets, vocabulary], on the host."""


def verify(location: str, images: Sequence[Path], overrides: Sequence[str]) -> Iterator[Check]:
    """Yield each comparison as it is made. Only one of the two models is in memory at a time."""
    if is_run(location):
        raise ConfigError(f"{location} is a run. Verify what `nemo-mm export` makes of it.")
    # By default, cuDNN would round a tower's first convolution to TF32.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        with TrainedModel(location, [*_DEFAULTS, *overrides]) as model:
            spec = model.processor.spec
            if lacking := "adapters" if spec.lora else unexportable(spec):
                raise ConfigError(f"{location} has {lacking}, which plain transformers cannot run.")
            with tempfile.TemporaryDirectory() as folder:
                chats = _chats(model.processor.media.kinds, spec, images, Path(folder))
                results = list(_run_all(model, chats))
        with_pillow = not spec.published and model.config.model.data.resize_with == "pillow"
        device, dtype, end = model.device, model.dtype, model.processor.tokenizer.eos_id
        del model
        gc.collect()
        theirs = _Theirs(location, spec, with_pillow, device, dtype)
        for ours in results:
            yield from theirs.compare(ours, end)


def _chats(
    kinds: Sequence[str], spec: ModelSpec, images: Sequence[Path], folder: Path
) -> dict[str, Conversation]:
    """Return chats by their titles. Oblong images tell rows from columns."""

    def drawn(number: int, size: tuple[int, int]) -> str:
        colours = np.random.default_rng(number).integers(0, 256, (5, 7, 3), np.uint8)
        Image.fromarray(colours).resize(size).save(folder / f"{number}.png")
        return str(folder / f"{number}.png")

    def chat(kind: str = "image", media: Sequence[Any] = ()) -> Conversation:
        parts = (*[PLACEHOLDERS[kind]] * len(media), _QUESTION)
        question = Message("user", "\n".join(parts), parts=parts if media else ())
        given: dict[str, Any] = {f"{kind}s": list(media)}
        return Conversation(prompt=[question], response=[Message("assistant", _ANSWER)], **given)

    chats = {"text": chat()}
    if "image" in kinds:
        wide, tall = drawn(0, (500, 180)), drawn(1, (130, 400))
        chats |= {"an image": chat("image", [wide]), "two images": chat("image", [tall, wide])}
        chats |= {path.name: chat("image", [str(path.resolve())]) for path in images}
    if "video" in kinds and spec.published:  # transformers' LLaVA takes none
        chats["a video"] = chat("video", [[drawn(at, (160, 96)) for at in range(2, 7)]])
    return chats


def _run_all(model: TrainedModel, chats: dict[str, Conversation]) -> Iterator[_Ours]:
    for title, chat in chats.items():
        try:
            yield _run_ours(model, title, chat)
        except DataError as error:
            if not chat.videos:
                raise
            # A model for images often comes with a video processor of default settings.
            log.warning("Video is not compared, and training would refuse it: %s.", error)


def _run_ours(model: TrainedModel, title: str, chat: Conversation) -> _Ours:
    processor = model.processor
    library = processor.library(SourceOptions(), Path())
    (chat,) = processor.adapt(chat, ReadStats())
    sample = processor.sample(chat, library.describe_all(chat.media()))
    pixels = [library.load(item) for item in sample.media]
    logits = model.logits(replace(collate([(0, sample)], alignment=1), pixels=pixels))
    frames = [library.frames(item) for item in sample.media]
    text = _unexpanded(processor, chat) if sample.media else ""
    return _Ours(title, text, sample, frames, pixels, logits.float().cpu())


def _unexpanded(processor: Processor, chat: Conversation) -> str:
    tokenizer, text = processor.tokenizer.pretrained, text_of(processor.render(chat, []))
    theirs = {PLACEHOLDERS[kind]: spelt for kind, spelt in processor.media.spellings.items()}
    for ours, spelt in (theirs | {BOS: tokenizer.bos_token, EOS: tokenizer.eos_token}).items():
        text = text.replace(ours, spelt or "")
    return text


class _Theirs:
    def __init__(
        self,
        location: str,
        spec: ModelSpec,
        with_pillow: bool,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        import transformers

        loader = getattr(transformers, family_of(spec).loader_class(spec))
        self._model = loader.from_pretrained(location, dtype=dtype).to(device).eval()
        reader: Any = transformers.AutoProcessor if spec.tower else transformers.AutoTokenizer
        backend = {"backend": "pil"} if with_pillow and spec.tower else {}
        self._processor, self._spec = reader.from_pretrained(location, **backend), spec
        videos = spec.published.processor.get("video_processor", {}) if spec.published else {}
        if "height" in (size := videos.get("size") or {}):
            # InternVL 3.5's files state a size for frames with which transformers' own model fails.
            self._processor.video_processor.size = transformers.image_utils.SizeDict(**size)
        self._tolerance = _EXACT_TOLERANCE if dtype == torch.float32 else _HALF_TOLERANCE

    def compare(self, ours: _Ours, end: int) -> Iterator[Check]:
        tokens, inputs = ours.sample.tokens.tolist(), self._inputs(ours)
        if inputs is None:  # without a chat template, no text is the right one
            inputs = self._given_our_ids(ours.sample)
        else:
            theirs = inputs["input_ids"][0].tolist()
            # We end an answer that the template leaves open, or the model would never stop.
            last = int(np.flatnonzero(ours.sample.labels != IGNORE_INDEX)[-1])
            without_end = tokens[:last] + tokens[last + (tokens[last] == end) :]
            is_same = theirs in (tokens, without_end)
            yield Check(ours.title, "ids", is_same, self._describe_ids(tokens, theirs, is_same))
            if not is_same:
                return
        if ours.pixels:
            yield Check(ours.title, "pixels", *self._compare_pixels(ours, inputs))
        yield Check(ours.title, "logits", *self._compare_logits(ours, inputs))

    def _inputs(self, ours: _Ours) -> dict[str, Any] | None:
        processor, media = self._processor, ours.sample.media
        if not processor.chat_template and not media:
            return None

        def content(text: str, items: Sequence[MediaItem] = ()) -> Any:
            parts = [*({"type": item.kind} for item in items), {"type": "text", "text": text}]
            return parts if self._spec.tower else text

        chat = [
            {"role": "user", "content": content(_QUESTION, media)},
            {"role": "assistant", "content": content(_ANSWER)},
        ]
        has_template = bool(processor.chat_template)
        text = processor.apply_chat_template(chat, tokenize=False) if has_template else ours.text
        options: dict[str, Any] = {"add_special_tokens": False}
        if media and media[0].times:
            metadata = [video_metadata(media[0].times)]
            options |= {
                "videos": [ours.frames],
                "video_metadata": metadata,
                "do_sample_frames": False,
            }
        elif media:
            options["images"] = [[frames[0] for frames in ours.frames]]
        if self._spec.tower and has_template:
            # As in a processor's own `apply_chat_template`, the tokenizer adds a missing start.
            start = processor.tokenizer.bos_token
            options["add_special_tokens"] = not (start and text.startswith(start))
        try:
            return dict(processor(text=[text], return_tensors="pt", **options))
        except ValueError as error:
            raise ConfigError(
                f"transformers' own processor fails on {ours.title}: {first_line(error)}. Check "
                "that the model's chat template writes that kind of media."
            ) from error

    def _given_our_ids(self, sample: Sample) -> dict[str, Any]:
        tokens = torch.tensor(sample.tokens, dtype=torch.long)[None]
        if not self._model.config.is_encoder_decoder:
            return {"input_ids": tokens}
        return {
            "input_ids": tokens[:, : -sample.target_count],
            "labels": tokens[:, -sample.target_count :],
        }

    def _describe_ids(self, ours: list[int], theirs: list[int], is_same: bool) -> str:
        if is_same:
            return f"all {len(theirs):,} are equal"
        pairs = enumerate(zip(ours, theirs, strict=False))
        at = next((at for at, (a, b) in pairs if a != b), min(len(ours), len(theirs)))
        found, expected = (self._processor.decode(ids[at : at + 6]) for ids in (ours, theirs))
        return f"from token {at} on, we have {found!r} and transformers {expected!r}"

    def _compare_pixels(self, ours: _Ours, inputs: dict[str, Any]) -> tuple[bool, str]:
        found = _values([array for pixels in ours.pixels for array in self._normalised(pixels)])
        expected = _values(_pixel_arrays(inputs))
        if len(found) != len(expected):
            return False, f"we have {len(found):,} values and transformers {len(expected):,}"
        error = np.abs(found - expected).max()
        return bool(error <= _PIXEL_TOLERANCE), f"they differ by at most {error:.1e}"

    def _normalised(self, pixels: Pixels) -> list[NDArray[Any]]:
        """Return an item's pixels as the tower sees them. As bytes, they are channels last."""
        if isinstance(pixels, dict):
            return _pixel_arrays(pixels)
        tower = self._spec.tower
        assert tower is not None
        return [((pixels / 255 - tower.mean) / tower.std).transpose(0, 3, 1, 2)]

    @torch.no_grad()
    def _compare_logits(self, ours: _Ours, inputs: dict[str, Any]) -> tuple[bool, str]:
        model = self._model
        tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
        logits = model(**{name: value.to(model.device) for name, value in tensors.items()}).logits[
            0
        ]
        if not model.config.is_encoder_decoder:
            logits = logits[np.flatnonzero(ours.sample.labels[1:] != IGNORE_INDEX).tolist()]
        expected = logits.float().cpu()
        difference = ours.logits[:, : expected.shape[1]] - expected
        error = (difference.norm() / (expected - expected.mean(1, keepdim=True)).norm()).item()
        return error <= self._tolerance, f"relative error {error:.1e} (limit {self._tolerance:.0e})"


def _pixel_arrays(outputs: dict[str, Any]) -> list[NDArray[Any]]:
    return [np.asarray(value) for name, value in outputs.items() if name.startswith("pixel_values")]


def _values(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Join the values, without the zeros with which a processor pads one image to another."""
    joined = np.concatenate([array.ravel() for array in arrays])
    return joined[np.abs(joined) > 1e-6]
