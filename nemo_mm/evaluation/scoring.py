"""Find what a metric's name stands for, and score an answer with it."""

import inspect
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.data.groups import Group
from nemo_mm.errors import ConfigError, DataError, JobError, suggest
from nemo_mm.evaluation.cases import Case
from nemo_mm.evaluation.metrics import BUILT_IN, Truth
from nemo_mm.inference.texts import Answer
from nemo_mm.rewards.arguments import TrainerState, accepted, group_keywords
from nemo_mm.rewards.built_in import built_in_functions
from nemo_mm.rewards.calls import blaming, checked_values, is_finite_number
from nemo_mm.rewards.names import REWARDS, distinct, find_rewards
from nemo_mm.rewards.time_limit import TimedRunner
from nemo_mm.utils.console import quoted
from nemo_mm.utils.plugins import find_function

RUNS_REWARD = "reward"
_OF_SUMMARIES = ("records", "loss", "step", "base")
_OF_REWARDS = {"completions", "completion_ids", "prompts"}


class Judged(NamedTuple):
    """One answer, with all that a metric needs to score it."""

    case: Case
    answer: Answer
    column_names: Collection[str]
    """The columns of all records. A function gets None for one that this record lacks."""
    runner: TimedRunner


class Metric(NamedTuple):
    name: str
    score: Callable[[Judged], float | None]
    """It returns None for a record that it cannot judge."""


def find_metrics(entries: Sequence[str], model: ModelConfig) -> list[Metric]:
    metrics = [_find(entry, model) for entry in dict.fromkeys(entries)]
    names = distinct([*_OF_SUMMARIES, *(metric.name for metric in metrics)])[len(_OF_SUMMARIES) :]
    return [metric._replace(name=name) for metric, name in zip(metrics, names, strict=True)]


def _find(entry: str, model: ModelConfig) -> Metric:
    if entry in BUILT_IN:
        return Metric(entry, partial(_score_built_in, entry))
    if entry == RUNS_REWARD:
        return Metric(entry, _runs_reward(model))
    if ":" in entry or entry.endswith(".py"):
        name, function = entry.rpartition(":")[2], find_function(entry, "metric")
        return Metric(name, partial(_score_with_function, name, function))
    rewards = {*built_in_functions(model.grpo), *REWARDS}
    if entry in rewards:
        (reward,) = find_rewards(replace(model.grpo, reward_funcs=[entry]))
        assert reward.function is not None
        return Metric(entry, partial(_score_with_reward, entry, reward.function))
    raise ConfigError(
        f"The metric {entry} is unknown.{suggest(entry, {*BUILT_IN, *rewards})} Choices: "
        f"{', '.join(BUILT_IN)}, a reward's name, or a function of your own as file.py:function."
    )


def _runs_reward(model: ModelConfig) -> Callable[[Judged], float | None]:
    """Return the weighted sum of a GRPO run's reward functions."""
    rewards = find_rewards(model.grpo)
    functions = [(one.name, one.function) for one in rewards if one.function]
    if not rewards or len(functions) < len(rewards):
        raise ConfigError(
            "The metric `reward` needs functions, and no reward model, in model.grpo.reward_funcs. "
            "For a reward model, pass the output of `nemo-mm generate` to `nemo-mm score`."
        )
    weights = model.grpo.reward_weights or [1.0] * len(rewards)

    def score(judged: Judged) -> float | None:
        values = (_score_with_reward(name, function, judged) for name, function in functions)
        terms = [w * value for w, value in zip(weights, values, strict=True) if value is not None]
        return sum(terms) if terms else None

    return score


def _score_built_in(name: str, judged: Judged) -> float | None:
    case = judged.case
    truth = Truth(case.question, case.expected, case.listed_answers, case.box)
    try:
        return BUILT_IN[name](judged.answer.text, truth)
    except DataError as error:
        raise DataError(f"The metric {name} cannot score {case.place}: {error}.") from error


def _score_with_function(name: str, function: Callable[..., Any], judged: Judged) -> float | None:
    """Call a user's `function(answer, expected, ...)`, or one that has a reward's signature."""
    signature = inspect.signature(function)
    if _OF_REWARDS & signature.parameters.keys():
        return _score_with_reward(name, function, judged)
    case, group = judged.case, _group(judged)
    keywords = {key: values[0] for key, values in _keywords(group, judged).items()}
    # A column may have the name of one of the first two parameters.
    for key in [*_OF_REWARDS, *list(signature.parameters)[:2]]:
        keywords.pop(key, None)
    bound = partial(function, judged.answer.text, case.solution)
    with blaming(f"The metric {name}", group, judged.runner.seconds, "trainer.timeout_seconds"):
        given = accepted(bound, keywords | {"question": case.question})
        value = judged.runner.finish(partial(bound, **given))
        if value is not None and not is_finite_number(value):
            raise JobError(f"it returned {quoted(value)}, and must return a finite number or None")
    return None if value is None else float(value)


def _score_with_reward(name: str, function: Callable[..., Any], judged: Judged) -> float | None:
    group = _group(judged)
    keywords = _keywords(group, judged) | {
        "trainer_state": TrainerState(
            global_step=0, max_steps=1, epoch=0.0, is_world_process_zero=True
        ),
        "log_metric": lambda *_: None,
        "log_extra": lambda *_: None,
    }
    with blaming(f"The metric {name}", group, judged.runner.seconds, "trainer.timeout_seconds"):
        result = judged.runner.finish(partial(function, **accepted(function, keywords)))
        (value,) = checked_values(result, group).tolist()
    return None if math.isnan(value) else value


def _keywords(group: Group, judged: Judged) -> dict[str, Any]:
    return group_keywords(group, {*judged.column_names, "solution"})


def _group(judged: Judged) -> Group:
    case, rewarded = judged.case, judged.case.conversation.for_rewards
    return Group(
        place=case.place,
        conversation=replace(case.asked, response=[]),
        library=case.reader.library,
        columns={"solution": case.solution} | case.columns,
        completion_ids=[judged.answer.ids],
        completions=[judged.answer.text],
        is_chat=rewarded["is_chat"] if rewarded else True,
    )
