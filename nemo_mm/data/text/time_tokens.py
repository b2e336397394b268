"""Convert times to and from LITA's time tokens, which divide a clip evenly from start to end."""

import re
from dataclasses import dataclass

_NUMBER = r"(\d+(?:\.\d+)?)"
_TIME = re.compile(rf"<{_NUMBER}s>|(?<!\S){_NUMBER}(?:s| seconds?)\b")
_TOKEN = re.compile(r"<t(\d+)>")


def time_tokens(count: int) -> list[str]:
    return [f"<t{number}>" for number in range(count)]


@dataclass(frozen=True)
class Clock:
    duration: float
    tokens: int

    def encode(self, text: str) -> str:
        """Turn `<12.5s>`, `12.5s` and `12.5 seconds` into tokens, capped at the clip's end."""

        def token(time: re.Match[str]) -> str:
            seconds = min(float(time[1] or time[2]), self.duration)
            return f"<t{round((self.tokens - 1) * seconds / self.duration)}>"

        return _TIME.sub(token, text)

    def decode(self, text: str) -> str:
        return _TOKEN.sub(
            lambda token: f"<{round(int(token[1]) * self.duration / (self.tokens - 1), 2)}>", text
        )
