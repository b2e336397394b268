"""Read calls of tools, their results and their schemas, as the various vendors write them."""

import json
import re
from typing import Any

from nemo_mm.data.formats.columns import as_json
from nemo_mm.data.formats.fields import Reading
from nemo_mm.errors import DataError

Call = dict[str, Any]
"""A `name`, `arguments` and perhaps an `id`."""
_GEMINI_SCHEMAS = ("functionDeclarations", "function_declarations")
_THOUGHT = re.compile(r"<think>.*?</think>\n*", re.DOTALL)


def read_calls(calls: Any, path: str, reading: Reading) -> list[Call]:
    """Read one call or a list of them, which may also be given as JSON."""
    if isinstance(calls, str):
        try:
            calls = json.loads(calls)
        except (ValueError, RecursionError) as error:
            raise DataError(f"a call of a tool is not valid JSON ({error})") from error
    items = calls if isinstance(calls, list) else [calls]
    if not all(isinstance(item, dict) for item in items):
        raise DataError("'tool_calls' must be a list of objects")
    return [_read_call(item, path, reading) for item in items]


def _read_call(item: dict[str, Any], path: str, reading: Reading) -> Call:
    fields = reading.open(item, path)
    fields.take("type")
    fields.take("index")  # streaming numbers the calls, which stand in order anyway
    call_id = fields.take("id", "call_id")
    if isinstance(fields.peek("function"), dict):
        fields = reading.open(fields.take("function"), f"{path}.function")
    name, arguments = fields.take("name"), fields.take("arguments")
    if not isinstance(name, str):
        raise DataError("a call of a tool has no 'name'")
    if arguments is None and (other := fields.find("parameters", "args", "input")):
        arguments = reading.take_extra(fields, other)
    call = {"name": name, "arguments": {} if arguments is None else arguments}
    return call if call_id is None else call | {"id": str(call_id)}


def split_thought(text: str) -> tuple[str, str]:
    """Return the `<think>` block that opens a text, if there is one, and the rest."""
    thought = match[0] if (match := _THOUGHT.match(text)) else ""
    return thought, text.removeprefix(thought)


def join_calls(first: str, second: str) -> str:
    """Join the JSON lists of two messages with calls. Either may open with a thought."""
    thoughts, lists = zip(split_thought(first), split_thought(second), strict=True)
    calls = [call for listed in lists for call in json.loads(listed)]
    return "".join(thoughts) + as_json(calls, "a call of a tool")


def read_schemas(tools: Any, reading: Reading) -> str:
    """Return a record's tools as JSON. Anthropic's and Gemini's forms become OpenAI's."""
    if isinstance(tools, str):
        try:
            tools = json.loads(tools)
        except (ValueError, RecursionError):
            return str(tools)  # the template says what is wrong with it
    if isinstance(tools, list):
        tools = [schema for tool in tools for schema in _schemas_of(tool, reading)]
    return as_json(tools, "'tools'") if tools else ""


def _schemas_of(tool: Any, reading: Reading) -> list[Any]:
    if not isinstance(tool, dict):
        return [tool]
    if isinstance(tool.get("function"), dict):
        wrapper = reading.open(tool, "tools")
        return [{name: wrapper.take(name) for name in ("type", "function") if name in wrapper}]
    if declared := next((name for name in _GEMINI_SCHEMAS if isinstance(tool.get(name), list)), ""):
        schemas = reading.open(tool, "tools").take(declared.lower())
    elif "input_schema" in tool:
        schemas = [{"parameters" if key == "input_schema" else key: tool[key] for key in tool}]
    else:
        return [tool]
    reading.stats.corrections["the schemas of tools are written in OpenAI's form"] += 1
    return list(schemas or ())
