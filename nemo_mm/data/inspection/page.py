"""Render samples as one self-contained HTML page, which has no scripts and loads nothing."""

import base64
import io
from collections.abc import Iterable
from html import escape
from typing import Any

from PIL import Image

from nemo_mm.data.inspection.show import Shown
from nemo_mm.data.media.library import MediaLibrary
from nemo_mm.data.media.store import label
from nemo_mm.data.records import Problem
from nemo_mm.data.sample import MediaItem
from nemo_mm.errors import DataError

_THUMBNAIL_SIDE = 176
_MOST_MEDIA = 4
_LONGEST_TEXT = 4000
_MOST_FRAMES = 8
PAGE_START = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark }
body { font: 15px system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
article { border-top: 1px solid #8885; padding: .8rem 0; overflow-wrap: anywhere }
h2 { font-size: .85rem; font-weight: 600; opacity: .7; margin: 0 0 .5rem }
pre { white-space: pre-wrap; font: 13px/1.55 ui-monospace, monospace; margin: 0 }
figure { display: inline-block; margin: 0 .7rem .5rem 0; vertical-align: top }
figcaption { font-size: .75rem; opacity: .7 }
img { border-radius: 4px; margin-right: 2px }
.trained, .chosen { background: #22c55e44 }
.rejected, .problem { background: #ef444444 }
.media { background: #3b82f633; border-radius: 3px }
</style>
"""
_HEAD = f"""{PAGE_START}<title>Training samples</title>
<h1>Training samples</h1>
<p>As the model gets them: <span class="trained">trained</span>, not trained,
<span class="media">media</span>, <span class="rejected">rejected answer or bad record</span>.</p>
"""


def render_page(items: Iterable[Shown | Problem]) -> str:
    return _HEAD + "".join(f"<article>{_article(item)}</article>\n" for item in items) + "</html>\n"


def _article(item: Shown | Problem) -> str:
    if isinstance(item, Problem):
        return f'<span class="problem">{escape(str(item))}</span>'
    figures = (figure(*pair) for pair in zip(item.sample.media, item.frames, strict=True))
    text = "".join(
        f'<span class="{span.style}">{escape(span.text)}</span>' for span in item.spans()
    )
    return f"<h2>{escape(item.title)}</h2>{''.join(figures)}<pre>{text}</pre>"


def figures(
    library: MediaLibrary, references: list[tuple[str, Any]], side: int = _THUMBNAIL_SIDE
) -> str:
    """Show the first few of a record's media, given as in `Conversation.media`."""
    shown = []
    for kind, source in references[:_MOST_MEDIA]:
        try:
            item = library.describe(kind, source)
            shown.append(figure(item, library.frames(item), side))
        except DataError as error:
            shown.append(f'<span class="problem">{escape(str(error))}</span>')
    return "".join(shown)


def figure(item: MediaItem, frames: list[Image.Image], side: int = _THUMBNAIL_SIDE) -> str:
    chosen = frames[:: len(frames) // (_MOST_FRAMES + 1) + 1]
    shown = "".join(
        _thumbnail(one, side if len(chosen) == 1 else _THUMBNAIL_SIDE) for one in chosen
    )
    return f"<figure>{shown}<figcaption>{escape(label(item.source))}</figcaption></figure>"


def shortened_text(text: str) -> str:
    """Escape a text. A long one loses its middle, since an answer stands at the end."""
    half = _LONGEST_TEXT // 2
    return escape(text if len(text) <= _LONGEST_TEXT else f"{text[:half]} [...] {text[-half:]}")


def _thumbnail(image: Image.Image, side: int) -> str:
    small, file = image.copy(), io.BytesIO()
    small.thumbnail((side, side))
    small.save(file, "JPEG", quality=80)
    return f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}">'
