"""The settings under `model.data`."""

import re
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from nemo_mm.config.typed import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Probability,
    ProbabilityBelowOne,
    Text,
)
from nemo_mm.errors import ConfigError
from nemo_mm.utils.addresses import check_address


@dataclass(kw_only=True)
class Columns:
    """The format and column names of a dataset's records. Null ones are detected from content."""

    formatting: str | None = None
    """The record format: `sharegpt` (or `llava`), `openai`, `alpaca`, `text`, or a registered
    converter."""
    ranking: bool | None = None
    """Whether records hold a chosen and a rejected answer."""
    messages: str | None = None
    """The column with the list of messages."""
    prompt: str | None = None
    """The column with the instruction, or with plain text."""
    query: str | None = None
    """The column with the input to the instruction."""
    response: str | None = None
    """The column with the answer."""
    history: str | None = None
    """The column with earlier [question, answer] pairs."""
    chosen: str | None = None
    """The column with the preferred answer."""
    rejected: str | None = None
    """The column with the rejected answer."""
    system: str | None = None
    """The column with the system text. To set the text itself, use `default_system`."""
    tools: str | None = None
    """The column with function schemas."""
    images: str | None = None
    """The column with images."""
    videos: str | None = None
    """The column with videos."""
    audios: str | None = None
    """The column with audio clips."""
    thought: str | None = None
    """The column with the reasoning before the last answer."""
    choices: str | None = None
    """The column with the options of a multiple-choice question. An answer that is a number counts
    them from 0."""
    kto_tag: str | None = None
    """The column that says whether the answer is desirable. Undesirable answers are left out,
    unless the objective is `kto`. Null looks for `kto_tag` and `label`."""
    role_tag: str | None = None
    """The key that holds a message's role."""
    content_tag: str | None = None
    """The key that holds a message's text."""
    user_tag: str | None = None
    """The role name of the user's messages."""
    assistant_tag: str | None = None
    """The role name of the model's messages."""
    observation_tag: str | None = None
    """The role name of a tool's result."""
    function_tag: str | None = None
    """The role name of a tool call."""
    system_tag: str | None = None
    """The role name of the system text."""


@dataclass(kw_only=True)
class SourceOptions(Columns):
    """The settings that each dataset may override for itself."""

    image_folder: str | list[str] | None = None
    """Where the images are: a folder, a tar, or shards (a list, `*` or `{00..09}`). Null is the
    data file's folder."""
    video_folder: str | list[str] | None = None
    """Where the videos are: a folder, a tar, or shards. Null is `image_folder`."""
    audio_folder: str | list[str] | None = None
    """Where the audio files are: a folder, a tar, or shards. Null is `image_folder`."""
    max_samples: PositiveInt | None = None
    """Read only this many records from the start of each training dataset."""
    encoding: str | None = None
    """The encoding of text data files. Null reads UTF-8, UTF-16 and UTF-32."""
    ignore_fields: list[str] | None = None
    """Fields of the records to ignore, under the names that `nemo-mm data check` prints. A pattern
    with `*` only silences the reports of unread fields."""


@dataclass(kw_only=True)
class DatasetConfig(SourceOptions):
    path: str = ""
    """A file, a folder of files, a saved dataset or `hf://NAME`."""
    name: str | None = None
    """The dataset's name in the logs, and in a `dataset_info.json`. Null is the file's stem."""
    subset: str | None = None
    """A hub dataset's configuration, a sub-folder, or entries of a `dataset_info.json`: `a,b`."""
    split: str | None = None
    """The split of a folder or hub dataset. Null is `train`, or `validation` for `val_dataset`."""


Datasets = str | DatasetConfig | list[str | DatasetConfig] | None


