"""Estimate the memory that a teacher or a reward model takes beside the trained model."""

from dataclasses import replace

from nemo_mm.checkpoint.reward_models import open_reward_model
from nemo_mm.checkpoint.second_spec import resolve_teacher
from nemo_mm.data.batches.stats import BatchStats
from nemo_mm.engine.parallel_dims import ParallelDims
from nemo_mm.models.family import PLAIN
from nemo_mm.models.flops import FlopsModel
from nemo_mm.planning.memory import Memory, MemoryEstimator


class SecondModelEstimator:
    def __init__(self, own: MemoryEstimator, typical: BatchStats, *, is_teacher: bool) -> None:
        self.spec, self._own, self._typical, self._is_teacher = own.spec, own, typical, is_teacher
        self._flops = FlopsModel.of(own.spec, own.model, own.vocabulary.size)

    @classmethod
    def of_teacher(
        cls, student: MemoryEstimator, typical: BatchStats
    ) -> "SecondModelEstimator | None":
        """Return None if the objective has no teacher."""
        if (spec := resolve_teacher(student.model)) is None:
            return None
        settings = student.model.for_second_model("")
        settings.mm_cfg.freeze_mm_mlp_adapter = True
        vocabulary = replace(student.vocabulary, trained_ids=())
        own = MemoryEstimator(spec, vocabulary, settings, student.value_bytes, student.on_gpu)
        return cls(own, typical, is_teacher=True)

    @classmethod
    def of_reward_model(
        cls, location: str, policy: MemoryEstimator, typical: BatchStats
    ) -> "SecondModelEstimator":
        saved = open_reward_model(policy.model, location)
        spec, settings = saved.processor.spec, saved.config.model
        own = MemoryEstimator(spec, saved.vocabulary, settings, policy.value_bytes, policy.on_gpu)
        return cls(own, typical, is_teacher=False)

    def added_to(
        self, memory: list[Memory], dims: ParallelDims, batch: BatchStats, count: int
    ) -> list[Memory]:
        """Add this model to each stage's memory, for `count` micro-batches like `batch`."""
        own_dims, own = dims.for_decoder(self.spec.decoder), self._own
        layers, totals = self._flops.balance(dims, self._typical), []
        for stage, trained in enumerate(memory):
            weights = own.stage(own_dims, layers, stage, batch, 1, False).weights
            # Without a backward pass, it holds the activations of only one layer at a time.
            passing = own.stage(own_dims, [1] * dims.stages, stage, batch, 1, False)
            activations = max(trained.activations, passing.activations)
            if self._is_teacher and self.spec.family == PLAIN:
                # It runs in the midst of the student's pass.
                activations = trained.activations + passing.activations
            elif self._is_teacher and stage == dims.pp - 1:
                # The whole step's final hidden states wait here.
                values = count * batch.targets / dims.cp * self.spec.decoder.hidden_size
                activations += int(values * own.value_bytes)
            totals.append(
                trained._replace(weights=trained.weights + weights, activations=activations)
            )
        return totals
