"""Turn a replica's prompts and their completions into the micro-batches of a step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from nemo_mm.data.batches.context_parts import context_part
from nemo_mm.data.batches.loader import StepBatch
from nemo_mm.data.batches.prompts import Packed, PromptLoader
from nemo_mm.data.groups import with_answers
from nemo_mm.data.sample import Ids, Pixels, Sample
from nemo_mm.engine.device_batch import DeviceBatch, SampledTokens
from nemo_mm.engine.runtime import Runtime
from nemo_mm.inference.rollout import Completion, Prompt
from nemo_mm.training.setup import TrainSetup
from nemo_mm.training.totals import LossReport


@dataclass(frozen=True, kw_only=True)
class SampledStep(StepBatch):
    """Its items are all that the step has drawn, also those that dynamic sampling has dropped."""

    on_device: list[DeviceBatch]
    idle: list[LossReport] = field(default_factory=list)
    """What the completions without a gradient add to the totals. They are not computed."""
    metrics: Mapping[str, float] = field(default_factory=dict)


@dataclass(eq=False)
class Sampled:
    """Holds one of this replica's prompts, with all that has become known of it."""

    item: int
    prompt: Prompt
    whole: Sample
    """The sample as the data has it, with any answer."""
    pixels: list[Pixels]
    completions: Sequence[Completion] = ()
    advantages: NDArray[np.float64] | None = None
    notes: dict[str, list[str]] = field(default_factory=dict)
    """As in `Group`."""


class _Run(NamedTuple):
    """Holds some of a prompt's completions, which share a micro-batch and one copy of it."""

    of: Sampled
    numbers: list[int]
    sample: Sample


class StepPacker:
    def __init__(self, setup: TrainSetup, runtime: Runtime, loader: PromptLoader) -> None:
        assert setup.objective.rollout is not None
        self._options, self._runtime, self._loader = setup.objective.rollout, runtime, loader
        self._vocabulary = min(len(setup.processor.tokenizer), setup.vocabulary.size)
        self._summed = setup.objective.summed

    def pack(self, step: StepBatch, prompts: Sequence[Sampled]) -> SampledStep:
        """Pack the completions, or the data's answers where there are none. All ranks call this."""
        runs = [run for sampled in prompts for run in self._runs(sampled)]
        samples, items = [run.sample for run in runs], [run.of.item for run in runs]
        plan = self._loader.plan(samples)
        count = int(self._runtime.all_reduce_max([len(plan)])[0])  # the replicas run in step
        plan += [[] for _ in range(count - len(plan))]
        batches = [self._on_device(self._loader.pack(one, samples, items), runs) for one in plan]
        idle = self._idle(prompts) if self._options.judge and prompts else []
        return SampledStep(**vars(step), on_device=batches, idle=idle)

    def _trained_lengths(self, sampled: Sampled) -> Ids:
        masks = self._options.masks_truncated
        return np.array(
            [0 if masks and not c.is_finished else len(c.ids) for c in sampled.completions]
        )

    def _is_computed(self, sampled: Sampled) -> NDArray[np.bool_]:
        is_trained, judge = self._trained_lengths(sampled) > 0, self._options.judge
        if judge and sampled.advantages is not None:
            return is_trained & judge.has_gradient(sampled.advantages)
        return is_trained

    def _runs(self, sampled: Sampled) -> list[_Run]:
        if not sampled.completions:
            return [_Run(sampled, [], sampled.whole)]
        numbers, prompt = np.flatnonzero(self._is_computed(sampled)).tolist(), sampled.prompt.sample
        answers = [sampled.completions[number].ids for number in numbers]
        return [
            _Run(sampled, numbers[part], with_answers(prompt, answers[part]))
            for part in self._loader.within_limit(prompt, answers)
        ]

    def _on_device(self, packed: Packed, runs: Sequence[_Run]) -> DeviceBatch:
        place, host = self._loader.place, packed.batch
        owners = [(runs[run].of, number) for run, number in packed.media]
        if not place.stage:
            host = replace(host, pixels=[sampled.pixels[number] for sampled, number in owners])
        encoded = {
            at: (sampled.prompt.tower_output or {}).get(number)
            for at, (sampled, number) in enumerate(owners)
            if host.media[at].kind != "audio"
        }
        known = {at: output for at, output in encoded.items() if output is not None}
        batch = DeviceBatch(
            host,
            self._runtime.machine.device,
            tower_output=known if len(known) == len(encoded) else {},
        )
        if place.cp_size > 1:
            batch.part = context_part(host, place.cp_rank, place.cp_size, self._loader.limits)
        if self._options.judge:
            batch.temperature = self._options.sampling.temperature
            batch.vocabulary = self._vocabulary
            batch.sampled = _sampled_tokens(batch, [runs[at] for at in packed.samples])
        return batch

    def _idle(self, prompts: Sequence[Sampled]) -> list[LossReport]:
        assert self._options.judge is not None
        by_prompt = [self._trained_lengths(one)[~self._is_computed(one)] for one in prompts]
        items = np.repeat([one.item for one in prompts], list(map(len, by_prompt)))
        weights, sums = self._options.judge.idle_terms(np.concatenate(by_prompt))
        values = {
            name: torch.tensor(sums.get(name, np.zeros(len(items))), dtype=torch.float32)
            for name in ("loss", *self._summed)
        }
        device = self._runtime.machine.device
        return [LossReport(items, weights, {name: v.to(device) for name, v in values.items()})]


def _sampled_tokens(batch: DeviceBatch, runs: Sequence[_Run]) -> SampledTokens:
    advantages, log_probs = list[float](), [np.empty(0, np.float32)]
    for sampled, numbers, _ in runs:
        assert sampled.advantages is not None
        advantages += sampled.advantages[numbers].tolist()
        log_probs += [sampled.completions[number].log_probs for number in numbers]
    return SampledTokens(
        batch.put(np.array(advantages, np.float32)), batch.put(np.concatenate(log_probs))
    )
