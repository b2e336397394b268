"""Decide which tokens of a long sample stay, and which of them are trained."""

from collections.abc import Container
from dataclasses import dataclass, replace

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

    def apply(
        self, tokens: Ids, turns: list[tuple[int, int]], untrained: Container[int] = ()
    ) -> tuple[Ids, Ids, Ids]:
        """Return the tokens and labels after truncation, and each kept token's original index.

        `turns` holds the lengths of each round's source and target, and `untrained` the numbers
        of the rounds whose answers stay out of the loss.
        """
        labels = self._labels(tokens, turns, untrained)
        budget = self.limit - self.efficient_eos
        kept: Ids = np.arange(min(len(tokens), budget))
        if len(tokens) > budget:
            kept = self._shrink(turns, budget, untrained) if self.proportional else kept
            tokens, labels = tokens[kept], labels[kept]
        if not self.efficient_eos:
            return tokens, labels, kept
        answered = np.cumsum([source + target for source, target in turns if target])
        last_round = min(
            int(answered.searchsorted(kept.max(initial=0), "right")), len(answered) - 1
        )
        end = IGNORE_INDEX if last_round in untrained else self.eos_id
        return np.append(tokens, self.eos_id), np.append(labels, end), kept

    def label_side(
        self, tokens: Ids, turns: list[tuple[int, int]], untrained: Container[int]
    ) -> tuple[Ids, Ids]:
        """Return the tokens and labels of one side of a pair, of which only answers are scored."""
        whole = replace(self, limit=len(tokens) + 1, train_on_prompt=False, mask_history=False)
        return whole.apply(tokens, turns, untrained)[:2]

    def cut_pair(self, prompt: Ids, answers: list[Ids]) -> tuple[Ids, list[Ids]]:
        if self.proportional:
            source, target = infer_seqlen(len(prompt), max(map(len, answers)), self.limit)
        else:
            source, target = self.limit, max(self.limit - len(prompt), 0)
        return prompt[:source], [answer[:target] for answer in answers]

    def _labels(self, tokens: Ids, turns: list[tuple[int, int]], untrained: Container[int]) -> Ids:
        labels = tokens.copy() if self.train_on_prompt else np.full_like(tokens, IGNORE_INDEX)
        last_answer = max((at for at, (_, target) in enumerate(turns) if target), default=0)
        start = 0
        for at, (source, target) in enumerate(turns):
            if self.efficient_eos and at and source:
                if at - 1 in untrained:
                    labels[start] = IGNORE_INDEX
                elif not self.mask_history and not self.train_on_prompt:
                    labels[start] = self.eos_id  # teaches the previous answer to stop
            answer = slice(start + source, start + source + target)
            if at in untrained:
                labels[answer] = IGNORE_INDEX
            elif at == last_answer or not self.mask_history:
                labels[answer] = tokens[answer]
            start = answer.stop
        return labels

    def _shrink(self, turns: list[tuple[int, int]], budget: int, untrained: Container[int]) -> Ids:
        """Give the budget to the trained rounds first, and the rest to the latest of the others."""
        starts = np.cumsum([0, *map(sum, turns)])
        rounds = [at for at, (_, target) in enumerate(turns) if target]
        order = [] if self.mask_history else [at for at in rounds if at not in untrained]
        spans = [np.arange(0)]
        for at in dict.fromkeys([*order, *reversed(rounds)]):
            source, target = infer_seqlen(*turns[at], budget)
            spans += [starts[at] + np.arange(source), starts[at] + turns[at][0] + np.arange(target)]
            budget -= source + target
        return np.sort(np.concatenate(spans))
