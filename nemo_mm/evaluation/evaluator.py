"""Answer records in batches, and score each answer."""

import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from nemo_mm.data.conversation import LeftOutError
from nemo_mm.data.processor import Processor
from nemo_mm.data.records import Problem
from nemo_mm.data.sample import Sample
from nemo_mm.errors import DataError
from nemo_mm.evaluation.cases import Case
from nemo_mm.evaluation.metrics import BUILT_IN
from nemo_mm.evaluation.scoring import Judged, Metric
from nemo_mm.inference.generation import Sampling
from nemo_mm.inference.prompts import describe_media, prompt_sample
from nemo_mm.inference.replicas import Replicas
from nemo_mm.inference.rollout import Prompt
from nemo_mm.inference.texts import Answer, answer_on_replicas, unloaded_prompt
from nemo_mm.rewards.time_limit import TimedRunner
from nemo_mm.utils.progress import counting

if TYPE_CHECKING:  # it loads Megatron
    from nemo_mm.inference.local_rollout import LocalRollout

log = logging.getLogger(__name__)
Losses = Callable[[Sequence[Prompt], Sequence[Sample | None]], list[tuple[float, int]]]
_KEPT_BYTES = 1 << 30


@dataclass(frozen=True, kw_only=True)
class Result:
    """One record's result. The answer is to its last question, given the true earlier rounds."""

    case: Case
    answer: str
    was_cut: bool
    """Whether the answer has reached the limit on new tokens."""
    scores: dict[str, float | None]
    loss: float
    """The mean loss over the record's trained tokens."""
    trained_tokens: int


def mean_scores(results: Sequence[Result]) -> dict[str, float]:
    """Return each metric's mean over the records that it has judged, or NaN if there are none."""
    means = {}
    for name in results[0].scores if results else ():
        values = [value for one in results if (value := one.scores[name]) is not None]
        means[name] = float(np.mean(values)) if values else float("nan")
    return means


@dataclass(kw_only=True)
class Evaluator:
    """All ranks call its methods together, and get the same results."""

    processor: Processor
    replicas: Replicas
    metrics: Sequence[Metric]
    sampling: Sampling
    batch_size: int
    """How many records the replicas answer at a time, all together."""
    patience_seconds: float
    """How long a user's function may take over one answer."""
    keeps_tower_output: bool = False
    """Whether the tower is the same in all calls, so that its output may serve the later ones."""
    _kept: dict[Case, dict[int, Tensor]] = field(default_factory=dict)
    _kept_bytes: int = 0

    def try_metrics(self, cases: Sequence[Case]) -> None:
        """Raise now if a built-in metric cannot read an expected answer, and not hours later."""
        built_in = [metric for metric in self.metrics if metric.name in BUILT_IN]
        self._score(cases, [Answer("", np.zeros(0, np.int64), True)] * len(cases), built_in, ())

    def evaluate(
        self,
        cases: Sequence[Case],
        rollout: "LocalRollout",
        losses: Losses | None = None,
        title: str = "Evaluating",
    ) -> tuple[list[Result], list[Problem]]:
        """Return the results, and apart from them the records whose media are broken."""
        results, problems = list[Result](), list[Problem]()
        columns = {name for case in cases for name in case.columns}
        with counting(title, "records", is_shown=self.replicas.is_rank_zero) as advance:
            for start in range(0, len(cases), self.batch_size):
                batch = cases[start : start + self.batch_size]
                for one in self._run_batch(batch, rollout, losses, columns):
                    (problems if isinstance(one, Problem) else results).append(one)  # type: ignore[arg-type]
                advance(len(batch))
        return results, problems

    def _run_batch(
        self,
        cases: Sequence[Case],
        rollout: "LocalRollout",
        losses: Losses | None,
        columns: set[str],
    ) -> list[Result | Problem]:
        with self.replicas.failing_together():
            prompts = list(map(self._prompt, cases))
            samples = [self._with_answer(case) if losses else None for case in cases]
        answers = answer_on_replicas(rollout, self.processor, self.replicas, prompts, self.sampling)
        samples = [None if isinstance(a, str) else s for a, s in zip(answers, samples, strict=True)]
        measured = losses(prompts, samples) if losses else [(0.0, 0)] * len(cases)
        scores = self._score(cases, answers, self.metrics, columns)
        outcomes: list[Result | Problem] = []
        for at, (case, answer) in enumerate(zip(cases, answers, strict=True)):
            self._keep(case, prompts[at])
            if isinstance(answer, str):
                outcomes.append(Problem(case.reader.file.name, case.index, None, answer))
                continue
            outcomes.append(
                Result(
                    case=case,
                    answer=answer.text,
                    was_cut=not answer.is_finished,
                    scores=scores[at],
                    loss=measured[at][0],
                    trained_tokens=measured[at][1],
                )
            )
        return outcomes

    def _prompt(self, case: Case) -> Prompt:
        library = case.reader.library
        try:
            if case.asked.prompt:
                prompt = unloaded_prompt(
                    library, prompt_sample(case.asked, self.processor, library)
                )
            else:  # a plain text has only a loss
                whole = self.processor.sample(case.asked, describe_media(case.asked, library))
                prompt = replace(unloaded_prompt(library, whole), count=0)
        except DataError as error:
            raise DataError(f"{case.place}: {error}") from error
        return replace(prompt, tower_output=dict(self._kept.get(case, {})))

    def _with_answer(self, case: Case) -> Sample | None:
        """Return the sample for the loss. A record may come without an answer that could train."""
        if not case.expected.strip():
            return None
        answered = replace(case.conversation, for_rewards=None)
        try:
            return self.processor.sample(answered, describe_media(answered, case.reader.library))
        except LeftOutError as error:
            log.warning("%s has no loss: %s.", case.place, error)
            return None

    def _keep(self, case: Case, prompt: Prompt) -> None:
        """Keep the tower's output on the host. The ranks of a tower all come to the same choice."""
        outputs = prompt.tower_output or {}
        size = sum(output.nbytes for output in outputs.values())
        has_room = self._kept_bytes + size <= _KEPT_BYTES
        if self.keeps_tower_output and case not in self._kept and has_room:
            self._kept[case] = {at: one.to("cpu", copy=True) for at, one in outputs.items()}
            self._kept_bytes += size

    def _score(
        self,
        cases: Sequence[Case],
        answers: Sequence[Answer | str],
        metrics: Sequence[Metric],
        columns: Sequence[str] | set[str],
    ) -> list[dict[str, float | None]]:
        """Score on one rank, since a user's function need not give the same value twice."""
        scores: list[dict[str, float | None]] = []
        with (
            self.replicas.failing_together(),
            closing(TimedRunner(self.patience_seconds)) as runner,
        ):
            for case, answer in zip(cases, answers, strict=True):
                scores.append(dict.fromkeys(metric.name for metric in metrics))
                if self.replicas.is_rank_zero and case.asked.prompt and isinstance(answer, Answer):
                    judged = Judged(case, answer, columns, runner)
                    scores[-1] = {metric.name: metric.score(judged) for metric in metrics}
        return self.replicas.of_rank_zero(scores)
