"""Turn a record's reference to a media item into a name in a store, or into embedded bytes."""

import base64
import io
import re
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from nemo_mm.data.media import containers, image_files
from nemo_mm.data.media.embedded import Embedded
from nemo_mm.data.media.store import NOT_FOUND, MediaStore
from nemo_mm.data.read_stats import ReadStats
from nemo_mm.errors import DataError, without_secrets
from nemo_mm.utils.console import quoted, shorten

_LONGEST_NAME = 4096
# A shorter text may as well be the name of a missing file, such as a hash without a suffix.
_SURELY_BASE64 = 512
_BASE64 = re.compile(r"[A-Za-z0-9+/_\s-]{32,}[=\s]*")
_LONGEST_QUOTE = 100


def locate(
    reference: Any,
    kind: str,
    store: MediaStore,
    stats: ReadStats,
    opens: bool,
    is_frame: bool = False,
) -> str | bytes:
    """Return a file's or a folder's name in `store`, or bytes. `opens` says that it is read now."""
    name = _name_or_bytes(reference, kind)
    if isinstance(name, bytes):
        return name
    if len(name) > _LONGEST_NAME:
        return _decode_base64(name, kind)
    if stored_name := store.find(name):
        stats.watched.add(store.watched(stored_name, content=opens))
        return stored_name
    takes_folder = kind == "video" and not is_frame
    if takes_folder and store.frames(name):
        stats.watched.add(store.watched(name, content=True))
        return name
    if embedded := _bare_base64(name, kind):
        return embedded
    stats.watched.add(store.watched(name, content=False))
    if outside := store.find_outside(name, takes_folder):
        stats.watched.add(store.watched(outside, content=opens or Path(outside).is_dir()))
        _note_outside(kind, store, stats)
        return outside
    if len(name) > _LONGEST_QUOTE and _BASE64.fullmatch(name):
        raise DataError(f"{shorten(name, 60)} {NOT_FOUND} {store}, nor is it {kind} data in base64")
    raise store.missing(name)


def _note_outside(kind: str, store: MediaStore, stats: ReadStats) -> None:
    # The text names no file, so that it is counted once however many files there are.
    stats.repairs[f"took {kind} files from the current directory"] += 1
    stats.warnings[
        f"Some {kind} files are not in {store}, so files of the same names in the current "
        f"directory, {Path.cwd()}, are used. If those are meant, set "
        f"model.data.{kind}_folder to that directory."
    ] += 1


def _name_or_bytes(reference: Any, kind: str) -> str | bytes:
    if isinstance(reference, dict):  # as the `datasets` library stores media
        reference = reference.get("bytes") or reference.get("path")
    if isinstance(reference, bytes | Embedded):
        return bytes(reference)
    if not isinstance(reference, str):
        raise DataError(f"each {kind} must be a file name or bytes, not {quoted(reference)}")
    if reference.startswith("data:"):
        return _decode_base64(reference.partition(",")[2], kind)
    if reference.startswith(("http://", "https://")):
        raise DataError(
            f"{shorten(without_secrets(reference), 200)} is an address; download it, and name the "
            "file"
        )
    name = unquote(reference[7:]) if reference.startswith("file://") else reference
    if not name.strip() or "\0" in name:
        raise DataError(f"{quoted(name)} cannot be the name of any {kind}")
    return name


def _bare_base64(text: str, kind: str) -> bytes | None:
    if not _BASE64.fullmatch(text):
        return None
    if len(text) >= _SURELY_BASE64:
        return _decode_base64(text, kind)
    with suppress(DataError):
        content = _decode_base64(text, kind)
        if image_files.has_format(io.BytesIO(content)):
            return content
        with containers.opened(io.BytesIO(content), kind):
            return content
    return None


def _decode_base64(text: str, kind: str) -> bytes:
    """Decode either alphabet, with or without line breaks and padding."""
    try:
        return base64.b64decode(unquote(text) + "==", altchars=b"-_")
    except ValueError as error:
        raise DataError(f"an embedded {kind} is not valid base64 ({error})") from error
