"""Decide which tokens of a long sample stay, and which of them are trained."""

from dataclasses import dataclass

import numpy as np

from nemo_mm.data.sample import IGNORE_INDEX, Ids


def infer_seqlen(source: int, target: int, budget: int) -> tuple[int, int]:
    """Split a token budget: a short side survives whole, and two long ones shrink in proportion."""
    if 2 * target < budget:
        cap = budget
    elif 2 * source < budget:
        cap = budget - source
    else:
        cap = budget * target // max(source + target, 1)
    target = min(target, cap)
    return min(source, max(budget - target, 0)), target


@dataclass(frozen=True, kw_only=True)
class Supervision:
    limit: int
    """The maximum number of tokens that a sample keeps."""
    eos_id: int
    proportional: bool = False
    train_on_prompt: bool = False
    mask_history: bool = False
    efficient_eos: bool = False

    def apply(self, tokens: Ids, turns: list[tuple[int, int]]) -> tuple[Ids, Ids, Ids]:
        """Return the tokens and labels after truncation, and each kept token's original index.

        `turns` holds the lengths of each round's source and target.
        """
        labels = self._labels(tokens, turns)
        budget = self.limit - self.efficient_eos
        if len(tokens) <= budget:
            kept: Ids = np.arange(len(tokens))
        else:
            kept = self._shrink(turns, budget) if self.proportional else np.arange(budget)
        tokens, labels = tokens[kept], labels[kept]
        if not self.efficient_eos:
            return tokens, labels, kept
        return np.append(tokens, self.eos_id), np.append(labels, self.eos_id), kept

    def ended(self, answer: Ids) -> Ids:
        return np.append(answer, self.eos_id) if self.efficient_eos else answer

    def cut_pair(self, prompt: Ids, answers: list[Ids]) -> tuple[Ids, list[Ids]]:
        if self.proportional:
            source, target = infer_seqlen(len(prompt), max(map(len, answers)), self.limit)
        else:
            source, target = self.limit, max(self.limit - len(prompt), 0)
        return prompt[:source], [answer[:target] for answer in answers]

    def _labels(self, tokens: Ids, turns: list[tuple[int, int]]) -> Ids:
        if self.train_on_prompt:
            return tokens.copy()
        labels, start = np.full_like(tokens, IGNORE_INDEX), 0
        last_answer = max((at for at, (_, target) in enumerate(turns) if target), default=0)
        for at, (source, target) in enumerate(turns):
            if self.efficient_eos and at and source and not self.mask_history:
                labels[start] = self.eos_id  # teaches the previous answer to stop
            answer = slice(start + source, start + source + target)
            if at == last_answer or not self.mask_history:
                labels[answer] = tokens[answer]
            start = answer.stop
        return labels

    def _shrink(self, turns: list[tuple[int, int]], budget: int) -> Ids:
        starts = np.cumsum([0, *map(sum, turns)])
        order = [at for at, (_, target) in enumerate(turns) if target]
        spans = [np.arange(0)]
        for at in reversed(order) if self.mask_history else order:
            source, target = infer_seqlen(*turns[at], budget)
            spans += [starts[at] + np.arange(source), starts[at] + turns[at][0] + np.arange(target)]
            budget -= source + target
        return np.sort(np.concatenate(spans))
