"""Turn users' files into micro-batches. Nothing here needs weights or a process group."""

from nemo_mm.data.conversation import Conversation, Message
from nemo_mm.data.formats.converters import register_converter
from nemo_mm.data.media.locations import open_media
from nemo_mm.data.packs.padded import knapsack_rows, neva_collate
from nemo_mm.data.text.templates import Template, register_template
from nemo_mm.data.tokenized.loader import EndlessLoader
from nemo_mm.data.tokenized.records import ComparisonData, PromptData
from nemo_mm.data.tokenized.tables import TextTokenizer, load_table, store_table, tokenized_dataset

__all__ = [
    "ComparisonData",
    "Conversation",
    "EndlessLoader",
    "Message",
    "PromptData",
    "Template",
    "TextTokenizer",
    "knapsack_rows",
    "load_table",
    "neva_collate",
    "open_media",
    "register_converter",
    "register_template",
    "store_table",
    "tokenized_dataset",
]
