"""Define record types for the endless loader. Each knows how to load its dataset."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from nemo_mm.data.tokenized.columns import Table
from nemo_mm.data.tokenized.tables import TextTokenizer, tokenized_dataset

if TYPE_CHECKING:
    from torch import Tensor

_FEWEST_WORDS = 5


class _PromptTokenizer(TextTokenizer):
    def __call__(self, rows: Mapping[str, Any]) -> Table:
        joined = [
            prompt + label for prompt, label in zip(rows["prompt"], rows["label"], strict=True)
        ]
        whole, prompts = (
            TextTokenizer.__call__(self, {self.key: texts}) for texts in (joined, rows["prompt"])
        )
        return whole | {
            "prompt_rindex": prompts["attention_mask"].sum(1) - 1,
            "valid_sample": whole["attention_mask"][:, -1]
            == 0,  # a full-length sequence may have been cut
        }


@dataclass(frozen=True)
class PromptData:
    """Holds a batch made from the columns `prompt` and `label`."""

    default_dataset: ClassVar[str] = "CarperAI/openai_summarize_tldr"
    input_ids: "Tensor"
    attention_mask: "Tensor"
    prompt_rindex: "Tensor"
    """The position of the prompt's last token."""

    @staticmethod
    def load(split: str, max_length: int, dataset_name: str, **options: Any) -> Table:
        table = tokenized_dataset(split, max_length, dataset_name, _PromptTokenizer, **options)
        return {
            name: table[name] for name in ("input_ids", "attention_mask", "prompt_rindex") if table
        }


def _chosen_then_rejected(dataset: Any) -> Any:
    rows = [
        row
        for row in dataset
        if row["chosen"] != row["rejected"]
        and min(len(row[side].split()) for side in ("chosen", "rejected")) >= _FEWEST_WORDS
    ]
    texts = [f"{row['prompt']}\n{row[side]}" for side in ("chosen", "rejected") for row in rows]
    return type(dataset).from_dict({"text": texts})


@dataclass(frozen=True)
class ComparisonData:
    """Holds a batch made from the columns `prompt`, `chosen` and `rejected`.

    Pairs with equal or short answers are dropped.
    """

    default_dataset: ClassVar[str] = "CarperAI/openai_summarize_comparisons"
    chosen_input_ids: "Tensor"
    chosen_attention_mask: "Tensor"
    rejected_input_ids: "Tensor"
    rejected_attention_mask: "Tensor"

    @staticmethod
    def load(split: str, max_length: int, dataset_name: str, **options: Any) -> Table:
        table = tokenized_dataset(
            split, max_length, dataset_name, pre_tokenization_hook=_chosen_then_rejected, **options
        )
        return {  # two views of each array
            f"{side}_{name}": half
            for name, array in table.items()
            for side, half in zip(("chosen", "rejected"), np.split(array, 2), strict=True)
        }
