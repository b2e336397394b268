"""Which metric is watched, in which direction, and when it has stopped improving."""

import math

import pytest

from nemo_mm.checkpoint.ranking import Monitor
from nemo_mm.config import load_config
from nemo_mm.training import early_stopping
from nemo_mm.training.state import TrainState

KEEP = "exp_manager.checkpoint_callback_params"
STOP = "exp_manager.early_stopping_callback_params"


@pytest.mark.parametrize(
    ("settings", "logged", "expected"),
    [
        ([], ["val_loss"], ("val_loss", "min")),
        ([], ["val_loss", "eval_reward"], ("eval_reward", "max")),
        ([f"{KEEP}.monitor=step"], [], ("step", "min")),
        ([f"{KEEP}.mode=max"], [], ("val_loss", "max")),
        ([f"{KEEP}.monitor=eval_anls"], [], ("eval_anls", "max")),
        ([f"{STOP}.monitor=eval_cer", f"{STOP}.mode=min"], [], ("eval_cer", "min")),
    ],
)
def test_checkpoints_and_early_stopping_follow_each_other(settings, logged, expected):
    manager = load_config(settings).exp_manager
    assert Monitor.for_checkpoints(manager, logged) == expected
    assert Monitor.for_early_stopping(manager, logged) == expected


@pytest.mark.parametrize(
    ("settings", "losses", "stop"),
    [
        ([f"{STOP}.patience=2"], [3, 2, 2.5, 1, 1, 1, 0], 6),
        ([f"{STOP}.patience=2", f"{STOP}.min_delta=0.5"], [3, 2.7, 2.4, 2.2, 2, 0], 5),
        ([f"{STOP}.patience=2"], [3, math.nan, math.nan, 1], 3),
        (["exp_manager.create_early_stopping_callback=true"], [1] * 20, 11),
        ([f"{STOP}.patience=1", "exp_manager.create_early_stopping_callback=false"], [1, 2], None),
        ([], [1] * 20, None),
    ],
)
def test_the_validation_at_which_a_run_stops(settings, losses, stop):
    manager, state, stalled = load_config(settings).exp_manager, TrainState(), []
    for number, loss in enumerate(losses, 1):
        early_stopping.follow(manager, state, {"val_loss": loss})
        stalled += [number] if early_stopping.has_stalled(manager, state) else []
    assert min(stalled, default=None) == stop
