"""Read function schemas and calls, and write them and their results in each tool format."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from nemo_mm.data.conversation import Message
from nemo_mm.data.text.thoughts import THOUGHT
from nemo_mm.errors import DataError

Schema = dict[str, Any]


class ToolFormat(NamedTuple):
    describe: Callable[[list[Schema]], str]
    """Writes the description of the tools that joins the system text."""
    write_calls: Callable[[list[Schema]], str]
    write_result: Callable[[str], str]


def read_schemas(text: str) -> list[Schema]:
    return [item.get("function", item) for item in _objects(text, "'tools'")]


def read_calls(text: str) -> list[Schema]:
    """Return each call's `name`, `arguments` and `id`, which may be None."""
    calls = []
    for call in _objects(text, "a call of a tool"):
        if not isinstance(call.get("name"), str):
            raise DataError("a call of a tool has no 'name'")
        arguments = call.get("arguments", {})
        if isinstance(arguments, str):
            arguments = _parse(arguments or "{}", f"'arguments' of the call of {call['name']}")
        calls.append({"name": call["name"], "arguments": arguments, "id": call.get("id")})
    return calls


def split_calls(message: Message) -> tuple[str, str]:
    """Return the text before a message's calls, and their JSON."""
    thought = match[0] if (match := THOUGHT.match(message.content)) else ""
    return thought + message.preface, message.content.removeprefix(thought)


def with_tools(system: str, tools: str, form: ToolFormat) -> str:
    """Return a system text that ends with the description of the tools, if there are any."""
    if tools and (schemas := read_schemas(tools)):
        return f"{system.rstrip()}\n\n{form.describe(schemas)}".lstrip()
    return system


def write_answer(message: Message, form: ToolFormat) -> str:
    """Return the text of an answer, with any calls written out."""
    if message.role != "function":
        return message.content
    text, calls = split_calls(message)
    if message.preface and not text.endswith("\n"):
        text += "\n"
    return text + form.write_calls(
        [{"name": call["name"], "arguments": call["arguments"]} for call in read_calls(calls)]
    )


def results_of(message: Message) -> list[str]:
    return [result.content for result in message.results] or [message.content]


def write_results(message: Message, form: ToolFormat) -> str:
    return "\n".join(map(form.write_result, results_of(message)))


def _parse(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{what} is not valid JSON ({error})") from error


def _objects(text: str, what: str) -> list[Schema]:
    value = _parse(text, what)
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise DataError(f"{what} must be a JSON object or a list of them")
    return items


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def wrapped(schemas: list[Schema]) -> list[Schema]:
    return [{"type": "function", "function": schema} for schema in schemas]


def _describe_default(schemas: list[Schema]) -> str:
    listed = "\n".join(map(_json, schemas))
    return (
        f"You can use these tools:\n{listed}\n\nTo use one, write:\n"
        "Action: the tool's name\nAction Input: its arguments as a JSON object"
    )


def _describe_qwen(schemas: list[Schema]) -> str:
    """Describe the tools in exactly the wording that Qwen's models are trained on."""
    listed = "\n".join(map(_json, wrapped(schemas)))
    return (
        "# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
        "You are provided with function signatures within <tools></tools> XML tags:\n"
        f"<tools>\n{listed}\n</tools>\n\n"
        "For each function call, return a json object with function name and arguments within "
        "<tool_call></tool_call> XML tags:\n"
        '<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>'
    )


TOOL_FORMATS = {
    "default": ToolFormat(
        _describe_default,
        lambda calls: "\n".join(
            f"Action: {call['name']}\nAction Input: {_json(call['arguments'])}" for call in calls
        ),
        lambda result: result,
    ),
    "qwen": ToolFormat(
        _describe_qwen,
        lambda calls: "\n".join(f"<tool_call>\n{_json(call)}\n</tool_call>" for call in calls),
        lambda result: f"<tool_response>\n{result}\n</tool_response>",
    ),
    "mistral": ToolFormat(
        lambda schemas: f"[AVAILABLE_TOOLS] {_json(wrapped(schemas))}[/AVAILABLE_TOOLS]",
        _json,
        lambda result: f"[TOOL_RESULTS] {result}[/TOOL_RESULTS]",
    ),
}
