"""Count what a template cannot hold, in the same words for built-in and Jinja templates."""

from collections.abc import Sequence

from nemo_mm.data.conversation import Message
from nemo_mm.data.read_stats import ReadStats

_WAYS_OUT = {
    "thought": "choose a model.data.conv_template that writes thoughts",
    "system text": "choose another model.data.conv_template",
    "text beside a call": "set model.data.tool_format=default",
    "list of tools": "describe the tools in the system text, or set model.data.tool_format=default",
}


def count_dropped(kind: str, stats: ReadStats, count: int = 1) -> None:
    stats.repairs[f"dropped a {kind}, which the template does not write"] += count
    stats.warnings[f"The template leaves out a {kind}. To keep it, {_WAYS_OUT[kind]}."] += count


def count_thoughts(
    messages: Sequence[Message], are_written: bool, are_wanted: bool, stats: ReadStats
) -> None:
    """Count what becomes of the thoughts that a record holds in a field of their own."""
    if not (count := sum(bool(message.thought) for message in messages)):
        return
    if not are_wanted:
        stats.repairs["dropped a thought, as enable_thinking is false"] += count
    elif are_written:
        stats.corrections["thoughts in a field of their own are trained"] += count
    else:
        count_dropped("thought", stats, count)


def count_joined_systems(messages: Sequence[Message], stats: ReadStats) -> None:
    if count := sum(bool(message.system) for message in messages):
        stats.repairs["joined a later system message to its question"] += count


def count_written_results(messages: Sequence[Message], tool_format: str, stats: ReadStats) -> None:
    if tool_format != "qwen" and any(len(message.results) > 1 for message in messages):
        stats.corrections["several results of tools are no longer parted by Qwen's tags"] += 1
