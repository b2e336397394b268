"""Build one rank's model, trainer and callbacks, train, and take all down again."""

import logging
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from nemo_mm.checkpoint.load import OmittedWeights, load_weights
from nemo_mm.checkpoint.manifest import Checkpoint
from nemo_mm.checkpoint.ranking import Ranking
from nemo_mm.checkpoint.weights import WeightLoader
from nemo_mm.config.schema import ExpManagerConfig
from nemo_mm.engine.machine import Machine
from nemo_mm.engine.rendezvous import Rendezvous
from nemo_mm.engine.runtime import Runtime
from nemo_mm.evaluation.scoring import find_metrics
from nemo_mm.models.build import LocalModel, build_model
from nemo_mm.models.self_check import check_kernels
from nemo_mm.training import early_stopping, resume
from nemo_mm.training.agreement import check_ranks_agree
from nemo_mm.training.callback import CALLBACKS, Callback
from nemo_mm.training.callbacks.checkpointer import CheckpointManager
from nemo_mm.training.callbacks.console import ConsoleDisplay
from nemo_mm.training.callbacks.jsonl import MetricsFile
from nemo_mm.training.callbacks.plot import LossPlot
from nemo_mm.training.callbacks.profiler import Profiler
from nemo_mm.training.callbacks.sample_generations import SampleGenerations
from nemo_mm.training.callbacks.settings_record import SettingsRecord
from nemo_mm.training.callbacks.tensorboard import TensorBoard
from nemo_mm.training.callbacks.wandb import Wandb
from nemo_mm.training.dataloader import StepLoader
from nemo_mm.training.early_stopping import EARLY_STOPPING
from nemo_mm.training.feature_keys import feature_key, tower_identity
from nemo_mm.training.reference_scorer import ReferenceScorer
from nemo_mm.training.setup import TrainSetup
from nemo_mm.training.sound_checkpoint import newest_sound_checkpoint
from nemo_mm.training.state import Ending, TrainState
from nemo_mm.training.status import RunStatus, writing_to
from nemo_mm.training.stopping import STOP_REASONS, StopRequests
from nemo_mm.training.summary import announce
from nemo_mm.training.teacher import Teacher, admit_teacher
from nemo_mm.training.trainer import Trainer
from nemo_mm.training.watchdog import Watchdog
from nemo_mm.utils.console import counted

log = logging.getLogger(__name__)


def run_session(
    setup: TrainSetup,
    machine: Machine,
    rendezvous: Rendezvous,
    callbacks: Sequence[Callback],
    owns_process: bool,
    status: RunStatus,
) -> Ending:
    config, run = setup.config, setup.config.exp_manager.run_folder
    with ExitStack() as stack:
        runtime = stack.enter_context(
            Runtime(setup.ranks, setup.dims, machine, config.trainer, rendezvous)
        )
        # A failure is recorded before other ranks feel it, and within `outer`: while the folder is
        # locked, and while the SIGTERM with which a launcher answers it cannot end this rank.
        outer = stack.enter_context(ExitStack())
        stack.enter_context(status.recording_failure())
        store = runtime.store.clone()
        watchdog = stack.enter_context(
            Watchdog(store, setup.ranks, config.trainer, owns_process, status.fail)
        )
        check_ranks_agree(setup, runtime)
        with runtime.raise_on_all_ranks():
            if runtime.is_rank_zero:
                outer.enter_context(status.claimed())
        newest = newest_sound_checkpoint(config, runtime)
        with runtime.raise_on_all_ranks():
            saved = resume.choose_checkpoint(config, newest)
            facts = resume.admit(setup, saved, machine.dtype) if runtime.is_rank_zero else {}
            facts |= admit_teacher(setup, saved) if runtime.is_rank_zero else {}
        state = TrainState(**saved.manifest["progress"]) if saved else TrainState()
        is_done = setup.has_finished(state)
        reason = EARLY_STOPPING if is_done and state.step < setup.schedule.steps else None
        if not is_done:
            stops = outer.enter_context(StopRequests(config.trainer, run, runtime.is_rank_zero))
            _take_over_status(status, runtime, state, stack)
            reason = _train(setup, runtime, watchdog, stops, saved, state, facts, callbacks, stack)
        with runtime.raise_on_all_ranks():  # so no rank returns before the folder is up to date
            if runtime.is_rank_zero:
                if saved and is_done:
                    resume.mend_finished_record(run, saved)
                status.end(state.step, reason)
    if setup.ranks.rank == 0:
        _log_ending(run, state, reason, saved if is_done else None)
        _log_best(config.exp_manager, state.step)
    return Ending(state.step, reason)


def _take_over_status(
    status: RunStatus, runtime: Runtime, state: TrainState, stack: ExitStack
) -> None:
    job = runtime.broadcast(uuid.uuid4().hex, source=0)
    with runtime.raise_on_all_ranks():
        if runtime.is_rank_zero:
            stack.enter_context(status.running(job, state))
    status.join(job, state)


