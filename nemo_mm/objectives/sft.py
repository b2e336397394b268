"""Supervised fine-tuning: minus the log-probability of every trained token."""

from torch import Tensor


def sum_by_answer(values: Tensor, target_answers: Tensor, answers: int) -> Tensor:
    """[targets, ...] to [answers, ...]."""
    return values.new_zeros(answers, *values.shape[1:]).index_add(0, target_answers, values)


def answer_losses(log_probs: Tensor, target_answers: Tensor, answers: int) -> Tensor:
    """[answers]: the summed loss of each. The step divides by its count of trained tokens."""
    return sum_by_answer(-log_probs, target_answers, answers)
