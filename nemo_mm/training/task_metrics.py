"""Answer the validation records during training, and score the answers."""

from collections.abc import Collection, Sequence
from typing import Any

from nemo_mm.engine.runtime import Runtime
from nemo_mm.errors import ConfigError
from nemo_mm.evaluation.cases import cases_of_items
from nemo_mm.evaluation.evaluator import Evaluator, mean_scores
from nemo_mm.evaluation.scoring import find_metrics
from nemo_mm.inference.generation import Sampling
from nemo_mm.inference.local_rollout import LocalRollout
from nemo_mm.inference.replicas import Replicas
from nemo_mm.training.setup import TrainSetup


class TaskMetrics:
    """All ranks call its methods together. Answers are greedy, as those of `nemo-mm evaluate`."""

    def __init__(self, setup: TrainSetup, runtime: Runtime, chunks: Sequence[Any]) -> None:
        model, options = setup.config.model, setup.config.model.evaluation
        self._rollout = LocalRollout(chunks, runtime, setup.processor, model)
        self._metrics = find_metrics(options.metrics, model)
        self._evaluator = Evaluator(
            processor=setup.processor,
            replicas=Replicas(runtime),
            metrics=self._metrics,
            sampling=Sampling.greedy_for(model),
            batch_size=model.global_batch_size,
            patience_seconds=setup.config.trainer.timeout_seconds / 2,
            keeps_tower_output=not setup.spec.tower_changes(model),
        )
        with runtime.raise_on_all_ranks():
            items = setup.validation_items()[: options.max_samples]
            self._cases = cases_of_items(setup.data.corpus, items)
        self._evaluator.try_metrics(self._cases)

    def measure(self, taken: Collection[str]) -> dict[str, float]:
        """Return each metric's mean. `taken` are the names of the objective's own metrics."""
        if clashes := [metric.name for metric in self._metrics if metric.name in taken]:
            raise ConfigError(
                f"The objective logs eval_{clashes[0]} itself. Rename that function, or remove it "
                "from model.evaluation.metrics."
            )
        # The pass for the loss has counted the broken media, so here they are only passed over.
        results, _ = self._evaluator.evaluate(self._cases, self._rollout)
        return mean_scores(results)
