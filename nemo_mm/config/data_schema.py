"""The settings under `model.data`."""

from dataclasses import dataclass, fields, replace
from typing import Literal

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


@dataclass(kw_only=True)
class Columns:
    """Where a record keeps what. Null is recognised from the content."""

    formatting: str | None = None
    """`sharegpt` (or `llava`), `openai`, `alpaca`, `text`, or a registered converter."""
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
    """The column with the other answer."""
    system: str | None = None
    """The column with the system text."""
    tools: str | None = None
    """The column with function schemas."""
    images: str | None = None
    """The column with images."""
    videos: str | None = None
    """The column with videos."""
    audios: str | None = None
    """The column with sounds."""
    role_tag: str | None = None
    """A message's key for its speaker."""
    content_tag: str | None = None
    """A message's key for its text."""
    user_tag: str | None = None
    """The speaker's name for the user."""
    assistant_tag: str | None = None
    """The speaker's name for the model."""
    observation_tag: str | None = None
    """The speaker's name for a tool's result."""
    function_tag: str | None = None
    """The speaker's name for a call of a tool."""
    system_tag: str | None = None
    """The speaker's name for the system text."""


@dataclass(kw_only=True)
class SourceOptions(Columns):
    """What each dataset may set for itself."""

    image_folder: str | list[str] | None = None
    """A folder, a tar, or shards (a list, `*` or `{00..09}`). Null is the data file's folder."""
    video_folder: str | list[str] | None = None
    """The same for videos. Null is `image_folder`."""
    audio_folder: str | list[str] | None = None
    """The same for sounds. Null is `image_folder`."""
    max_samples: PositiveInt | None = None
    """Read only the first records of each training dataset."""
    encoding: str | None = None
    """Of text files. Null reads UTF-8, UTF-16 and UTF-32."""


@dataclass(kw_only=True)
class DatasetConfig(SourceOptions):
    path: str = ""
    """A file, a folder of files, a saved dataset or `hf://NAME`."""
    name: str | None = None
    """Its name in the logs. Null is the file's stem."""
    subset: str | None = None
    """The configuration of a hub dataset."""
    split: str | None = None
    """The split of a saved or hub dataset. Null is `train`, or `validation` for `val_dataset`."""


Datasets = str | DatasetConfig | list[str | DatasetConfig] | None


