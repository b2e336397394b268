"""Give each sample a partner of another record, whose answer KTO puts after the sample's prompt."""

import logging

import numpy as np

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.data.dataset import RunData
from nemo_mm.data.order import permutation
from nemo_mm.data.pairs import join_sides
from nemo_mm.data.sample import IGNORE_INDEX, Ids, Sample

log = logging.getLogger(__name__)

_STREAM = 1 << 20  # no dataset's order is drawn from this stream of the seed


class Partners:
    """A sample keeps its partner for the whole run, so that the reference's scores can be cached.

    Training and validation samples never meet. A stream's samples are not known ahead, so they find
    their partners within their step.
    """

    def __init__(self, data: RunData, model: ModelConfig) -> None:
        self._corpus, self._seed, self._limits = data.corpus, model.seed, model.pair_limits
        self._longest = min(model.encoder_seq_length, self._limits.max_length or np.inf)
        self._fixed: Ids | None = None
        if model.data.streaming:
            if model.global_batch_size == 1:
                log.warning("KTO's baseline stays 0, since a stream's steps have one sample each.")
            return
        self._fixed, records = np.arange(len(data.corpus)), data.corpus.records()
        training = np.concatenate(data.training)
        for items in (training, data.validation):
            self._fixed[items] = items[draw_partners(records[items], model.seed)]
        if self._fixed[training[0]] == training[0]:
            log.warning("KTO's baseline stays 0, since the training data is a single record.")

    def of(self, items: Ids) -> dict[int, int]:
        """Return the partner of each of a step's items. One that can have none gets itself."""
        if self._fixed is not None:
            partners = self._fixed[items]
        else:
            numbers: dict[object, int] = {}
            places = (self._corpus.problem(item, "")[:2] for item in items.tolist())
            records = np.array([numbers.setdefault(place, len(numbers)) for place in places])
            partners = items[draw_partners(records, self._seed)]
        return dict(zip(items.tolist(), partners.tolist(), strict=True))

    def mismatched(self, sample: Sample, partner: int) -> Sample:
        """Return the sample's prompt with the partner's answer, which is cut if it is too long."""
        part, local = self._corpus.locate(partner)
        (other,) = part.samples(local)
        border, start = _answer_start(sample), _answer_start(other)
        answer = slice(start, start + int(max(self._longest, len(sample.tokens))) - border)
        return Sample(
            np.concatenate([sample.tokens[:border], other.tokens[answer]]),
            np.concatenate([sample.labels[:border], other.labels[answer]]),
            sample.media,
            sample.placeholders,
        )

    def paired(self, sample: Sample, mismatched: Sample) -> Sample:
        """Join a sample and its mismatched one, so that the reference computes the prompt once."""
        shared = _answer_start(sample) if self._limits.shared_prompts else 0
        return join_sides([sample, mismatched], shared)


def draw_partners(records: Ids, seed: int) -> Ids:
    """Return the index of each sample's partner, given the number of each sample's record.

    The records are shuffled into a ring, and a record's n-th sample takes the n-th of the next
    record. If there is only one record, each sample gets itself.
    """
    _, record_of, sizes = np.unique(records, return_inverse=True, return_counts=True)
    by_record, starts = np.argsort(record_of, kind="stable"), sizes.cumsum() - sizes
    ring = permutation(len(sizes), seed, _STREAM)
    following = np.empty_like(ring)
    following[ring] = np.roll(ring, -1)
    within = np.argsort(by_record) - starts[record_of]
    other = following[record_of]
    return by_record[starts[other] + within % sizes[other]]


def _answer_start(sample: Sample) -> int:
    return int((sample.labels[1:] != IGNORE_INDEX).argmax()) + 1
