"""The commands `nemo-mm plan` and `nemo-mm doctor`."""

import argparse
import sys
from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

from nemo_mm.cli.arguments import add_command, positive
from nemo_mm.errors import ConfigError
from nemo_mm.utils.console import columns_of, counted, show, wrapped

if TYPE_CHECKING:
    from nemo_mm.planning.search import Plan

_SHOWN = 5


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "plan", plan, "+conf=NAME [--gpus N] [--memory GIB] [options]")
    parser.add_argument(
        "--gpus",
        type=positive,
        metavar="N",
        help="default: trainer.devices x trainer.num_nodes, or 8",
    )
    parser.add_argument(
        "--memory", type=float, default=80, metavar="GIB", help="of one GPU; default: 80"
    )
    parser.add_argument(
        "--gpus-per-node", type=positive, metavar="N", help="default: trainer.devices, or 8"
    )
    parser.add_argument(
        "--sample-tokens",
        type=positive,
        metavar="N",
        help="a typical sample's length, media included",
    )
    add_command(commands, "doctor", doctor, usage="[+conf=NAME]")


def plan(options: argparse.Namespace, overrides: list[str]) -> int:
    """Show memory and work per stage, and the layouts that fit. Needs no GPU and no weights.

    The exit status is 1 if none fits.
    """
    from nemo_mm.config import load_config
    from nemo_mm.planning.known_models import resolve_for_planning
    from nemo_mm.planning.search import USABLE_SHARE, Cluster, Planner, typical_sample

    config = load_config(overrides)
    devices = (
        config.trainer.devices
        if isinstance(config.trainer.devices, int) and config.trainer.devices > 0
        else 8
    )
    cluster = Cluster(
        options.gpus or devices * (config.trainer.num_nodes or 1),
        options.gpus_per_node or devices,
        options.memory,
    )
    spec = resolve_for_planning(config.model)
    sample = typical_sample(config, spec, options.sample_tokens)
    planner = Planner.without_data(config, spec, cluster, sample)
    tokens = counted(round(sample.tokens), "token")
    media = counted(round(sample.frames), "image tile" if spec.published else "image")
    show(
        f"Planning for {counted(cluster.gpus, 'GPU')} of {cluster.memory_gib:g} GiB, filled to at "
        f"most {USABLE_SHARE:.0%}. A step has {counted(config.model.global_batch_size, 'sample')}, "
        f"and a sample is taken to have {tokens} and {media}.\n"
    )
    try:
        configured = planner.as_configured()
        _print_stages("As configured", configured)
    except ConfigError as error:
        configured = None
        show(f"As configured: {error}\n")
    if not (plans := planner.fitting()):
        show("No layout fits. Take more GPUs, use LoRA, or lower model.encoder_seq_length.")
        return 1
    if plans[0] != configured:
        _print_stages("Best", plans[0])
    print("Layouts that fit, the fastest first by estimate:")
    for candidate in plans[:_SHOWN]:
        slower = candidate.seconds / plans[0].seconds
        show(f"  {candidate}: {candidate.peak_gib:.1f} GiB, {slower:.2f} x the time")
        print(wrapped(f"    {' '.join(candidate.overrides())}", sys.stdout, " \\"))
    if config.model.global_batch_size < cluster.gpus:
        show(
            "With fewer samples a step than GPUs, these mostly wait. Raise model.global_batch_size."
        )
    return 0


def _print_stages(heading: str, plan: "Plan") -> None:
    show(f"{heading}: {plan}. Per GPU, in GiB:")
    titles = (
        "stage layers parameters work weights gradients optimizer activations total host-to-save"
    )
    rows = [titles.split()]
    for stage, (memory, flops) in enumerate(zip(plan.memory, plan.work, strict=True)):
        layers = "+".join(map(str, plan.layers[stage :: plan.dims.pp]))
        sizes = (f"{size / 2**30:.2f}" for size in (*memory[1:5], memory.total, memory.saving))
        rows.append(
            [str(stage), layers, f"{memory.parameters:,}", f"{flops / sum(plan.work):.0%}", *sizes]
        )
    runs = (list(run) for _, run in groupby(rows, lambda row: row[1:]))  # equal stages share a row
    rows = [[f"{run[0][0]}-{run[-1][0]}", *run[0][1:]] if len(run) > 1 else run[0] for run in runs]
    lines = _aligned(rows)
    if 0 < columns_of(sys.stdout) < len(lines[0]):  # a column for each stage is mostly narrower
        lines = min(lines, _aligned(list(zip(*rows, strict=True))), key=lambda table: len(table[0]))
    print(*lines, "", sep="\n")


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    return ["".join(map(str.rjust, row, widths)) for row in rows]


def doctor(options: argparse.Namespace, overrides: list[str]) -> None:
    """Print versions, devices and the kernels that a run would use."""
    from nemo_mm.config import load_config
    from nemo_mm.engine.diagnosis import diagnose
    from nemo_mm.utils.plugins import load_plugins

    config = load_config(overrides)
    load_plugins(config.model.data.plugins)
    for name, text in diagnose(config):
        show(f"{name:<20}{text}")
