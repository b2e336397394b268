"""Run the training loop on the pretended GPU, and measure its second step."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks import workloads
from benchmarks.dry_run.meter import Meter
from nemo_mm.config import load_config
from nemo_mm.config.costs import Work
from nemo_mm.data.batches.loader import StepBatch
from nemo_mm.engine.ranks import Ranks
from nemo_mm.planning.memory import Sizer
from nemo_mm.training.job import Job, check_layout, prepare_job


@dataclass(frozen=True, kw_only=True)
class Measurement:
    layout: str
    micro_batches: list[int]
    """Their lengths."""
    peak_gib: float
    planned_gib: float
    """What the planner says for the longest of these micro-batches."""
    flops: float
    """Of the products and the attention that ran on this rank."""
    counted_flops: float
    """This rank's part of what the MFU is computed from."""
    seconds: Counter[str]
    sent: Counter[str]
    waits: Counter[str]
    host_collectives: list[tuple[str, int]]
    graphs: Counter[str]
    graphs_after_self_check: int


def measure(model: str, size: int, overrides: Sequence[str]) -> Measurement:
    """This changes torch and Megatron for good, so give it a process of its own."""
    from benchmarks.dry_run.pretence import DEVICE, LoneRendezvous, PretendedGpu, pretend
    from nemo_mm.training.auto_layout import with_planned_layout

    dtype = torch.float16 if "trainer.precision=16" in overrides else torch.bfloat16
    machine = PretendedGpu(device=DEVICE, dtype=dtype, attention="flash")
    rendezvous, meter = LoneRendezvous(size), Meter()
    with tempfile.TemporaryDirectory() as scratch:
        job = _prepare(model, size, overrides, Path(scratch))
        job = with_planned_layout(job, machine, rendezvous)
        graphs = pretend(meter)
        with meter:
            step, checked = _train(job, machine, rendezvous, meter, graphs)
    return Measurement(
        layout=str(job.layout),
        micro_batches=[len(batch.tokens) for batch in step.micro_batches],
        peak_gib=meter.peak / 2**30,
        planned_gib=_planned_bytes(job, step) / 2**30,
        flops=meter.flops,
        counted_flops=_counted_flops(job, step),
        seconds=meter.seconds,
        sent=meter.sent,
        waits=meter.waits,
        host_collectives=meter.host_collectives,
        graphs=graphs,
        graphs_after_self_check=graphs.total() - checked,
    )


def _prepare(model: str, size: int, overrides: Sequence[str], folder: Path) -> Job:
    settings = [
        *workloads.job_settings(model, folder, samples=256),
        *("model.parallel_layout=auto", "model.global_batch_size=128", "model.data.num_workers=0"),
        *("trainer.max_steps=3", "trainer.log_every_n_steps=10"),
    ]
    config = load_config([*settings, *overrides])
    nodes = -(-size // 8)
    ranks = Ranks(launcher="torchrun", size=size, local_size=size // nodes, nodes=nodes)
    return prepare_job(config, ranks, *check_layout(config, ranks))


class _Measured(Exception):
    """Ends the loop as it begins its third step."""


def _train(
    job: Job, machine: Any, rendezvous: Any, meter: Meter, graphs: Counter[str]
) -> tuple[StepBatch, int]:
    """Return the measured step's batch, and how many graphs the self-check made."""
    from nemo_mm.engine.runtime import Runtime
    from nemo_mm.models.assembly import build_model
    from nemo_mm.models.self_check import compiled_calls
    from nemo_mm.training.batches import Batches
    from nemo_mm.training.loop import Loop
    from nemo_mm.training.objectives.base import Objective
    from nemo_mm.training.progress import Progress
    from nemo_mm.training.reports.reporter import Reporter
    from nemo_mm.training.saver import Saver
    from nemo_mm.training.stepper import Stepper
    from nemo_mm.training.stopping import StopRequests
    from nemo_mm.training.watchdog import Watchdog
    from nemo_mm.weights.loading import Referred

    config, progress = job.config, Progress()
    runtime = Runtime(job.ranks, job.layout, machine, config.trainer, rendezvous)
    model = build_model(job.architecture, job.vocabulary, config.model, job.layers, runtime)
    for function, *arguments in compiled_calls(model, machine):
        function(*arguments)
    del arguments
    checked = graphs.total()
    batches = Batches(job, runtime, progress)
    stepper = Stepper(job, runtime, model, batches, Objective())
    loop = Loop(
        *(job, runtime, progress, batches, stepper),
        Saver(job, runtime, model, stepper, Referred(), None),
        Reporter(job, 0, is_leader=False),
        StopRequests(config.trainer, config.exp_manager.run_folder, is_leader=False),
        Watchdog(runtime.store, job.ranks, config.trainer),
    )
    train, measured = stepper.train, []

    def train_step_2(batch: StepBatch, step: int, lr: float) -> Any:
        if step == 3:
            raise _Measured
        meter.reset()
        measured[:] = [batch]
        return train(batch, step, lr)

    stepper.train = train_step_2
    with suppress(_Measured):
        loop.run(batches.training())
    return measured[0], checked


def _counted_flops(job: Job, step: StepBatch) -> float:
    """Count the operations of rank 0: its part of the first stage's layers, and its frames."""
    costs, layout = job.costs, job.layout
    works = [batch.work(0, layout.tensor) for batch in step.micro_batches]
    work = Work(*map(sum, zip(*works, strict=True)))
    split = sum(job.layers[:: layout.pipeline]) * costs.of_one_layer(work)
    if layout.pipeline == 1:
        split += costs.per_target * work.targets
    return split / layout.tensor + costs.of_encoders(work)


def _planned_bytes(job: Job, step: StepBatch) -> int:
    model, batches = job.config.model, step.micro_batches
    largest = Work(*map(max, zip(*(batch.work() for batch in batches), strict=True)))
    recomputes = model.activations_checkpoint_granularity == "full"
    sizer = Sizer(job.architecture, job.vocabulary, model, value_bytes=2)
    return sizer.stage(job.layout, job.layers, 0, largest, len(batches), recomputes).total
