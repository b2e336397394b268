"""Evaluate a saved model, perhaps beside its base model, and sum the results up."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from nemo_mm.checkpoint.manifest import run_of
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.data.remote.revisions import keeping_revisions
from nemo_mm.data.verdict import enforce_limits
from nemo_mm.errors import ConfigError, DataError
from nemo_mm.evaluation.cases import read_cases, with_shuffled_media
from nemo_mm.evaluation.evaluator import Evaluator, Result, mean_scores
from nemo_mm.evaluation.metrics import BUILT_IN
from nemo_mm.evaluation.scoring import RUNS_REWARD, Metric, find_metrics
from nemo_mm.inference.generation import Sampling
from nemo_mm.inference.trained_model import TrainedModel
from nemo_mm.utils.console import counted

log = logging.getLogger(__name__)
_ALWAYS = "exact_match"


@dataclass(frozen=True)
class Report:
    results: list[Result]
    base: list[Result] | None
    """The base model's results for the same records, if they were asked for."""
    step: int | None
    is_shuffled: bool

    @property
    def title(self) -> str:
        shuffled = " with shuffled media" if self.is_shuffled else ""
        return counted(len(self.results), "record") + shuffled

    @property
    def label(self) -> str:
        """Return what to call the model that was evaluated."""
        return "model" if self.step is None else f"step {self.step}"

    def summary(self) -> dict[str, Any]:
        """Return the number of records, the mean loss per trained token and each metric's mean."""
        summary: dict[str, Any] = {"records": len(self.results), **_means(self.results)}
        summary[_ALWAYS] = summary[_ALWAYS] or 0.0  # scripts get a number for plain texts too
        if self.step is not None:
            summary["step"] = self.step
        return summary | ({"base": _means(self.base)} if self.base else {})

    def table(self) -> list[list[str]]:
        """Return a heading, and a row for each metric and for the loss."""
        own, base = _means(self.results), _means(self.base or [])
        rows = [["", "base", self.label, "change"] if self.base else ["", self.label]]
        for name, value in own.items():
            if self.base and value is not None and (before := base[name]) is not None:
                change = show(name, value - before, "+").replace("%", " points")
                rows.append([name, show(name, before), show(name, value), change])
            elif value is not None and not self.base:
                rows.append([name, show(name, value)])
        return rows

    def lines(self) -> Iterator[dict[str, Any]]:
        for at, result in enumerate(self.results):
            case = result.case
            about = {"file": case.reader.file.name, "index": case.index, "question": case.question}
            line = about | {"expected": case.expected, **_line(result)}
            yield line | ({"base": _line(self.base[at])} if self.base else {})


def show(name: str, value: float, sign: str = "") -> str:
    """Write a built-in metric as a percentage. A user's may have any scale."""
    return f"{value:{sign}.1%}" if name in BUILT_IN else f"{value:{sign}.4f}"


def evaluate(
    model: TrainedModel,
    *,
    data_path: str | None,
    metric_names: Sequence[str],
    sampling: Sampling,
    batch_size: int,
    shuffle_media: bool = False,
    with_base: bool = False,
) -> Report:
    """Evaluate on `data_path`, or else on the run's validation data.

    With `shuffle_media` each record gets another's media, which shows how much the model guesses
    from the text alone. With `with_base`, the model is left with the weights of its base.
    """
    settings, saved = model.config.model, model.saved
    with model.replicas.failing_together():
        metrics = _metrics(metric_names, settings)
        before_training = saved.before_training() if with_base else None
        run = run_of(saved.checkpoint) if saved.checkpoint and not data_path else None
        with keeping_revisions(run) if run else nullcontext():  # the hub's data may have moved on
            cases = read_cases(model.config, model.processor, data_path)
    cases = with_shuffled_media(cases) if shuffle_media else cases
    evaluator = Evaluator(
        processor=model.processor,
        replicas=model.replicas,
        metrics=metrics,
        sampling=sampling,
        batch_size=batch_size * model.replicas.count,
        patience_seconds=model.config.trainer.timeout_seconds / 2,
        keeps_tower_output=with_base and not model.processor.spec.tower_changes(settings),
    )
    evaluator.try_metrics(cases)
    results, broken = evaluator.evaluate(cases, model.rollout, model.losses)
    enforce_limits(broken, len(results), settings.data)
    _check(results)
    _warn_of_cuts(results, "the model", sampling)
    base = None
    if before_training:
        model.load(before_training)
        answered = [one.case for one in results]
        base, lost = evaluator.evaluate(
            answered, model.rollout, model.losses, "Evaluating the base"
        )
        _warn_of_cuts(base, "the base", sampling)
        if lost:
            raise DataError(f"{lost[0]}. The file has changed during the evaluation.")
    return Report(results, base, saved.checkpoint.step if saved.checkpoint else None, shuffle_media)


def _metrics(names: Sequence[str], settings: ModelConfig) -> list[Metric]:
    """Take the named metrics, or else the run's own. Exact match always comes last."""
    names = names or settings.evaluation.metrics
    if not names and settings.reads_prompts and settings.grpo.reward_funcs:
        try:
            return find_metrics([RUNS_REWARD, _ALWAYS], settings)
        except ConfigError as error:
            log.warning("The run's reward is left out. %s", error)
    return find_metrics([*names, _ALWAYS], settings)


def _check(results: Sequence[Result]) -> None:
    if not results:
        raise DataError("There is no usable record to evaluate. See `nemo-mm data check`.")
    if all(value is None for value in _means(results).values()):
        raise DataError(
            "No record has an expected answer to compare with. Give each a `solution`, or name a "
            "function that needs none with --metric."
        )
    for name in results[0].scores:
        if 0 < (count := sum(one.scores[name] is None for one in results)) < len(results):
            log.warning("%s leaves out %s that it cannot judge.", name, counted(count, "record"))


def _warn_of_cuts(results: Sequence[Result], whose: str, sampling: Sampling) -> None:
    """An answer that is cut off may score less than the model deserves."""
    if count := sum(result.was_cut for result in results):
        answers, limit = counted(count, "answer"), sampling.max_new_tokens
        log.warning("--max-new-tokens=%d has cut off %s of %s.", limit, answers, whose)


def _means(results: Sequence[Result]) -> dict[str, float | None]:
    weights = [result.trained_tokens for result in results]
    loss = np.average([one.loss for one in results], weights=weights) if any(weights) else math.nan
    means = mean_scores(results) | {"loss": float(loss)}
    return {name: None if math.isnan(value) else value for name, value in means.items()}


def _line(result: Result) -> dict[str, Any]:
    return {
        "answer": result.answer,
        "exact_match": bool(result.scores[_ALWAYS]),
        "loss": result.loss,
        "trained_tokens": result.trained_tokens,
        "scores": result.scores,
    }
