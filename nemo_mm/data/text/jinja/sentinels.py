"""Write into a record's texts what must be found again after a template has rendered them.

Sentinels are digits, which survive JSON, `repr`, trimming and changes of case.
"""

import re
import secrets
from collections.abc import Iterator
from typing import Any

_MARK, _OPEN, _CLOSE, MEDIA = (f"{secrets.randbelow(10**18):018d}" for _ in range(4))
_MARKED = re.compile(rf"{_MARK}(\d{{6}})")
_ESCAPED = re.compile(rf"{_OPEN}((?:\d{{3}})+?){_CLOSE}")


def escape(text: str) -> str:
    return _OPEN + "".join(f"{byte:03d}" for byte in text.encode(errors="surrogatepass")) + _CLOSE


def escape_matches(value: Any, pattern: re.Pattern[str]) -> Any:
    """Escape all that the pattern finds in a text, or in the texts of a JSON value."""
    if isinstance(value, str):
        return pattern.sub(lambda match: escape(match[0]), value)
    if isinstance(value, dict):
        return {escape_matches(k, pattern): escape_matches(v, pattern) for k, v in value.items()}
    return [escape_matches(item, pattern) for item in value] if isinstance(value, list) else value


def unescape(text: str) -> Iterator[tuple[str, bool]]:
    """Yield the stretches of a text as they were, each with whether it was escaped."""
    for at, part in enumerate(_ESCAPED.split(text) if _OPEN in text else [text]):
        if at % 2:
            codes = bytes(int(part[start : start + 3]) for start in range(0, len(part), 3))
            yield codes.decode(errors="surrogatepass"), True
        else:
            yield part, False


def mark(text: str, number: int) -> str:
    """Put a numbered mark at the end of a text, before any white space that may be trimmed."""
    end = len(text.rstrip())
    return f"{text[:end]}{_MARK}{number:06d}{text[end:]}"


def take_marks(marked: str) -> tuple[str, dict[int, int]]:
    """Return the text without its marks, and where each number first stood."""
    parts = _MARKED.split(marked)
    positions: dict[int, int] = {}
    position = 0
    for before, number in zip(parts[::2], parts[1::2], strict=False):
        position += len(before)
        positions.setdefault(int(number), position)
    return "".join(parts[::2]), positions
