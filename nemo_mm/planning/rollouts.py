"""Count what sampled completions add to a plan: their tokens, their keys, and the cache."""

from collections.abc import Sequence
from dataclasses import dataclass

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import DecoderSpec
from nemo_mm.data.batches.stats import BatchStats
from nemo_mm.engine.parallel_dims import ParallelDims
from nemo_mm.objectives.base import make_objective
from nemo_mm.planning.memory import Memory


@dataclass(frozen=True)
class GroupEstimator:
    """A group is a prompt with its completions, which are taken to reach their limit."""

    completions: int
    length: int
    cache_bytes: int

    @classmethod
    def of(cls, model: ModelConfig) -> "GroupEstimator | None":
        options = make_objective(model).rollout
        if not (options and model.reads_prompts):  # else the data's answers stand for them
            return None
        cache_bytes = int(model.generation_cache_gib * 2**30)
        return cls(options.completions, options.sampling.max_completion_length, cache_bytes)

    def whole(self, prompt: BatchStats) -> BatchStats:
        answers = self.completions * self.length
        pairs = prompt.squared_lengths + answers * (2 * prompt.tokens + self.length)
        return prompt._replace(
            tokens=prompt.tokens + answers, squared_lengths=pairs, targets=answers
        )

    def smallest_part(self, prompt: BatchStats, limit: int) -> BatchStats:
        """Describe one completion with its prompt, as dense in targets as a whole group."""
        whole, tokens = self.whole(prompt), min(prompt.tokens + self.length, limit)
        return BatchStats(tokens, tokens**2, prompt.frames, tokens * whole.targets / whole.tokens)

    def added_to(
        self,
        memory: Sequence[Memory],
        dims: ParallelDims,
        layers: Sequence[int],
        decoder: DecoderSpec,
        prompt: BatchStats,
        batch: BatchStats,
        value_bytes: int,
        is_recomputed: bool,
    ) -> list[Memory]:
        """Add the prompt's keys, which each completion gathers, and make room for the cache."""
        token_bytes = 2 * decoder.num_query_groups * decoder.kv_channels * value_bytes / dims.tp
        gathered = batch.targets / self.length * prompt.tokens * token_bytes
        stages = []
        for stage, own in enumerate(memory):
            depth = 1 if is_recomputed else sum(layers[stage :: dims.pp]) * (dims.pp - stage)
            # The cache is gone before the training pass begins.
            activations = max(own.activations + int(depth * gathered), self.cache_bytes)
            stages.append(own._replace(activations=activations))
        return stages
