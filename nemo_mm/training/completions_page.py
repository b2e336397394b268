"""Keep some of a run's completions in `completions.jsonl`, and the latest on a page."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from functools import partial
from html import escape
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nemo_mm.data.groups import Group
from nemo_mm.data.inspection.page import PAGE_START, figures, shortened_text
from nemo_mm.rewards.arguments import prompt_text
from nemo_mm.utils.files import write_text

_MOST_PROMPTS = 48
_MOST_BYTES = 4 << 20
_ARTICLE = re.compile(r'^<article data-step="(\d+)">.*</article>$', re.MULTILINE)
_STEP = re.compile(rb'\{"step": (\d+), .*\}\n')
_HEAD = f"""{PAGE_START}<title>Completions</title>
<style>
table {{ width: 100%; border-collapse: collapse; margin-top: .5rem }}
th, td {{ text-align: left; vertical-align: top; padding: .2rem .5rem; overflow-wrap: normal }}
td pre {{ overflow-wrap: anywhere }}
</style>
<h1>Completions</h1>
<p>The latest step is first. A completion is <span class="chosen">better</span> or
<span class="rejected">worse</span> than the others of its prompt.</p>
"""


class CompletionsPage:
    def __init__(self, run_folder: Path, first_step: int, names: Sequence[str] = ()) -> None:
        """Drop the steps from `first_step` on, which are yet to run. `names` are the rewards'."""
        self._lines, self._page = run_folder / "completions.jsonl", run_folder / "completions.html"
        self._names = list(names)
        self._lines.touch()
        with self._lines.open("r+b") as file:  # the steps rise, so only its end has to go
            file.truncate(sum(map(len, takewhile(partial(_is_before, first_step), file))))
        # The page is the only place that holds the thumbnails of the earlier steps.
        earlier = self._page.read_text("utf-8", "replace") if self._page.exists() else ""
        self._articles = [one[0] for one in _ARTICLE.finditer(earlier) if int(one[1]) < first_step]
        self._write_page()

    def add(
        self, step: int, groups: Sequence[Group], rewards: ArrayLike, advantages: ArrayLike
    ) -> None:
        """Add the rewards [completions] or [completions, functions], and the advantages."""
        rows = zip(np.asarray(rewards), np.asarray(advantages).tolist(), strict=False)
        articles = []
        with self._lines.open("a") as file:
            for group in groups:
                completions = list(self._completions(group, rows))
                about = {"step": step, "record": group.place, "prompt": prompt_text(group)}
                file.writelines(json.dumps(about | one) + "\n" for one in completions)
                articles.append(_article(step, group, completions))
        self._articles[:0] = articles
        self._write_page()

    def _completions(
        self, group: Group, rows: Iterator[tuple[Any, float]]
    ) -> Iterator[dict[str, Any]]:
        for at, text in enumerate(group.completions):
            row, advantage = next(rows)
            values = [None if math.isnan(value) else value for value in np.ravel(row).tolist()]
            names = self._names
            if len(names) != len(values):
                names = [f"reward_{n + 1}" if n else "reward" for n in range(len(values))]
            rewards = dict(zip(names, values, strict=True))
            notes = {name: notes[at] for name, notes in group.notes.items() if at < len(notes)}
            yield {"completion": text, "rewards": rewards, "advantage": advantage, "notes": notes}

    def _write_page(self) -> None:
        del self._articles[_MOST_PROMPTS:]
        while len(self._articles) > 1 and sum(map(len, self._articles)) > _MOST_BYTES:
            self._articles.pop()
        write_text(self._page, _HEAD + "\n".join([*self._articles, "</html>\n"]))


def _is_before(step: int, line: bytes) -> bool:
    """A line that a kill has cut short belongs to no step."""
    match = _STEP.fullmatch(line)
    return bool(match and int(match[1]) < step)


def _article(step: int, group: Group, completions: list[dict[str, Any]]) -> str:
    """Write a prompt and its completions on one line, by which a resume finds them again."""
    columns, media = _labelled(group.columns), figures(group.library, group.conversation.media())
    titles = ["completion", *completions[0]["rewards"], "advantage"]
    header = "".join(f"<th>{escape(title)}</th>" for title in titles)
    return (
        f'<article data-step="{step}"><h2>Step {step}: {escape(group.place)}</h2>'
        f"{media}<pre>{shortened_text(prompt_text(group))}</pre>{columns}"
        f"<table><tr>{header}</tr>{''.join(map(_row, completions))}</table></article>"
    ).translate({ord("\n"): "&#10;", ord("\r"): "&#13;"})


def _row(completion: dict[str, Any]) -> str:
    advantage = completion["advantage"]
    style = "chosen" if advantage > 0 else "rejected" if advantage < 0 else ""
    values = ("" if value is None else f"{value:.3g}" for value in completion["rewards"].values())
    cells = "".join(f"<td>{value}</td>" for value in values)
    text = f"<pre>{shortened_text(completion['completion'])}</pre>{_labelled(completion['notes'])}"
    return f'<tr><td>{text}</td>{cells}<td class="{style}">{advantage:+.2f}</td></tr>'


def _labelled(values: dict[str, Any]) -> str:
    lines = (
        f"<b>{escape(name)}</b>: {shortened_text(str(value))}" for name, value in values.items()
    )
    return "".join(f"<pre>{line}</pre>" for line in lines)
