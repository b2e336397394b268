"""Judge each window as it comes, by the limits that hold for all the data read so far."""

from collections.abc import Sequence

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.data.dataset import Corpus, Part, check_trainable
from nemo_mm.data.verdict import Tally, count_skipped, log_notes, warn_of_problems


class WindowJudge:
    def __init__(self, model: ModelConfig, takes_pairs: bool | None) -> None:
        self._model, self._takes_pairs = model, takes_pairs
        self._noted = set[str]()
        self.tally = Tally()

    @property
    def skipped(self) -> int:
        """Return how much of `skip_bad_records` is used up."""
        return count_skipped([], 0, self._model.data, self.tally)

    def admit(self, parts: Sequence[Part], is_counted: bool = False) -> None:
        """Raise if these parts must not be trained on. `is_counted` says that `tally` has them."""
        corpus = Corpus({"": parts})
        if not is_counted:
            problems = corpus.problems()
            count_skipped(problems, len(corpus), self._model.data, self.tally)
            self.tally = self.tally.plus(problems, len(corpus))
            warn_of_problems(problems)
        check_trainable(corpus, self._model.objective, self._takes_pairs)
        warnings, unread = (
            {name: count for name, count in corpus.counts(kind).items() if name not in self._noted}
            for kind in ("warnings", "unread")
        )
        self._noted.update(warnings, unread)
        log_notes(warnings, unread)
