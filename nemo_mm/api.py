"""Train and use models from a script or a notebook. Each call leaves the process as it was."""

import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from nemo_mm.config import Config, load_config
from nemo_mm.config.data_schema import DatasetConfig
from nemo_mm.config.typed import build, check_attributes
from nemo_mm.data.sources.memory import as_media_reference, store_records
from nemo_mm.engine.process_state import release_training_resources, restoring_process_state
from nemo_mm.errors import ConfigError
from nemo_mm.inference.answering import Answerer
from nemo_mm.inference.generation import Sampling
from nemo_mm.inference.prompts import Question
from nemo_mm.inference.trained_model import TrainedModel
from nemo_mm.rewards.names import handed_over
from nemo_mm.training.callback import Callback
from nemo_mm.training.launcher import ranks_to_start
from nemo_mm.training.run import train_rank
from nemo_mm.training.spawn import train_in_new_ranks
from nemo_mm.training.status import RunStatus
from nemo_mm.utils.console import DEBUG, log_to_console, quoted
from nemo_mm.utils.files import cache_folder, read_metrics, using_caches
from nemo_mm.utils.patching import Patches
from nemo_mm.utils.plugins import load_plugins, plugin_scope

Media = Any
"""A path, bytes or a PIL image, or a list of those."""


@dataclass(frozen=True)
class Run:
    """A run that has finished or stopped."""

    folder: Path
    metrics: list[dict[str, Any]] = field(repr=False)
    """The lines of `metrics.jsonl`, those from before a resume too."""
    step: int
    stop_reason: str | None
    """Why it stopped before its last step, such as a signal or `early stopping`; else None."""


def train(
    config: Config | Sequence[str],
    *,
    data: Any = None,
    val_data: Any = None,
    callbacks: Sequence[Callback] = (),
    reward_funcs: Any = (),
) -> Run:
    """Train a model, or go on with a run, as `nemo-mm train` does.

    Args:
        config: The command line's words, such as `["+conf=demo", "trainer.max_steps=3"]`, or a
            `Config`.
        data: A list of records or a `datasets.Dataset`, in the place of `model.data.data_path`.
        val_data: The same, in the place of `model.data.val_dataset`.
        callbacks: Where this call starts ranks, each rank gets a copy of them.
        reward_funcs: A reward function, or a list of functions and names, in the place of
            `model.grpo.reward_funcs`.
    """
    callbacks = list(callbacks)
    if strays := [callback for callback in callbacks if not isinstance(callback, Callback)]:
        raise ConfigError(
            f"`callbacks` takes instances of nemo_mm.Callback, not {quoted(strays[0])}."
        )
    rewards = reward_funcs if isinstance(reward_funcs, list | tuple) else [reward_funcs]
    with _borrowed_process(), handed_over(rewards) as entries:
        settings = _with_rewards(_checked(config), entries)
        folder = settings.exp_manager.run_folder.resolve()
        with RunStatus(folder).recording_failure():
            settings = _with_records(settings, data, val_data)
            load_plugins(settings.model.data.plugins)
            count = ranks_to_start(settings)
        try:
            if count:
                ending = train_in_new_ranks(settings, callbacks, count)
            else:
                ending = train_rank(settings, callbacks)
        finally:
            release_training_resources()
    return Run(folder, read_metrics(folder / "metrics.jsonl"), *ending)


def load(
    run: str | Path, overrides: Sequence[str] = (), *, checkpoint: str | int = "last"
) -> "Model":
    """Load a run, a checkpoint, an export, or any model that a run can start from.

    Args:
        run: Its folder, or its name on the hub.
        overrides: Settings such as `["trainer.accelerator=cpu"]`.
        checkpoint: Which of a run's checkpoints: `"best"`, `"last"` or a step.
    """
    return Model(run, overrides, checkpoint=checkpoint)


