"""What a user should know before step 1."""

import logging
import textwrap
from collections import Counter
from collections.abc import Iterator

import torch

from nemo_mm.config.architecture import PARTS
from nemo_mm.config.checkpoint import Checkpoint
from nemo_mm.config.preference_schema import COUPLES_PAIRS
from nemo_mm.data.batches.plan import BatchLayout
from nemo_mm.data.excerpts import describe_sample
from nemo_mm.engine.runtime import Runtime
from nemo_mm.models.assembly import Model
from nemo_mm.training.job import Job

log = logging.getLogger(__name__)
_EXAMPLE_WIDTH = 240


def announce(job: Job, runtime: Runtime, model: Model, saved: Checkpoint | None) -> None:
    """A collective."""
    own = model.count_parameters() if runtime.data_rank == 0 else Counter()
    counts: Counter[tuple[str, bool]] = sum(runtime.gather(own), Counter())
    if not runtime.is_leader:
        return
    split = f", layers per stage {job.layers}" if job.layout.pipeline > 1 else ""
    rows = [
        ("Machine", str(runtime.machine)),
        ("Layout", f"{job.layout}{split}"),
        *_parts(job, counts),
        *_data(job),
        (
            "Run",
            f"{job.config.exp_manager.run_folder}"
            + (f", resumed from {saved.folder}" if saved else ""),
        ),
    ]
    if varying := _layout_dependence(job, runtime):
        rows.append(("Note", f"The result depends on the layout through {' and '.join(varying)}."))
    log.info("%s", "\n".join(f"{name:<11}{text}" for name, text in rows))
    if job.config.model.objective == "dpo" and _holds_one_pair(job):
        log.warning("With one pair in a micro-batch, the `aot` losses equal `sigmoid`.")


def _holds_one_pair(job: Job) -> bool:
    model, typical = job.config.model, job.data.corpus.lengths.mean()
    layout = BatchLayout.of(model, job.layout, job.costs)
    pairs = min(layout.samples or layout.tokens / typical, model.global_batch_size / layout.ranks)
    return model.dpo.loss_type.startswith("aot") and pairs < 2


def _parts(job: Job, counts: Counter[tuple[str, bool]]) -> Iterator[tuple[str, str]]:
    for part, title in PARTS.items():
        origin = job.architecture.origin_of(part)
        start = origin.source.name if origin else "zero" if part == "new_rows" else "random weights"
        for state, is_trained in (("trained", True), ("frozen", False)):
            if count := counts[part, is_trained]:
                yield title, f"{count:,} {state} parameters, from {start}"


def _data(job: Job) -> Iterator[tuple[str, str]]:
    data, model, size = job.data, job.config.model, job.order.epoch_size
    unit = (
        "packs"
        if model.data.packed_sequence
        else "samples"
        if model.objective == "sft"
        else "pairs"
    )
    epochs = job.schedule.steps * model.global_batch_size / size
    cut = f", {count:,} cut short" if (count := data.corpus.fact("was_cut").sum()) else ""
    yield (
        "Data",
        f"{size:,} {unit} to train and {len(data.validation):,} to validate{cut}, template "
        f"{job.processor.template.name}",
    )
    if len(data.training) > 1:
        weights = model.data.concat_sampling_probabilities or [
            len(items) for items in data.training
        ]
        shares = (
            f"{name} {weight / sum(weights):.1%}"
            for name, weight in zip(data.corpus.names, weights, strict=False)
        )
        yield "Mix", ", ".join(shares)
    if repairs := data.corpus.tally("repairs"):
        yield "Repairs", ", ".join(f"{name} ({count:,})" for name, count in repairs.items())
    yield (
        "Steps",
        f"{job.schedule.steps:,} of {model.global_batch_size} {unit}, or {epochs:.3g} epoch(s)",
    )
    part, item = data.corpus.locate(int(data.training[0][0]))
    for name, text in describe_sample(part.samples(item)[0], job.processor.tokenizer):
        yield name, textwrap.shorten(text, _EXAMPLE_WIDTH, placeholder=" ...")


def _layout_dependence(job: Job, runtime: Runtime) -> list[str]:
    model = job.config.model
    causes = {
        "dropout": model.hidden_dropout
        or model.attention_dropout
        or (job.architecture.lora and model.peft.lora_tuning.adapter_dropout),
        "rounding below float32": runtime.machine.dtype != torch.float32,
        "the experts' balancing loss": job.architecture.decoder.num_moe_experts
        and model.moe_aux_loss_coeff,
        f"{model.dpo.loss_type}, which couples the pairs of a micro-batch": model.objective == "dpo"
        and model.dpo.loss_type in COUPLES_PAIRS,
    }
    return [name for name, applies in causes.items() if applies]
