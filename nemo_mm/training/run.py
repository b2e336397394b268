"""Train on this rank."""

import os
from collections.abc import Sequence

from nemo_mm.config.schema import Config
from nemo_mm.data.blends import with_flat_blends
from nemo_mm.data.remote.revisions import keeping_revisions
from nemo_mm.engine.machine import inspect_machine
from nemo_mm.engine.ranks import Ranks
from nemo_mm.engine.rendezvous import Rendezvous
from nemo_mm.models.family import family_of
from nemo_mm.training.auto_layout import with_planned_layout
from nemo_mm.training.callback import Callback
from nemo_mm.training.launcher import end_with_launcher
from nemo_mm.training.setup import check_layout, prepare_setup
from nemo_mm.training.state import Ending
from nemo_mm.training.status import RunStatus
from nemo_mm.utils.files import using_caches


def train_rank(
    config: Config, callbacks: Sequence[Callback] = (), owns_process: bool = False
) -> Ending:
    """In a process that it owns, a run may hide the GPUs, and end the process if a rank hangs."""
    end_with_launcher()
    status = RunStatus(folder := config.exp_manager.run_folder)
    with status.recording_failure(), using_caches(), keeping_revisions(folder):
        return _check_and_train(config, callbacks, owns_process, status)


def _check_and_train(
    config: Config, callbacks: Sequence[Callback], owns_process: bool, status: RunStatus
) -> Ending:
    """The cheapest checks come first, and Megatron is imported only once all have passed."""
    if owns_process and config.trainer.accelerator == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    ranks = Ranks.from_environment()
    dims, spec = check_layout(config, ranks)
    rendezvous = Rendezvous(ranks, config.trainer.startup_timeout_seconds)
    if not ranks.knows_nodes:  # the launcher has not said which ranks share a node
        ranks = rendezvous.placed_ranks()
        ranks.check_counts(config.trainer)
    settings = family_of(spec).fit_settings(config.model, spec)
    machine = inspect_machine(config.trainer, settings, ranks, spec.decoder.kv_channels)
    setup = prepare_setup(with_flat_blends(config), ranks, dims, spec)
    if config.model.planned_keys():
        setup = with_planned_layout(setup, machine, rendezvous)

    from nemo_mm.training.session import run_session

    return run_session(setup, machine, rendezvous, callbacks, owns_process, status)