@dataclass(kw_only=True)
class DataConfig(SourceOptions):
    data_path: Datasets = None
    """The training data: a file, a folder or `hf://NAME`, or a list of them. An entry may also be a
    group with a `path` and settings of its own."""
    concat_sampling_probabilities: list[NonNegativeFloat] | None = None
    """A sampling weight for each dataset. Null concatenates the datasets."""
    val_dataset: Datasets = None
    """The validation datasets, in the same form as `data_path`."""
    val_rate: ProbabilityBelowOne | None = None
    """Without `val_dataset`: the share of the training samples to hold out."""
    valid_size: PositiveInt | None = None
    """The maximum number of validation samples. Without `val_dataset` and `val_rate`, this many
    training samples are held out."""
    val_max_samples: PositiveInt | None = None
    """Read only this many records from the start of each validation dataset."""
    packed_sequence: bool = False
    """Read the datasets as NeVA's stored packed sequences, which `nemo-mm data pack` writes.
    Ordinary training packs by itself, and does not need this."""
    streaming: bool | None = False
    """Fetch and tokenise the data a few files at a time while training goes on, and not all of it
    before step 1."""
    streaming_window: PositiveInt = 8
    """With `streaming`: how many of a dataset's files are shuffled together."""
    plugins: list[str] | None = None
    """Modules or `.py` files to import first. They register objectives, families and more."""
    pre_tokenization_hook: str | None = None
    """A function that maps a record to one, several or none: `module:function` or
    `file.py:function`."""

    conv_template: str | None = None
    """The chat template: a built-in name, a `.jinja` file, or `auto` for the tokenizer's own. Null
    takes the template of `model.mm_cfg.llm.model_type`, else that of the restored model, else
    `auto`."""
    chat_template_kwargs: dict[str, Any] | None = None
    """Variables for a Jinja chat template, such as `{reasoning_effort: low}`."""
    parse_special_tokens: bool = False
    """In plain texts, which get no template, read the tokenizer's special tokens as their ids. Set
    it for text that a chat template has already rendered."""
    default_system: Text | None = None
    """The system text of records without one. Null is the template's."""
    tool_format: Literal["default", "qwen", "mistral"] | None = None
    """How tools and calls are written. Null is the template's."""
    enable_thinking: bool | None = True
    """For reasoning models, true trains on the answers' reasoning and false removes it. Null leaves
    each answer as the record has it."""
    sep_image_conv_front: bool = False
    """Move the first turn's image placeholder to the front, followed by ` USER: `, as NeVA can."""
    train_on_prompt: bool = False
    """Train on questions too."""
    mask_history: bool = False
    """Train on the last answer only."""
    eod_mask_loss: bool = False
    """Do not train on the token after an EOS."""
    truncation: Literal["right", "proportional"] = "right"
    """How a sample that exceeds `model.encoder_seq_length` is shortened: `right` cuts its end, and
    `proportional` shortens questions and answers in proportion."""

    image_aspect_ratio: Literal["square", "pad", "keep"] | None = None
    """For LLaVA and models from parts, how an image is fitted to the vision tower: by the tower's
    own resizing (`square`, the default), padded to a square first (`pad`), or without any crop
    (`keep`)."""
    do_image_splitting: bool | Literal["auto"] | None = None
    """For SmolVLM and Idefics3: cut images into tiles, and format videos as SmolVLM2 does. `auto`
    does whatever the model was published or last trained with, and may be set for any family. Null
    is false, unless nemo_mm trained the model with tiles."""
    image_longest_edge: PositiveInt | None = None
    """With `do_image_splitting`: scale each image's long side to this many pixels before it is cut
    into tiles. The size of a tile gives a single tile. Null is the model's own value."""
    crop_to_patches: bool | None = None
    """Cut images into tiles as InternVL does. This also works for a model from parts. Null is the
    model's own value."""
    max_patches: PositiveInt | None = None
    """With `crop_to_patches`: the maximum number of tiles per image. Null is the model's own value,
    or else 12."""
    image_do_pan_and_scan: bool | None = None
    """For Gemma 3: add crops of an oblong image. Null is the processor's setting."""
    use_audio_in_video: bool | None = False
    """Give the audio encoder each video's sound, right after its frames."""
    resize_with: Literal["pillow", "torch"] = "pillow"
    """The library that resizes images. `torch` is quicker, and equals torchvision; a few values
    differ from Pillow's by 1 in 255."""
    image_max_pixels: PositiveInt | None = None
    """Shrink larger images to this many pixels (width x height). For Qwen, this limits an image's
    tokens."""
    image_min_pixels: PositiveInt | None = None
    """Enlarge smaller images to this many pixels."""
    video_max_pixels: PositiveInt | None = None
    """Shrink larger video frames to this many pixels."""
    video_min_pixels: PositiveInt | None = None
    """Enlarge smaller video frames to this many pixels. In Qwen3-VL and Qwen3.5, it counts all of a
    clip's frames together."""
    num_frames: PositiveInt | Literal[-1] | None = None
    """Frames per video; -1 takes all. Null samples at `video_fps`."""
    video_fps: PositiveFloat | Literal["auto"] = "auto"
    """Frames per second of video, when `num_frames` is null. `auto` takes the frames that the
    model's own video processor would, or else 2 a second."""
    video_maxlen: PositiveInt = 128
    """The maximum number of frames per video when sampling at `video_fps`."""
    splice_single_frame: Literal["first", "middle", "last"] | None = None
    """Take only this frame of each video."""
    norm_bbox: Literal["auto", "norm1000", "norm1", "pixels"] = "auto"
    """How grounding boxes are written: from 0 to 1000, from 0 to 1, or in the tower's pixels.
    `auto` is `pixels` for Qwen2.5-VL, and else `norm1000`."""
    num_time_tokens: PositiveInt = 100
    """The number of LITA's time tokens, which divide a clip evenly."""
    video_reader: Literal["pyav", "decord"] = "pyav"
    """The video decoder. decord misreads trimmed and cut-off clips, and needs the `decord`
    extra."""

    skip_bad_records: NonNegativeInt = 0
    """How many bad records and broken files to skip before the run stops."""
    max_dropped_share: Probability = 0.05
    """The share of records that may be dropped before the run stops. A record is dropped if it has
    no token to train on, or if the length limit would cut through its media."""
    packing: bool | None = True
    """Pack samples into micro-batches of up to `model.micro_batch_tokens`. If false, each
    micro-batch has `model.micro_batch_size` samples."""
    share_starts: bool = True
    """Prefix sharing: compute only once a prefix that samples of a micro-batch have in common, such
    as a system text or an image."""
    feature_cache_gib: NonNegativeFloat = 0.0
    """Cache a frozen vision tower's output in `cache_dir`, up to this many GiB, so that later
    epochs and runs skip the tower. 0 turns the cache off."""
    dataloader_type: Literal["cyclic", "single"] = "cyclic"
    """`cyclic` shuffles each epoch, and `single` reads in order."""
    num_workers: NonNegativeInt = 8
    """The processes per rank that load and decode media. A rank starts no more than its share of
    the CPUs."""
    preprocessing_num_workers: PositiveInt | None = None
    """The processes that tokenise the data. Null is one per CPU, up to 16."""
    preprocessing_batch_size: PositiveInt = 1000
    """The records in one task of those processes. The knapsack algorithm of `nemo-mm data pack`
    also packs this many at a time."""
    cache_dir: str | None = None
    """The cache folder. Null is $NEMO_MM_CACHE, else `~/.cache/nemo_mm`."""
    overwrite_cache: bool = False
    """Tokenise the data again, even if the cache holds it."""

    def __post_init__(self) -> None:
        self._check_addresses()
        if self.train_on_prompt and self.mask_history:
            raise ConfigError(
                "model.data.train_on_prompt and model.data.mask_history contradict each other. "
                "Turn one of them off."
            )
        weights = self.concat_sampling_probabilities
        count = len(self.training_sets())
        if weights is not None and (len(weights) != count or not sum(weights)):
            raise ConfigError(
                f"model.data.concat_sampling_probabilities={weights} must hold one weight for "
                f"each of the {count} datasets in model.data.data_path, not all of them 0."
            )

    def _check_addresses(self) -> None:
        for key in ("data_path", "val_dataset"):
            # A password may hold a comma, at which the text is split.
            check_address(getattr(self, key), f"model.data.{key}")
            for entry in _entries(getattr(self, key)):
                check_address(entry.path, f"model.data.{key}")
                _check_media_addresses(entry)
        _check_media_addresses(self)

    def training_sets(self) -> list[DatasetConfig]:
        return [self._inherit(entry, self.max_samples) for entry in _entries(self.data_path)]

    def validation_sets(self) -> list[DatasetConfig]:
        return [self._inherit(entry, self.val_max_samples) for entry in _entries(self.val_dataset)]

    def ignoring(self, names: list[str]) -> "DataConfig":
        """Return these settings with more `ignore_fields` for every dataset."""

        def extended(entries: list[DatasetConfig]) -> list[str | DatasetConfig]:
            return [replace(e, ignore_fields=[*(e.ignore_fields or ()), *names]) for e in entries]

        validation = extended(self.validation_sets()) or None
        return replace(self, data_path=extended(self.training_sets()), val_dataset=validation)

    def _inherit(self, entry: DatasetConfig, max_samples: int | None) -> DatasetConfig:
        shared = {option.name: getattr(self, option.name) for option in fields(SourceOptions)}
        shared["max_samples"] = max_samples
        return replace(entry, **{k: v for k, v in shared.items() if getattr(entry, k) is None})


def _check_media_addresses(options: SourceOptions) -> None:
    for key in ("image_folder", "video_folder", "audio_folder"):
        setting = getattr(options, key)
        for location in setting if isinstance(setting, list) else [setting]:
            check_address(location, f"model.data.{key}")


_COMMA_OUTSIDE_BRACES = re.compile(r",(?![^{]*\})")


def _entries(datasets: Datasets) -> list[DatasetConfig]:
    if isinstance(datasets, str):
        paths = _COMMA_OUTSIDE_BRACES.split(datasets)
        return [DatasetConfig(path=path.strip()) for path in paths if path.strip()]
    listed = [datasets] if isinstance(datasets, DatasetConfig) else datasets or []
    entries = [DatasetConfig(path=item) if isinstance(item, str) else item for item in listed]
    if not all(entry.path for entry in entries):
        raise ConfigError("Each dataset in model.data.data_path and val_dataset needs a `path`.")
    return entries