@dataclass(kw_only=True)
class DataConfig(SourceOptions):
    data_path: Datasets = None
    """One or more datasets: paths, or groups with a `path` and settings of their own."""
    concat_sampling_probabilities: list[NonNegativeFloat] | None = None
    """A weight per dataset. Null concatenates them."""
    val_dataset: Datasets = None
    """Validation data, in the same form."""
    val_rate: ProbabilityBelowOne | None = None
    """Without `val_dataset`: the share of the training samples to hold out."""
    valid_size: PositiveInt | None = None
    """Most validation samples. Alone, it holds out this many."""
    val_max_samples: PositiveInt | None = None
    """Read only the first records of each validation dataset."""
    packed_sequence: bool = False
    """Whether the paths are prefixes of stored packs."""
    plugins: list[str] | None = None
    """Modules or `.py` files to import first. They register objectives, families and more."""
    pre_tokenization_hook: str | None = None
    """`module:function` or `file.py:function`; maps a record to one, several or none."""

    conv_template: str | None = None
    """Null follows `model_type`, then a restored model; else it is `auto`, the tokenizer's own."""
    default_system: Text | None = None
    """The system text of records without one. Null is the template's."""
    tool_format: Literal["default", "qwen", "mistral"] | None = None
    """How tools and calls are written. Null is the template's."""
    enable_thinking: bool | None = True
    """For reasoning templates: keep thoughts (true), remove them (false) or leave as found."""
    sep_image_conv_front: bool = False
    """Move the first turn's placeholder to the front, followed by ` USER: `."""
    train_on_prompt: bool = False
    """Train on questions too."""
    mask_history: bool = False
    """Train on the last answer only."""
    eod_mask_loss: bool = False
    """Do not train on the token after an EOS."""
    truncation: Literal["right", "proportional"] = "right"
    """Cut the end of a long sample, or shorten questions and answers in proportion."""

    image_aspect_ratio: Literal["square", "pad", "keep"] | None = None
    """The tower's own resizing (the default), padding to a square first, or no crop at all."""
    resize_with: Literal["pillow", "torch"] = "pillow"
    """`torch` is quicker, and equals torchvision; a few values differ from Pillow's by 1 in 255."""
    image_max_pixels: PositiveInt | None = None
    """Shrink larger images to this area first."""
    image_min_pixels: PositiveInt | None = None
    """Enlarge smaller images to this area first."""
    video_max_pixels: PositiveInt | None = None
    """Shrink larger frames to this area first."""
    video_min_pixels: PositiveInt | None = None
    """Enlarge smaller frames to this area first."""
    num_frames: PositiveInt | Literal[-1] | None = None
    """Frames per video; -1 takes all. Null samples at `video_fps`."""
    video_fps: PositiveFloat = 2.0
    """Frames per second of video, when `num_frames` is null."""
    video_maxlen: PositiveInt = 128
    """Most frames when sampling by rate."""
    splice_single_frame: Literal["first", "middle", "last"] | None = None
    """Take only this frame."""
    num_time_tokens: PositiveInt = 100
    """LITA's time tokens, which divide a clip evenly."""
    video_reader: Literal["pyav", "decord"] = "pyav"
    """decord misreads trimmed and cut-off clips, and needs the `decord` extra."""

    skip_bad_records: NonNegativeInt = 0
    """How many bad records and broken files to pass over before the run stops."""
    max_dropped_share: Probability = 0.05
    """The share of records that may be left out for having nothing to train, or for cut media."""
    packing: bool | None = True
    """Fill micro-batches by tokens. False takes `micro_batch_size` samples each."""
    share_starts: bool = True
    """Compute once what samples of a micro-batch begin with, such as a system text or an image."""
    feature_cache_gib: NonNegativeFloat = 0.0
    """Keep a frozen tower's output in `cache_dir`, up to this size. 0 keeps none."""
    dataloader_type: Literal["cyclic", "single"] = "cyclic"
    """Shuffle each epoch, or read in order."""
    num_workers: NonNegativeInt = 8
    """Processes per rank that decode media ahead of the step, within the rank's share of CPUs."""
    preprocessing_num_workers: PositiveInt | None = None
    """Processes that tokenise. Null is one per CPU, up to 16."""
    preprocessing_batch_size: PositiveInt = 1000
    """Records per piece of work, and per group of the knapsack."""
    cache_dir: str | None = None
    """Null is $NEMO_MM_CACHE, else `~/.cache/nemo_mm`."""
    overwrite_cache: bool = False
    """Rebuild the index."""

    def __post_init__(self) -> None:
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

    def training_sets(self) -> list[DatasetConfig]:
        return [self._inherit(entry, self.max_samples) for entry in _entries(self.data_path)]

    def validation_sets(self) -> list[DatasetConfig]:
        return [self._inherit(entry, self.val_max_samples) for entry in _entries(self.val_dataset)]

    def _inherit(self, entry: DatasetConfig, max_samples: int | None) -> DatasetConfig:
        shared = {option.name: getattr(self, option.name) for option in fields(SourceOptions)}
        shared["max_samples"] = max_samples
        return replace(entry, **{k: v for k, v in shared.items() if getattr(entry, k) is None})


def _entries(datasets: Datasets) -> list[DatasetConfig]:
    if isinstance(datasets, str):
        return [DatasetConfig(path=path.strip()) for path in datasets.split(",") if path.strip()]
    listed = [datasets] if isinstance(datasets, DatasetConfig) else datasets or []
    entries = [DatasetConfig(path=item) if isinstance(item, str) else item for item in listed]
    if not all(entry.path for entry in entries):
        raise ConfigError("Each dataset in model.data.data_path and val_dataset needs a `path`.")
    return entries
