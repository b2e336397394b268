"""Call reward functions, and check what they return.

A call holds one prompt's completions. So a failure has a record, and no reward can depend on
which prompts the layout puts side by side.
"""

import inspect
import math
import traceback
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_mm.data.groups import Group
from nemo_mm.errors import JobError, UserError
from nemo_mm.rewards.arguments import TrainerState, accepted, group_keywords
from nemo_mm.rewards.names import Reward
from nemo_mm.rewards.time_limit import OutOfTime, TimedRunner
from nemo_mm.utils.console import counted, quoted, shorten

_TIME_KEY = "model.grpo.reward_timeout_seconds"
_CONTRACT = "It must return a list with a finite number or None for each completion."


@dataclass
class GroupScores:
    """Holds what the functions say about one prompt's completions."""

    values: dict[str, NDArray[np.float64]] = field(default_factory=dict)
    """Each reward's values by its name [completions], with NaN for None."""
    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    extras: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def log_metric(self, name: str, value: float) -> None:
        self.metrics[str(name)].append(float(value))

    def log_extra(self, column: str, values: list[Any]) -> None:
        self.extras[str(column)] += map(str, values)


def call_functions(
    rewards: Sequence[Reward],
    groups: Sequence[Group],
    column_names: Collection[str],
    state: TrainerState,
    runner: TimedRunner,
) -> list[GroupScores]:
    """Call each function on each group. All coroutines run side by side."""
    scores = [GroupScores() for _ in groups]
    running: list[tuple[str, Group, GroupScores, Future[Any]]] = []
    for group, own in zip(groups, scores, strict=True):
        keywords = group_keywords(group, column_names)
        keywords.update(trainer_state=state, log_metric=own.log_metric, log_extra=own.log_extra)
        for name, _, function in rewards:
            if function is None:
                continue
            with blaming(f"The reward function {name}", group, runner.seconds, _TIME_KEY):
                result = runner.call(partial(function, **accepted(function, keywords)))
                if inspect.isawaitable(result):
                    running.append((name, group, own, runner.start(result)))
                else:
                    own.values[name] = checked_values(result, group)
    for name, group, own, future in running:
        with blaming(f"The reward function {name}", group, runner.seconds, _TIME_KEY):
            own.values[name] = checked_values(runner.result(future), group)
    return scores


def checked_values(result: Any, group: Group) -> NDArray[np.float64]:
    result = result.tolist() if hasattr(result, "tolist") else result
    count = len(group.completions)
    if isinstance(result, str | bytes | Mapping) or not isinstance(result, Sequence | Iterator):
        raise JobError(f"it returned {quoted(result)}. {_CONTRACT}")
    values = list(result)
    if len(values) != count:
        found, wanted = counted(len(values), "value"), counted(count, "completion")
        raise JobError(f"it returned {found} for {wanted}. {_CONTRACT}")
    for value, text in zip(values, group.completions, strict=True):
        if value is not None and not is_finite_number(value):
            raise JobError(
                f"it returned {quoted(value)} for the completion {quoted(text, 200)}. {_CONTRACT}"
            )
    return np.array([math.nan if value is None else float(value) for value in values])


def is_finite_number(value: Any) -> bool:
    try:
        # The losses take rewards in float32.
        return math.fabs(value) <= float(np.finfo(np.float32).max)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False


@contextmanager
def blaming(culprit: str, group: Group, seconds: float, time_key: str) -> Iterator[None]:
    """Turn a failure of a user's function into an error that names it and the record."""
    opening = f"{culprit} failed on {group.place}:"
    try:
        yield
    except OutOfTime as error:
        raise JobError(
            f"{opening} it did not return within {seconds:g} s{_line_of(error)}. If it needs "
            f"longer, raise {time_key}."
        ) from None
    except UserError as error:
        raise JobError(f"{opening} {str(error).removesuffix('.')}.") from error
    except (Exception, SystemExit) as error:
        raise JobError(
            f"{opening} it raised {type(error).__name__}: "
            f"{shorten(str(error), 300)}{_line_of(error)}. Mend it, or let it return None for a "
            "completion that it cannot judge."
        ) from error


def _line_of(error: BaseException) -> str:
    """Name the last line that ran in the function's own file, since no traceback is shown."""
    frames = traceback.extract_tb(error.__traceback__)
    ours, python = f"{Path(__file__).parents[1]}/", str(Path(inspect.__file__).parent)
    outer = [
        frame
        for frame in frames
        if not frame.filename.startswith(ours)
        and (not frame.filename.startswith(python) or "site-packages" in frame.filename)
    ]
    own = [frame for frame in outer if frame.filename == outer[0].filename]
    return f" (line {own[-1].lineno} of {own[-1].filename})" if own else ""
