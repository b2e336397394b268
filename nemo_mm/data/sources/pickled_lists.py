"""Read the pickled lists of media that the shards of Qwen-VL's recipes hold, and nothing else."""

import io
import pickle
from typing import Any, NoReturn

from nemo_mm.errors import DataError, first_line
from nemo_mm.utils.console import shorten

COLUMN_OF_PICKLED = {
    "jpgs": "images",
    "pngs": "images",
    "videos": "videos",
    "mp4s": "videos",
    "wavs": "audios",
    "mp3s": "audios",
}


class _PlainUnpickler(pickle.Unpickler):
    """Builds only lists, bytes and the like. A pickle can call only what it has looked up."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it names {module}.{name}, and no code is run here")


def read_pickled_list(part: str, content: bytes) -> list[Any]:
    """Return files' bytes or names, or for videos lists of those."""
    try:
        items = _PlainUnpickler(io.BytesIO(content)).load()
    except Exception as error:  # damaged pickles raise errors of every kind
        cause = first_line(error)
    else:
        if isinstance(items, list) and all(map(_is_media, items)):
            return items
        cause = "it holds something else"
    raise DataError(f"the part {part!r} is no pickled list of files' bytes ({shorten(cause, 200)})")


def _is_media(item: Any) -> bool:
    frames = item if isinstance(item, list) else [item]
    return all(isinstance(frame, bytes | str) for frame in frames)
