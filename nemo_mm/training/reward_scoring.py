"""Score a step's completions with every reward, and give all ranks of a replica the result."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from nemo_mm.config.rollout_schema import RewardFunctionsConfig
from nemo_mm.data.groups import Group
from nemo_mm.errors import ConfigError, DataError, JobError
from nemo_mm.rewards.arguments import KEYWORDS, TrainerState, accepted
from nemo_mm.rewards.built_in import NEEDED_COLUMNS
from nemo_mm.rewards.calls import GroupScores, call_functions
from nemo_mm.rewards.names import KEY, REWARDS, find_rewards
from nemo_mm.rewards.time_limit import TimedRunner
from nemo_mm.utils.console import counted

if TYPE_CHECKING:
    from nemo_mm.engine.runtime import Runtime
    from nemo_mm.training.reward_model import RewardModel
    from nemo_mm.training.setup import TrainSetup

log = logging.getLogger(__name__)


def check_rewards(settings: RewardFunctionsConfig) -> None:
    """Refuse rewards that cannot be found, and weights that do not fit them."""
    if not settings.reward_funcs:
        raise ConfigError(
            f"{KEY} is empty. Name at least one reward, such as [exact_match] or "
            "[my_rewards.py:my_function]."
        )
    count, weights = len(find_rewards(settings)), settings.reward_weights
    if weights is not None and len(weights) != count:
        raise ConfigError(
            f"model.grpo.reward_weights has {counted(len(weights), 'weight')}, but {KEY} has "
            f"{counted(count, 'reward')}. Give one weight for each."
        )
    if weights and not any(weights):
        raise ConfigError("model.grpo.reward_weights are all 0, so nothing would be learnt.")


def check_reward_columns(settings: RewardFunctionsConfig, columns: Collection[str]) -> None:
    """Refuse a function that needs a column which no record has."""
    for name, entry, function in find_rewards(settings):
        try:
            needed = () if entry in REWARDS else NEEDED_COLUMNS.get(entry, ())
            if needed and not set(needed) & set(columns):
                raise DataError(f"the data has no column {' or '.join(needed)} to compare with")
            if function:
                accepted(function, dict.fromkeys([*KEYWORDS, *columns]))
        except DataError as error:
            raise DataError(f"The reward function {name} cannot run: {error}.") from error


class Rewards:
    """All ranks call these methods together, those of one replica with the same groups."""

    def __init__(
        self,
        setup: "TrainSetup",
        settings: RewardFunctionsConfig,
        runtime: "Runtime",
        load_model: Callable[[str], "RewardModel"],
    ) -> None:
        self._setup, self._runtime = setup, runtime
        self._rewards = find_rewards(settings)
        self.names = [reward.name for reward in self._rewards]
        self.metrics: dict[str, float] = {}
        """The means, over all replicas, of what the last `score` got through `log_metric`."""
        # The functions give up before the watchdog does, which could name no record.
        patience = setup.config.trainer.timeout_seconds / 2
        self._runner = TimedRunner(settings.reward_timeout_seconds or patience)
        self._column_names = set(setup.data.corpus.counts("reward_columns"))
        self._models = {
            one.name: load_model(one.entry) for one in self._rewards if not one.function
        }
        self._has_warned = False

    def score(self, groups: Sequence[Group], step: int) -> NDArray[np.float64]:
        """Return the rewards [completions, functions], with NaN for None.

        Steps count from 1. The groups get their `notes`.
        """
        scores = self._call_functions(groups, step)
        for name, model in self._models.items():
            by_group = model.score(groups)
            with self._runtime.raise_on_all_ranks():
                for group, own, values in zip(groups, scores, by_group, strict=True):
                    if not np.isfinite(values).all():
                        raise JobError(
                            f"The reward model {name} gave {values.tolist()} for {group.place}. "
                            "Check it with `nemo-mm score`, and trainer.precision."
                        )
                    own.values[name] = values
        tables = [np.column_stack([own.values[name] for name in self.names]) for own in scores]
        for group, own, table in zip(groups, scores, tables, strict=True):
            group.notes.update(own.extras)
            self._warn_if_unscored(group, table)
        return np.concatenate([np.empty((0, len(self.names))), *tables])

    def close(self) -> None:
        self._runner.close()

    def _call_functions(self, groups: Sequence[Group], step: int) -> list[GroupScores]:
        runtime, scores = self._runtime, []
        # Streamed data may bring columns that were not known at the start.
        self._column_names.update(*runtime.gather({key for one in groups for key in one.columns}))
        with runtime.raise_on_all_ranks():
            if runtime.tp_rank == runtime.cp_rank == runtime.pp_rank == 0:
                columns, state = sorted(self._column_names), self._state(step)
                scores = call_functions(self._rewards, groups, columns, state, self._runner)
        gathered = runtime.gather((runtime.dp_rank, scores))
        self.metrics = _mean_metrics([own for _, some in gathered for own in some])
        return [own for replica, some in gathered if replica == runtime.dp_rank for own in some]

    def _warn_if_unscored(self, group: Group, table: NDArray[np.float64]) -> None:
        if not self._has_warned and np.isnan(table).all(1).any():
            self._has_warned = True
            log.warning(
                "Every reward is None for a completion of %s. Such completions are not learnt "
                "from. Check that the record has the columns that the rewards read.",
                group.place,
            )

    def _state(self, step: int) -> TrainerState:
        setup, done = self._setup, step - 1
        size = setup.order.epoch_size or math.inf  # a stream may not know it
        return TrainerState(
            global_step=done,
            max_steps=setup.schedule.steps,
            epoch=done * setup.config.model.global_batch_size / size,
            is_world_process_zero=self._runtime.is_rank_zero,
        )


def _mean_metrics(scores: list[GroupScores]) -> dict[str, float]:
    logged: dict[str, list[float]] = defaultdict(list)
    for own in scores:
        for name, values in own.metrics.items():
            logged[name] += values
    return {name: float(np.mean(values)) for name, values in sorted(logged.items())}
