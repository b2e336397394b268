"""Turn the module's logits into the fields of a `HeadOutput`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.head_output import STATISTICS
from nemo_mm.engine.jsd import TeacherTargets, terms_of_logits

_CHUNK_LOGITS = 1 << 26
_FIELDS = ("log_probs", "mean_logits", "log_sum_squared_probs")


def head_fields(logits: Sequence[Tensor], batch: DeviceBatch) -> dict[str, Tensor]:
    """Compute the fields that the batch asks for, from each sequence's [targets, vocabulary].

    Only one chunk's logits are held in float32 at any time.
    """
    fields = {"logits": torch.cat(list(logits)).float()} if "logits" in batch.outputs else {}
    rows = max(_CHUNK_LOGITS // (8 if batch.teacher else 1) // logits[0].shape[1], 1)
    chunks = [chunk for of_sequence in logits for chunk in of_sequence.split(rows)]
    if batch.teacher:
        fields |= _divergences(chunks, batch.teacher)
    if not batch.outputs - {"logits"}:
        return fields
    targets = batch.put(batch.host.targets).split(list(map(len, chunks)))
    options = {"temperature": batch.temperature, "vocabulary": batch.vocabulary}
    score = partial(recomputed, _score, with_statistics=bool(batch.outputs & STATISTICS), **options)
    log_probs, *statistics = torch.cat(list(map(score, chunks, targets))).unbind(1)
    return fields | dict(zip(_FIELDS, [log_probs, *map(Tensor.detach, statistics)], strict=False))


def recomputed(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Call a function, and keep only its arguments for the backward pass."""
    if not torch.is_grad_enabled():
        return function(*arguments, **options)
    return checkpoint(partial(function, **options), *arguments, use_reentrant=False)


def _divergences(chunks: Sequence[Tensor], teacher: TeacherTargets) -> dict[str, Tensor]:
    common, options = teacher.common_tokens, (teacher.beta, teacher.temperature)
    theirs = teacher.logits(slice(None)).split(list(map(len, chunks)))
    terms = torch.cat(
        [
            recomputed(terms_of_logits, own[:, :common], other[:, :common], *options)
            for own, other in zip(chunks, theirs, strict=True)
        ]
    )
    return {"divergences": terms[:, 0], "entropies": terms[:, 2].detach()}


def _score(
    logits: Tensor,
    targets: Tensor,
    with_statistics: bool,
    temperature: float,
    vocabulary: int | None,
) -> Tensor:
    """Return [targets, fields], in the order of `_FIELDS`."""
    logits = logits[:, :vocabulary].float()
    log_probs = (logits if temperature == 1 else logits / temperature).log_softmax(1)
    columns = [log_probs.gather(1, targets[:, None])[:, 0]]
    if with_statistics:
        with torch.no_grad():
            columns += [logits.mean(1), (2 * log_probs).logsumexp(1)]
    return torch.stack(columns, 1)
