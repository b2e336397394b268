"""Set up one rank for a prepared job, run the loop, and take all down again."""

import logging
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import NoReturn

import yaml

from nemo_mm.config.checkpoint import Checkpoint
from nemo_mm.engine.machine import Machine
from nemo_mm.engine.rendezvous import Rendezvous
from nemo_mm.engine.runtime import Runtime
from nemo_mm.errors import JobError
from nemo_mm.files import fingerprint, locked, write_json, write_text
from nemo_mm.models.assembly import Model, build_model
from nemo_mm.models.self_check import check_kernels
from nemo_mm.training import resume
from nemo_mm.training.agreement import check_ranks_agree
from nemo_mm.training.batches import Batches
from nemo_mm.training.job import Job
from nemo_mm.training.loop import Loop
from nemo_mm.training.objectives.base import Objective
from nemo_mm.training.objectives.dpo import Dpo
from nemo_mm.training.objectives.reward import Reward
from nemo_mm.training.progress import Progress
from nemo_mm.training.reports.reporter import Reporter
from nemo_mm.training.reports.summary import announce
from nemo_mm.training.saver import Saver
from nemo_mm.training.stepper import Stepper
from nemo_mm.training.stopping import REASONS, StopRequests
from nemo_mm.training.watchdog import Watchdog
from nemo_mm.weights.loading import Referred, load_weights
from nemo_mm.weights.origins import Weights

log = logging.getLogger(__name__)


def run_job(job: Job, machine: Machine, rendezvous: Rendezvous) -> None:
    config, run = job.config, job.config.exp_manager.run_folder
    with ExitStack() as stack:
        runtime = stack.enter_context(
            Runtime(job.ranks, job.layout, machine, config.trainer, rendezvous)
        )
        watchdog = stack.enter_context(Watchdog(runtime.store.clone(), job.ranks, config.trainer))
        check_ranks_agree(job, runtime)
        with runtime.together():
            if runtime.is_leader:
                _claim(run, stack)
        with runtime.together():
            if saved := resume.choose_checkpoint(config):
                resume.compare_with(saved, job)
        progress = Progress(**saved.manifest["progress"]) if saved else Progress()
        if saved and progress.step >= job.schedule.steps:
            log.info(
                "%s has reached step %d already. Raise trainer.max_steps to go on.",
                saved.folder,
                saved.step,
            )
            _note_state(job, "finished", progress)
            return
        reason = _train(job, runtime, watchdog, saved, progress, stack)
        _note_state(job, "stopped" if reason else "finished", progress, reason)
    if reason:
        log.info(
            "Stopped after step %d for %s. The same command goes on from there.",
            progress.step,
            reason,
        )
    else:
        log.info(
            "Finished %d step%s. The run is in %s", progress.step, "s" * (progress.step > 1), run
        )


def _train(
    job: Job,
    runtime: Runtime,
    watchdog: Watchdog,
    saved: Checkpoint | None,
    progress: Progress,
    stack: ExitStack,
) -> str | None:
    """Returns the reason for stopping early, if there is one."""
    config = job.config
    stops = stack.enter_context(
        StopRequests(config.trainer, config.exp_manager.run_folder, runtime.is_leader)
    )
    with runtime.together():
        tower = _cached_tower(job, saved)
    batches = Batches(job, runtime, progress, tower and fingerprint([tower, runtime.machine.dtype]))
    stream = stack.enter_context(batches.training())  # workers fork while memory is small
    model, referred = _filled_model(job, runtime, saved)
    for chunk in model.chunks:
        chunk.register_forward_pre_hook(lambda *_: watchdog.tick())
    announce(job, runtime, model, saved)
    _note_state(job, "running", progress)

    def reason_to_stop() -> str | None:
        watchdog.tick()
        return REASONS[int(runtime.largest([stops.reason(0)])[0])]

    objective = _objective(job, runtime, model, saved)
    if not (reason := objective.set_up(batches, reason_to_stop)):
        stepper = Stepper(job, runtime, model, batches, objective)
        with runtime.together():
            if saved:
                stepper.restore(saved)
            saver = stack.enter_context(
                closing(Saver(job, runtime, model, stepper, referred, tower))
            )
            reporter = stack.enter_context(closing(Reporter(job, progress.step, runtime.is_leader)))
        loop = Loop(job, runtime, progress, batches, stepper, saver, reporter, stops, watchdog)
        reason = loop.run(stream)
    stops.honoured()
    return reason


def _objective(job: Job, runtime: Runtime, model: Model, saved: Checkpoint | None) -> Objective:
    settings = job.config.model
    if settings.objective == "dpo":
        return Dpo(job, runtime, model, saved)
    if settings.objective == "reward":
        return Reward(
            settings.reward, has_ratings="rated videos" in job.data.corpus.tally("formats")
        )
    return Objective()


def _cached_tower(job: Job, saved: Checkpoint | None) -> str | None:
    """What identifies the frozen tower, if its output is to be cached."""
    if not (job.config.model.data.feature_cache_gib and job.architecture.tower):
        return None
    if saved and saved.manifest["tower"]:
        return saved.manifest["tower"]
    weights = Weights(job.architecture, (saved or job).config.model, job.cache)
    return fingerprint([weights.identity({"tower"}), replace(job.architecture.tower, aspect="")])


def _claim(run: Path, stack: ExitStack) -> None:
    def refuse() -> NoReturn:
        raise JobError(
            f"Another job is running in {run}. Stop it, or choose another "
            "exp_manager.explicit_log_dir."
        )

    try:
        stack.enter_context(locked(run / ".lock", refuse))
    except OSError as error:
        raise JobError(
            f"Cannot use {run} as the run's folder: {error.strerror}. Set "
            "exp_manager.explicit_log_dir."
        ) from error


def _filled_model(job: Job, runtime: Runtime, saved: Checkpoint | None) -> tuple[Model, Referred]:
    settings, machine = job.config.model, runtime.machine
    model = build_model(job.architecture, job.vocabulary, settings, job.layers, runtime)
    with runtime.together():
        check_kernels(model, machine)
        referred = load_weights(
            model.placements, Weights(job.architecture, settings, job.cache, saved)
        )
    for digests in runtime.gather(referred.digests):
        referred.digests |= digests
    return model, referred


def _note_state(job: Job, state: str, progress: Progress, reason: str | None = None) -> None:
    """Batch scripts read `status.json` to decide on a requeue."""
    if job.ranks.rank == 0:
        run = job.config.exp_manager.run_folder
        write_text(run / "config.yaml", yaml.safe_dump(asdict(job.config), sort_keys=False))
        write_json(run / "status.json", {"state": state, "step": progress.step, "reason": reason})
