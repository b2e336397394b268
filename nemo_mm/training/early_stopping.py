"""End a run whose metric has stopped improving, and refuse to watch a metric that it lacks."""

from collections.abc import Collection, Mapping

from nemo_mm.checkpoint.ranking import Monitor
from nemo_mm.config.schema import ExpManagerConfig
from nemo_mm.errors import ConfigError, suggest
from nemo_mm.training.state import Plateau, TrainState

EARLY_STOPPING = "early stopping"
"""The stop reason of such a run. Unlike the other reasons, it means that the run has finished."""
KEY = "exp_manager.early_stopping_callback_params"
_USUAL_PATIENCE = 10


def patience_of(manager: ExpManagerConfig) -> int | None:
    """Return the number of validations that the run waits, or None without early stopping."""
    patience = manager.early_stopping_callback_params.patience
    if manager.create_early_stopping_callback is None:
        return patience
    return (patience or _USUAL_PATIENCE) if manager.create_early_stopping_callback else None


def follow(manager: ExpManagerConfig, state: TrainState, metrics: Mapping[str, float]) -> None:
    """Count a validation. A resume that watches another metric starts counting anew."""
    monitor = Monitor.for_early_stopping(manager, metrics)
    if not patience_of(manager) or monitor.name not in metrics:
        return
    if not state.plateau or Monitor(*state.plateau["monitor"]) != monitor:
        state.plateau = Plateau(monitor=list(monitor), best=None, validations_since=0)
    plateau, value = state.plateau, metrics[monitor.name]
    to_beat = monitor.badness(plateau["best"]) - manager.early_stopping_callback_params.min_delta
    if monitor.badness(value) < to_beat:
        plateau["best"], plateau["validations_since"] = value, 0
    else:
        plateau["validations_since"] += 1


def has_stalled(manager: ExpManagerConfig, state: TrainState) -> bool:
    if not (patience := patience_of(manager)) or not state.plateau:
        return False
    watched = Monitor(*state.plateau["monitor"])
    is_same = Monitor.for_early_stopping(manager, [watched.name]) == watched
    return is_same and state.plateau["validations_since"] >= patience


def check_at_start(manager: ExpManagerConfig, validates: bool, unasked: Collection[str]) -> None:
    """Refuse what is certain to be missing. `unasked` are the built-in metrics that are not on."""
    for key, name in _watched(manager, ()).items():
        if name.startswith(("val_", "eval_")) and not validates:
            raise ConfigError(
                f"{key} is {name}, but the run has no validation data. Set model.data.val_dataset "
                "or model.data.val_rate."
            )
        if (metric := name.removeprefix("eval_")) in unasked:
            raise ConfigError(
                f"{key} is {name}, which the run does not log. Set model.evaluation.metrics="
                f"[{metric}] and {key}=eval_{metric}."
            )


def check_logged(manager: ExpManagerConfig, logged: Collection[str]) -> None:
    """Objectives name their own metrics, so a wrong name shows only at the first validation."""
    for key, name in _watched(manager, logged).items():
        if name not in logged and name != "step":
            raise ConfigError(
                f"{key} is {name}, which the run does not log.{suggest(name, logged)} Choices: "
                f"{', '.join(sorted(logged))}. Correct it and start again; the run goes on from "
                "its last checkpoint."
            )


def _watched(manager: ExpManagerConfig, logged: Collection[str]) -> dict[str, str]:
    watched = {}
    if patience_of(manager):
        watched[f"{KEY}.monitor"] = Monitor.for_early_stopping(manager, logged).name
    # NeVA's recipes name `val_loss` with or without validation data.
    if (name := manager.checkpoint_callback_params.monitor) not in ("auto", "val_loss"):
        watched["exp_manager.checkpoint_callback_params.monitor"] = name
    return watched
