"""Run a teacher beside the student, and give each micro-batch what the student is compared with."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nemo_mm.checkpoint.base_weights import OtherWeightsError
from nemo_mm.checkpoint.manifest import Checkpoint
from nemo_mm.config.parts_schema import TokenizerConfig
from nemo_mm.data.text.tokenizer_files import load_tokenizer
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.jsd import TeacherTargets
from nemo_mm.engine.runtime import Runtime
from nemo_mm.errors import ConfigError
from nemo_mm.models.build import LocalModel
from nemo_mm.models.family import PLAIN
from nemo_mm.models.processing import build_processor
from nemo_mm.objectives.base import TeacherOptions
from nemo_mm.training.changes import FRESH_START
from nemo_mm.training.second_model import SecondModel, SecondModelSource
from nemo_mm.training.setup import TrainSetup

log = logging.getLogger(__name__)
_MOST_NAMES = 5


def admit_teacher(setup: TrainSetup, saved: Checkpoint | None) -> dict[str, Any]:
    """Refuse a teacher that does not suit the student, or the checkpoint. Rank 0 calls this.

    Return what a checkpoint's manifest records of it.
    """
    if (options := setup.objective.teacher) is None:
        return {}
    source = SecondModelSource.resolve(setup, options.key, options.model)
    tokenizer = _own_tokenizer(source)
    common = _count_common_tokens(source, tokenizer.get_vocab())
    _check_media(source, tokenizer)
    record = {"identity": source.identity(), "common_tokens": common}
    if saved and saved.manifest.get("teacher") != record:
        raise OtherWeightsError(
            f"The teacher ({source.name}) is not the one that {saved.folder} was trained with. "
            f"Put back its weights, or name the earlier one. {FRESH_START}"
        )
    _warn_of_unknown_targets(source, common)
    return {"teacher": record}


class Teacher:
    """All ranks call its methods together."""

    def __init__(
        self,
        setup: TrainSetup,
        options: TeacherOptions,
        runtime: Runtime,
        student: LocalModel,
        facts: dict[str, Any],
    ) -> None:
        """Load the teacher. On rank 0, `facts` hold what `admit_teacher` has returned."""
        record = runtime.broadcast(facts.get("teacher"), source=0)
        self._targets = partial(
            TeacherTargets,
            common_tokens=record["common_tokens"],
            beta=options.beta,
            temperature=options.temperature,
        )
        self._is_plain = setup.spec.family == PLAIN
        # With the student's number of vocab rows, each rank holds the same tokens of both heads.
        rows = None if self._is_plain else replace(setup.vocabulary, trained_ids=())
        with runtime.raise_on_all_ranks():
            source = SecondModelSource.resolve(setup, options.key, options.model)
            self._second = SecondModel(source, runtime, student, rows)
        self._last_chunk = self._second.model.chunks[-1]

    def attach_targets(self, batches: Sequence[DeviceBatch]) -> None:
        """Set each batch's `teacher`, on the last stage."""
        for batch, logits in zip(batches, self._logit_functions(batches), strict=False):
            batch.teacher = self._targets(logits=logits)

    def _logit_functions(self, batches: Sequence[DeviceBatch]) -> list[Callable[[slice], Tensor]]:
        if self._is_plain:
            # Such a module may cap or scale its logits, so its hidden states are of no use. It has
            # no pipeline, though, and so can run when its micro-batch is due.
            views = (self._second.view(batch, {"logits"}) for batch in batches)
            return [partial(self._logits_of_module, view) for view in views]
        states = self._second.forward(batches, {"hidden"}, lambda output, _: output.hidden)
        return [partial(self._logits_of_states, hidden) for hidden in states]

    def _logits_of_states(self, hidden: Tensor, targets: slice) -> Tensor:
        return hidden[targets] @ self._last_chunk.output_layer.weight.T

    @torch.no_grad()
    def _logits_of_module(self, batch: DeviceBatch, targets: slice) -> Tensor:
        return self._last_chunk(batch).logits[targets]


def _own_tokenizer(source: SecondModelSource) -> Any:
    """Load the teacher's tokenizer. Only if it has none do the student's settings name one."""
    try:
        return load_tokenizer(TokenizerConfig(), source.spec.tokenizer)
    except ConfigError as error:
        named = source.setup.config.model.tokenizer
        if not (named.type or named.model):
            raise ConfigError(f"{source.name}: {error}") from error
        return load_tokenizer(named, None)


def _count_common_tokens(source: SecondModelSource, theirs: dict[str, int]) -> int:
    """Count the first token ids, which both models have vocab rows for and read alike.

    Either tokenizer may have further special tokens at its end, such as those that we add.
    """
    tokenizer = source.setup.processor.tokenizer.pretrained
    ours, added = tokenizer.get_vocab(), tokenizer.get_added_vocab()
    own_patch, their_patch = source.setup.spec.marks.patch, source.spec.marks.patch
    if own_patch not in theirs:  # an export has renamed the token that features overwrite
        theirs = {own_patch if token == their_patch else token: at for token, at in theirs.items()}
    their_names = {number: token for token, number in theirs.items()}
    our_size, their_size = max(ours.values()) + 1, max(their_names) + 1
    for number, token in sorted((number, token) for token, number in ours.items()):
        is_further = number >= their_size and token in added and token not in theirs
        if theirs.get(token) != number and not is_further:
            other = repr(their_names[number]) if number in their_names else "missing"
            raise ConfigError(
                f"{source.name} has another tokenizer than the student: the token {number} is "
                f"{token!r} for the student, and {other} for the teacher. Choose a teacher with "
                "the same tokens, such as a larger model of the same family."
            )
    rows = min(source.setup.vocabulary.size, max(source.spec.decoder.vocab_size, their_size))
    # Vocab rows without a token count as they do in either model, unless one has a use for them.
    return rows if our_size == their_size else min(rows, our_size, their_size)


def _check_media(source: SecondModelSource, tokenizer: Any) -> None:
    setup = source.setup
    if (source.spec.family == PLAIN) != (setup.spec.family == PLAIN):
        raise ConfigError(
            f"Of the student and {source.name}, only one runs on Megatron's layers. Set "
            "model.route=transformers, and give both as models of transformers or as exports."
        )
    processor = build_processor(source.settings, source.spec, tokenizer, setup.processor.template)
    if not source.takes_same_media(processor):
        raise ConfigError(
            f"{source.name} reads the student's batches, so it must take images of the same size "
            "for as many tokens, and likewise video and audio. Choose a teacher with the student's "
            "processor, such as a larger model of the same family."
        )


def _warn_of_unknown_targets(source: SecondModelSource, common_tokens: int) -> None:
    processor = source.setup.processor
    marks, ends = {*processor.media.special_tokens}, processor.stop_ids()
    unknown = [
        token
        for token, number in processor.tokenizer.pretrained.get_added_vocab().items()
        if number >= common_tokens
        and (number in ends or not (token in marks or token.startswith("<extra_id_")))
    ]
    if unknown:
        log.warning(
            "The teacher does not know %d of the student's tokens, such as %s. They are left out "
            "of the loss, so the student does not learn when to write them.",
            len(unknown),
            ", ".join(unknown[:_MOST_NAMES]),
        )
