"""Supervised fine-tuning: minus the log-probability of every trained token."""

from torch import Tensor


def answer_losses(log_probs: Tensor, target_answers: Tensor, answers: int) -> Tensor:
    """[answers]: the summed loss of each. The step divides by its count of trained tokens."""
    return log_probs.new_zeros(answers).index_add(0, target_answers, -log_probs)
