"""Render samples as one self-contained HTML page, which has no scripts and loads nothing."""

import base64
import io
from collections.abc import Iterable
from html import escape

from PIL import Image

from nemo_mm.data.inspection.show import Shown
from nemo_mm.data.media.store import label
from nemo_mm.data.records import Problem
from nemo_mm.data.sample import MediaItem

_THUMBNAIL = (176, 176)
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


def figure(item: MediaItem, frames: list[Image.Image]) -> str:
    shown = "".join(map(_thumbnail, frames[:: len(frames) // (_MOST_FRAMES + 1) + 1]))
    return f"<figure>{shown}<figcaption>{escape(label(item.source))}</figcaption></figure>"


def _thumbnail(image: Image.Image) -> str:
    small, file = image.copy(), io.BytesIO()
    small.thumbnail(_THUMBNAIL)
    small.save(file, "JPEG", quality=80)
    return f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}">'