def _log_ending(
    run: Path, state: TrainState, reason: str | None, done_already: Checkpoint | None
) -> None:
    step = state.step
    if reason == EARLY_STOPPING and state.plateau:
        name, count = state.plateau["monitor"][0], state.plateau["validations_since"]
        cause = f"{name} has not improved in {counted(count, 'validation')}"
        way_on = f"Raise {early_stopping.KEY}.patience to go on."
        ending = way_on if done_already else f"The run is in {run}"
        log.info("Finished early after step %d, as %s. %s", step, cause, ending)
    elif done_already:
        way_on = "Raise trainer.max_steps to go on."
        log.info("%s has reached step %d already. %s", done_already.folder, step, way_on)
    elif reason:
        log.info("Stopped after step %d for %s. The same command goes on from there.", step, reason)
    else:
        log.info("Finished %s. The run is in %s", counted(step, "step"), run)


def _log_best(manager: ExpManagerConfig, last: int) -> None:
    ranking = Ranking(manager.run_folder, manager)
    if ranking.best() is not None:
        verdict, is_beaten = ranking.verdict_on(last)
        if is_beaten:
            log.info("The last checkpoint is %s. %s", ranking.describe(last), verdict)
        else:
            log.info("The best checkpoint is the last, %s.", ranking.describe(last))


def _train(
    setup: TrainSetup,
    runtime: Runtime,
    watchdog: Watchdog,
    stops: StopRequests,
    saved: Checkpoint | None,
    state: TrainState,
    facts: dict[str, Any],
    callbacks: Sequence[Callback],
    stack: ExitStack,
) -> str | None:
    """Return the reason for stopping early, if there is one."""
    config = setup.config
    with runtime.raise_on_all_ranks():
        tower = tower_identity(setup, saved)
    loader = StepLoader(
        setup, runtime, state, tower and feature_key(setup, runtime.machine.dtype, tower)
    )
    # The workers fork while memory is small.
    batches = stack.enter_context(loader.training(is_stopping=lambda: stops.reason(0)))
    model, omitted = _filled_model(setup, runtime, saved)
    for chunk in model.chunks:
        chunk.register_forward_pre_hook(lambda *_: watchdog.tick())
    announce(setup, runtime, model, saved)

    def stop_reason() -> str | None:
        watchdog.tick()
        return STOP_REASONS[int(runtime.all_reduce_max([stops.reason(0)])[0])]

    options = setup.objective.reference
    reference = ReferenceScorer(setup, options, runtime, model, saved) if options else None
    reason = reference.start(loader, stop_reason) if reference else None
    if not reason:
        taught = setup.objective.teacher
        teacher = Teacher(setup, taught, runtime, model, facts) if taught else None
        trainer = Trainer(setup, runtime, model, loader, stops, watchdog, reference, teacher)
        if trainer.rollouts:
            stack.callback(trainer.rollouts.close)
        with runtime.raise_on_all_ranks():
            if saved:
                trainer.restore(saved)
            with writing_to(config.exp_manager.run_folder):
                built_in = [
                    stack.enter_context(closing(one))
                    for one in _built_in(trainer, omitted, facts | {"tower": tower})
                ]
            users = [
                stack.enter_context(closing(one))
                for one in (*(kind() for kind in CALLBACKS.values()), *callbacks)
            ]
        reason = trainer.train(batches, built_in, users)
    stops.honoured()
    return reason


def _built_in(
    trainer: Trainer, omitted: OmittedWeights, facts: dict[str, Any]
) -> Iterator[Callback]:
    setup, step = trainer.setup, trainer.state.step
    manager = setup.config.exp_manager
    if manager.profile_steps:
        yield Profiler(manager.profile_steps)
    if trainer.runtime.is_rank_zero:
        yield SettingsRecord(asdict(setup.config), facts["history"])
        yield MetricsFile(manager.run_folder, step)
        yield LossPlot(manager.run_folder)
        if manager.create_wandb_logger:
            yield Wandb(setup.config)
        if manager.create_tensorboard_logger:
            yield TensorBoard(manager.run_folder, step)
        model = setup.config.model
        asked = [metric.name for metric in find_metrics(model.evaluation.metrics, model)]
        yield ConsoleDisplay(
            step,
            setup.schedule.steps,
            lambda name: name in asked or setup.objective.is_headline(name),
        )
    if setup.objective.logs_generations:
        yield SampleGenerations(trainer)
    if manager.create_checkpoint_callback:
        yield CheckpointManager(trainer, omitted, facts)


def _filled_model(
    setup: TrainSetup, runtime: Runtime, saved: Checkpoint | None
) -> tuple[LocalModel, OmittedWeights]:
    settings, machine = setup.config.model, runtime.machine
    if machine.on_gpu:  # an earlier run in this process may have left a higher peak
        torch.cuda.reset_peak_memory_stats(machine.device)
    media = setup.processor.media
    model = build_model(setup.spec, setup.vocabulary, settings, setup.layers, runtime, media)
    with runtime.raise_on_all_ranks():
        check_kernels(model, machine)
        omitted = load_weights(
            model.placements, WeightLoader(setup.spec, settings, setup.cache, saved)
        )
        model.check_loaded()
    for digests in runtime.gather(omitted.digests):
        omitted.digests |= digests
    return model, omitted
