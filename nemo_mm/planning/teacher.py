"""Estimate the memory that a teacher takes beside the student."""

from dataclasses import replace

from nemo_mm.checkpoint.second_spec import resolve_teacher
from nemo_mm.config.model_spec import ModelSpec
from nemo_mm.data.batches.stats import BatchStats
from nemo_mm.engine.parallel_dims import ParallelDims
from nemo_mm.models.family import PLAIN
from nemo_mm.models.flops import FlopsModel
from nemo_mm.planning.memory import Memory, MemoryEstimator


class TeacherEstimator:
    def __init__(self, spec: ModelSpec, student: MemoryEstimator, typical: BatchStats) -> None:
        self.spec, self._typical = spec, typical
        settings = student.model.for_second_model("")
        settings.mm_cfg.freeze_mm_mlp_adapter = True
        vocabulary = replace(student.vocabulary, trained_ids=())
        self._flops = FlopsModel.of(spec, settings, vocabulary.size)
        self._estimator = MemoryEstimator(
            spec, vocabulary, settings, student.value_bytes, student.on_gpu
        )

    @classmethod
    def beside(cls, student: MemoryEstimator, typical: BatchStats) -> "TeacherEstimator | None":
        """Return None if the objective has no teacher."""
        spec = resolve_teacher(student.model)
        return cls(spec, student, typical) if spec else None

    def added_to(
        self, students: list[Memory], dims: ParallelDims, batch: BatchStats, count: int
    ) -> list[Memory]:
        """Add the teacher to each stage's memory, for `count` micro-batches like `batch`."""
        own_dims, estimator = dims.for_decoder(self.spec.decoder), self._estimator
        layers, totals = self._flops.balance(dims, self._typical), []
        for stage, student in enumerate(students):
            weights = estimator.stage(own_dims, layers, stage, batch, 1, False).weights
            # Without a backward pass, it holds the activations of only one layer at a time.
            passing = estimator.stage(own_dims, [1] * dims.stages, stage, batch, 1, False)
            if self.spec.family == PLAIN:  # it runs in the midst of the student's pass
                activations = student.activations + passing.activations
            else:
                activations = max(student.activations, passing.activations)
                if stage == dims.pp - 1:  # the whole step's final hidden states wait here
                    values = count * batch.targets / dims.cp * self.spec.decoder.hidden_size
                    activations += int(values * estimator.value_bytes)
            totals.append(
                student._replace(weights=student.weights + weights, activations=activations)
            )
        return totals
