"""Log a summary of the machine, the model and the data before step 1."""

import logging
import os
from collections import Counter
from collections.abc import Iterator

import numpy as np
import torch

from nemo_mm.checkpoint.manifest import Checkpoint
from nemo_mm.config.model_spec import PARTS
from nemo_mm.data.inspection.excerpts import describe_sample, describe_template, id_rows
from nemo_mm.data.streaming.order import StreamOrder
from nemo_mm.engine.runtime import Runtime
from nemo_mm.models.build import LocalModel
from nemo_mm.models.family import family_of
from nemo_mm.objectives.base import OBJECTIVES, Objective
from nemo_mm.training.setup import TrainSetup
from nemo_mm.utils.console import DEBUG, counted
from nemo_mm.utils.files import changed_fields

log = logging.getLogger(__name__)


def announce(
    setup: TrainSetup, runtime: Runtime, model: LocalModel, saved: Checkpoint | None
) -> None:
    """Log the run's summary on rank 0. All ranks call this."""
    local_counts = runtime.gather(model.count_parameters())
    counts: Counter[tuple[str, bool]] = sum(local_counts, Counter())
    if not runtime.is_rank_zero:
        return
    split = f", layers per stage {setup.layers}" if setup.dims.pp > 1 else ""
    spec, processes = setup.spec, len(local_counts)
    rows = [
        ("Machine", str(runtime.machine)),
        ("Layout", f"{setup.dims}, on {counted(processes, 'process', 'processes')}{split}"),
        *(("Route", text) for text in family_of(spec).notices(setup.config.model, spec)),
        *_parts(setup, counts),
        *_data(setup),
        (
            "Run",
            f"{setup.config.exp_manager.run_folder}"
            + (f", resumed from {saved.folder}" if saved else ""),
        ),
    ]
    if varying := layout_dependence(setup, runtime.machine.dtype):
        rows.append(("Note", f"The result depends on the layout through {' and '.join(varying)}."))
    if idle := list(_other_objectives_keys(setup)):
        objective = setup.config.model.objective
        rows.append(("Note", f"Without effect under the objective {objective}: {', '.join(idle)}."))
    rows += [("Note", text) for text in _overruled_keys(setup)]
    log.info("%s", "\n".join(f"{name:<11}{text}" for name, text in rows))


def _parts(setup: TrainSetup, counts: Counter[tuple[str, bool]]) -> Iterator[tuple[str, str]]:
    for part, title in PARTS.items():
        weights = setup.spec.origin_of(part)
        start = (
            weights.source.name if weights else "zero" if part == "new_rows" else "random weights"
        )
        start = "a fresh start" if part == "adapter" and not weights else start
        for state, is_trained in (("trained", True), ("frozen", False)):
            if count := counts[part, is_trained]:
                yield title, f"{counted(count, f'{state} parameter')}, from {start}"
        if part == "llm" and (bits := setup.spec.quantization_bit):
            kind = "NF4, in blocks of 64" if bits == 4 else "integers, with a scale for each row"
            yield "Quantised", f"the LLM's linear layers, to {bits} bits ({kind})"


def _unit(setup: TrainSetup) -> str:
    return setup.sample_unit.removesuffix("s")


def _amounts(setup: TrainSetup) -> str:
    data, size, unit = setup.data, setup.order.epoch_size, _unit(setup)
    text = f"{counted(size, unit) if size else f'{unit.capitalize()}s'} to train"
    if is_streamed := isinstance(setup.order, StreamOrder):
        shards = sum(len(stream.shards) for stream in setup.order.streams)
        window = min(setup.config.model.data.streaming_window, shards)
        text += f" (streamed from {counted(shards, 'shard')}, shuffled {window} at a time)"
    text += f" and {len(data.validation):,} to validate"
    if cut := data.corpus.column("was_cut").sum():
        text += f", {cut:,} of them cut short{' so far' if is_streamed else ''}"
    return text


def _steps(setup: TrainSetup) -> str:
    steps, batch = setup.schedule.steps, setup.config.model.global_batch_size
    text = f"{steps:,}, {'with' if steps == 1 else 'each with'} {counted(batch, _unit(setup))}"
    if size := setup.order.epoch_size:
        epochs = np.format_float_positional(steps * batch / size, 3, fractional=False, trim="-")
        text += f" ({epochs} {'epoch' if epochs == '1' else 'epochs'} in all)"
    return text


def _data(setup: TrainSetup) -> Iterator[tuple[str, str]]:
    data, model = setup.data, setup.config.model
    yield "Data", f"{_amounts(setup)}, template {describe_template(setup.processor.template.name)}"
    if len(data.training) > 1 and (
        model.data.concat_sampling_probabilities or not model.data.streaming
    ):
        weights = model.data.concat_sampling_probabilities or [
            len(items) for items in data.training
        ]
        shares = (
            f"{name} {weight / sum(weights):.1%}"
            for name, weight in zip(data.corpus.names, weights, strict=False)
        )
        yield "Mix", ", ".join(shares)
    if repairs := data.corpus.counts("repairs"):
        yield "Repairs", ", ".join(f"{name} ({count:,})" for name, count in repairs.items())
    yield "Steps", _steps(setup)
    part, item = data.corpus.locate(next((int(one[0]) for one in data.training if len(one)), 0))
    sample = part.samples(item)[0]
    yield from describe_sample(sample, setup.processor.tokenizer)
    if DEBUG in os.environ:  # `data show --ids` cannot show stored packs
        yield from id_rows(sample)


def _other_objectives_keys(setup: TrainSetup) -> Iterator[str]:
    """Yield the keys that are set for an objective other than the run's."""
    sections = {kind.options_key for kind in OBJECTIVES.values()}
    for section in sorted(sections - {setup.objective.options_key, Objective.options_key}):
        changed = changed_fields(getattr(setup.config.model, section))
        yield from (f"model.{section}.{name}" for name in changed)


def _overruled_keys(setup: TrainSetup) -> Iterator[str]:
    """A recipe may set one key of such a pair, and the user the other."""
    trainer, sched = setup.config.trainer, setup.config.model.optim.sched
    if setup.schedule.steps < (trainer.max_steps or 0):
        yield (
            f"trainer.max_epochs={trainer.max_epochs:g} ends the run before trainer.max_steps="
            f"{trainer.max_steps}. Set it to null to train that many steps."
        )
    if sched.warmup_steps and sched.warmup_ratio is not None:
        yield (
            "model.optim.sched.warmup_steps has no effect while warmup_ratio is set. Set that to "
            "null to warm up by steps."
        )


def layout_dependence(setup: TrainSetup, dtype: torch.dtype) -> list[str]:
    """List what makes this run's result depend on its layout."""
    model = setup.config.model
    causes = {
        "dropout": model.hidden_dropout
        or model.attention_dropout
        or (setup.spec.lora and model.peft.lora_tuning.adapter_dropout),
        "rounding below float32": dtype != torch.float32,
        "the experts' balancing loss": setup.spec.decoder.num_moe_experts
        and model.moe_aux_loss_coeff,
    }
    names = [name for name, applies in causes.items() if applies]
    return [*names, *filter(None, [setup.objective.layout_dependence])]