class Model:
    """A whole model in this process. Its memory is freed when nothing refers to it any more."""

    def __init__(
        self, run: str | Path, overrides: Sequence[str] = (), *, checkpoint: str | int = "last"
    ) -> None:
        with _borrowed_process():
            self._model = TrainedModel(run, _words(overrides), checkpoint)

    def generate(
        self,
        prompt: str,
        *,
        images: Media = (),
        videos: Media = (),
        audios: Media = (),
        system: str = "",
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        repetition_penalty: float = 1.0,
        stop: Sequence[str] = (),
        seed: int = 0,
    ) -> str:
        """Answer a question. Media go before it, unless it has placeholders such as `<image>`."""
        sampling = Sampling(
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            repetition_penalty=repetition_penalty,
            stop=[stop] if isinstance(stop, str) else stop,
            seed=seed,
        )
        question = _question(prompt=prompt, system=system, image=images, video=videos, audio=audios)
        with _borrowed_process(), self._model.require(scores=False) as model:
            (record,) = Answerer(model, ".", batch_size=1).answer([question], sampling)
        return record["response"]

    def score(
        self,
        prompt: str,
        response: str = "",
        *,
        images: Media = (),
        videos: Media = (),
        audios: Media = (),
        system: str = "",
    ) -> dict[str, float]:
        """Return a reward model's `reward` for an answer or a video, and that of each dimension."""
        texts = {"prompt": prompt, "response": response, "system": system}
        question = _question(**texts, image=images, video=videos, audio=audios)
        with _borrowed_process(), self._model.require(scores=True) as model:
            (record,) = Answerer(model, ".", batch_size=1).score([question])
        return {name: value for name, value in record.items() if name not in question.record}


@contextmanager
def _borrowed_process() -> Iterator[None]:
    with restoring_process_state(), plugin_scope(), using_caches(), Patches() as patches:
        if not logging.getLogger("nemo_mm").handlers:  # else the user has set up the log
            log_to_console(patches)
        if DEBUG not in os.environ:
            warnings.filterwarnings("ignore", module=r"(megatron|torch|nemo_mm|importlib)\b")
        yield


def _words(overrides: Sequence[str]) -> list[str]:
    if not isinstance(overrides, list | tuple) or not all(
        isinstance(word, str) for word in overrides
    ):
        raise ConfigError(
            f'Settings are a list of words, such as ["+conf=demo", "trainer.max_steps=3"], not '
            f"{quoted(overrides)}."
        )
    return list(overrides)


def _checked(config: Config | Sequence[str]) -> Config:
    """Return a checked copy, since a `Config` may have been changed after it was made."""
    if not isinstance(config, Config):
        return load_config(_words(config))
    check_attributes(config)
    return build(Config, asdict(config))


def _with_rewards(config: Config, entries: list[str]) -> Config:
    if not entries:
        return config
    if not config.model.reads_prompts:
        raise ConfigError("`reward_funcs` needs model.objective=grpo.")
    grpo = replace(config.model.grpo, reward_funcs=entries)
    return replace(config, model=replace(config.model, grpo=grpo))


def _with_records(config: Config, training: Any, validation: Any) -> Config:
    data = config.model.data

    def stored(records: Any, name: str) -> DatasetConfig:
        path = store_records(records, name, cache_folder(data.cache_dir))
        # Media are named from the working directory, and not from the file in the cache.
        return DatasetConfig(path=str(path), image_folder=data.image_folder or str(Path.cwd()))

    if training is not None:
        data = replace(data, data_path=stored(training, "data"), concat_sampling_probabilities=None)
    if validation is not None:
        data = replace(data, val_dataset=stored(validation, "val_data"))
    return replace(config, model=replace(config.model, data=data))


def _question(**fields: Any) -> Question:
    def plain(value: Any) -> Any:
        return (
            list(map(plain, value))
            if isinstance(value, list | tuple)
            else as_media_reference(value)
        )

    return Question("The question", {name: plain(value) for name, value in fields.items()})
