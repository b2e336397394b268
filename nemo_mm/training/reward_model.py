"""Score completions with a reward model, which lies on the policy's ranks under its layout."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_mm.checkpoint.reward_models import check_reward_layout, open_reward_model
from nemo_mm.checkpoint.saved_model import SavedModel
from nemo_mm.checkpoint.weights import WeightLoader
from nemo_mm.config.data_schema import SourceOptions
from nemo_mm.data.batches.context_parts import context_part
from nemo_mm.data.batches.micro_batch import ALIGNMENT, MicroBatch, collate
from nemo_mm.data.conversation import Message
from nemo_mm.data.groups import Group
from nemo_mm.data.processor import Processor
from nemo_mm.data.sample import Sample
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.head_output import HeadOutput
from nemo_mm.engine.runtime import Runtime
from nemo_mm.errors import DataError
from nemo_mm.models.family import PLAIN
from nemo_mm.models.flops import batch_limits
from nemo_mm.objectives.base import make_objective
from nemo_mm.rewards.names import KEY
from nemo_mm.training.second_model import SecondModel, SecondModelSource
from nemo_mm.training.setup import TrainSetup


@dataclass(frozen=True)
class _SavedSource(SecondModelSource):
    """The model is opened as `nemo-mm score` opens it, with its own settings and tokenizer."""

    saved: SavedModel

    def weights(self) -> WeightLoader:
        return self.saved.weights

    def processor(self) -> Processor:
        return self.saved.processor


def reward_model_source(setup: TrainSetup, location: str) -> _SavedSource:
    """Open it and check it against the layout. No weight is read yet."""
    policy = setup.config.model
    saved = open_reward_model(policy, location)
    spec = saved.processor.spec
    check_reward_layout(location, spec, setup.dims)
    settings = replace(
        saved.config.model,
        restore_from_path=location,
        compile_kernels=policy.compile_kernels,
        moe_grouped_gemm=policy.moe_grouped_gemm,
    )
    return _SavedSource(setup, KEY, settings, spec, saved)


class RewardModel:
    """All ranks call its methods together, those of one replica with the same groups."""

    def __init__(self, setup: TrainSetup, runtime: Runtime, location: str) -> None:
        self._location, self._runtime = location, runtime
        with runtime.raise_on_all_ranks():
            source = reward_model_source(setup, location)
        with runtime.raise_on_all_ranks():
            self._model = SecondModel(source, runtime, None, source.saved.vocabulary)
        self._processor, self._objective = source.processor(), make_objective(source.settings)
        self._library = self._processor.library(SourceOptions(), Path())
        self._limits = batch_limits(setup.config.model, setup.dims, setup.flops)
        self._alignment = math.lcm(ALIGNMENT, setup.dims.token_multiple(False)) * setup.dims.cp
        self._shares_prompts = source.spec.family != PLAIN

    def score(self, groups: Sequence[Group]) -> list[NDArray[np.float64]]:
        """Return each group's rewards [completions], summed over the model's dimensions."""
        runtime = self._runtime
        with runtime.raise_on_all_ranks():
            batches = [batch for group in groups for batch in self._micro_batches(group)]
        # The replicas make equally many passes, since they may share their experts.
        most, multiple = runtime.all_reduce_max([len(batches)])[0], self._limits.count_multiple
        count = math.ceil(most / multiple) * multiple
        batches += [collate([], self._alignment) for _ in range(count - len(batches))]
        on_device = list(map(self._on_device, batches))
        read = self._model.forward(on_device, ["scores"], self._read) if count else []
        values = torch.cat(read).tolist() if read and runtime.reports_metrics else []
        gathered = runtime.gather((runtime.dp_rank, values))
        flat = [value for replica, some in gathered if replica == runtime.dp_rank for value in some]
        ends = np.cumsum([len(group.completions) for group in groups], dtype=int)
        return np.split(np.array(flat, np.float64), ends)[:-1]

    def _read(self, output: HeadOutput, batch: DeviceBatch) -> Tensor:
        by_dimension = self._objective.named_scores(output, batch).values()
        return torch.stack(list(by_dimension)).double().sum(0)

    def _micro_batches(self, group: Group) -> Iterator[MicroBatch]:
        """Render the decoded text and the media anew, as this model's processor has them."""
        library, conversation = self._library, group.conversation
        library.stores = group.library.stores
        try:
            media = library.describe_all(conversation.media())
            answered = (
                replace(conversation, response=[Message("assistant", text)])
                for text in group.completions
            )
            samples = [self._processor.for_scoring(one, media) for one in answered]
            pixels = [] if self._runtime.pp_rank else [library.load(item) for item in media]
        except DataError as error:
            raise DataError(
                f"The reward model {self._location} cannot score {group.place}: {error}."
            ) from error
        for run in self._within_limit(samples):
            batch = collate(
                list(enumerate(run)), self._alignment, share_prefixes=self._shares_prompts
            )
            shown = [pixels[media.index(item)] for item in batch.media] if pixels else []
            yield replace(batch, pixels=shown)

    def _within_limit(self, samples: list[Sample]) -> Iterator[list[Sample]]:
        """Split the samples into runs that each fit a micro-batch, with one copy of the prompt."""
        shortest = min(sample.length for sample in samples)
        starts = np.stack([sample.tokens[:shortest] for sample in samples])
        shared = int(np.append((starts != starts[0]).any(0), True).argmax())
        shared = shared if self._shares_prompts else 0
        first, used = 0, shared
        for at, sample in enumerate(samples):
            if at > first and used + sample.length - shared > self._limits.tokens:
                yield samples[first:at]
                first, used = at, shared
            used += sample.length - shared
        yield samples[first:]

    def _on_device(self, batch: MicroBatch) -> DeviceBatch:
        runtime, ranks = self._runtime, self._runtime.dims.cp
        part = context_part(batch, runtime.cp_rank, ranks, self._limits) if ranks > 1 else None
        return DeviceBatch(batch, runtime.machine.device, part=part)
