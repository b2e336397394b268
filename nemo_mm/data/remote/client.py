"""Send requests to object stores, and repeat those that fail.

A request either answers, raises FileNotFoundError because the store says so, or raises a
NetworkError. fsspec's `exists`, `isdir` and `glob` take a failure for a "no", so they are not used.
"""

import errno
import logging
import os
import re
import time
from collections.abc import Callable
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from nemo_mm.errors import (
    ConfigError,
    DataError,
    NetworkError,
    UserError,
    first_line,
    without_secrets,
)
from nemo_mm.utils.addresses import address_problem, protocol_of
from nemo_mm.utils.console import counted

log = logging.getLogger(__name__)
T = TypeVar("T")

RETRY_VARIABLE = "NEMO_MM_RETRY_SECONDS"
_RETRY_SECONDS, _FIRST_PAUSE, _LONGEST_PAUSE = 30.0, 0.1, 8.0
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_BUCKET, _LONGEST_KEY = re.compile(r"[\w.:-]{1,255}", re.ASCII), 1024
_CREDENTIALS = {
    "s3": "AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (FSSPEC_S3_ANON=true reads "
    "a public bucket)",
    "gcs": "GOOGLE_APPLICATION_CREDENTIALS",
    "hf": "HF_TOKEN",
}
_VERSION_KEYS = ("ETag", "generation", "etag", "blob_id", "Last-Modified", "mtime", "created")


class Status(NamedTuple):
    is_folder: bool
    size: int = 0
    version: str = ""


FOLDER = Status(is_folder=True)


def status(address: str) -> Status | None:
    """Return what the store now says of a file or a folder, or None if there is none."""
    try:
        return _status(_request(address, lambda system: _fresh(system).info(address)))
    except FileNotFoundError:
        return None


def list_folder(address: str, recursive: bool = False) -> dict[str, Status]:
    """Return a folder's files and folders, or all files below it, by their relative names."""

    def ask(system: Any) -> dict[str, Status]:
        if recursive:
            # Only the file systems that walk from folder to folder take, and need, `on_error`.
            walks = not system.async_impl and protocol_of(address) != "hf"
            options = {"on_error": "raise"} if walks else {}
            found = _fresh(system).find(address, detail=True, **options).values()
        else:
            found = _fresh(system).ls(address, detail=True)
        prefix = system._strip_protocol(address).rstrip("/") + "/"
        # Some tools mark a folder with an empty object whose name ends in a slash.
        files = (one for one in found if one["type"] == "directory" or one["name"][-1] != "/")
        below = (one for one in files if one["name"].rstrip("/").startswith(prefix))
        return {one["name"][len(prefix) :].rstrip("/"): _status(one) for one in below}

    try:
        return _request(address, ask)
    except (FileNotFoundError, NotADirectoryError):
        return {}


def read(address: str) -> bytes:
    return _request(address, lambda system: system.cat_file(address))


def read_range(address: str, offset: int, size: int) -> bytes:
    """Fetch these bytes and no more. A file that fsspec opens would read 50 MiB ahead."""
    if size <= 0:
        return b""
    options = {"cache_type": "none"} if protocol_of(address) == "hf" else {}
    end = offset + size
    return _request(
        address, lambda system: system.cat_file(address, start=offset, end=end, **options)
    )


def download(address: str, path: Path) -> Status | None:
    """Copy a file, and return its status from after the copy was made."""

    def copy(system: Any) -> Status:
        system.get_file(address, str(path))
        after = _status(_fresh(system).info(address))
        if (size := path.stat().st_size) != after.size:
            raise ConnectionError(f"{size:,} of {after.size:,} bytes arrived")
        return after

    try:
        return _request(address, copy)
    except FileNotFoundError:
        return None


def retrying(
    address: str, action: Callable[[], T], is_passing: Callable[[Exception], bool] | None = None
) -> T:
    """Call `action` until it succeeds, or until the time for retries is over.

    `is_passing` picks the errors to retry, if the action does more than send requests.
    """
    deadline, pause, attempts = None, _FIRST_PAUSE, 0
    while True:
        try:
            return action()
        except Exception as error:  # each store's client has its own kinds
            may_pass = is_passing(error) if is_passing else not _is_an_answer(error, address)
            if not may_pass:
                raise
            # The client's own error is not chained, since it may quote a signed address.
            origin = (error.__cause__ or error) if isinstance(error, FileNotFoundError) else error
            cause, is_refusal = without_secrets(first_line(origin)), _is_refusal(error)
            is_offline = type(error).__name__ == "OfflineModeIsEnabled"
        if is_offline:
            raise NetworkError(f"Cannot read {address}, since HF_HUB_OFFLINE is set.")
        attempts += 1
        deadline = deadline or time.monotonic() + _retry_seconds()
        if attempts > 1 and is_refusal:
            raise NetworkError(f"Cannot read {address}: {cause.rstrip('.')}. {_way_in(address)}")
        if attempts > 1 and time.monotonic() >= deadline:
            raise NetworkError(
                f"Cannot read {address}, after {counted(attempts, 'attempt')}: "
                f"{cause.rstrip('.')}. Start again once the store answers. {RETRY_VARIABLE} sets "
                "how long to keep trying."
            )
        if attempts == 3:
            log.warning("Reading %s failed (%s). Trying again.", address, cause)
        time.sleep(max(min(pause, deadline - time.monotonic()), 0))
        pause = min(2 * pause, _LONGEST_PAUSE)


def _request(address: str, action: Callable[[Any], T]) -> T:
    if problem := address_problem(address):
        raise DataError(f"{problem}.")
    if not _can_exist(address):  # the store's complaint would look like a failure
        raise FileNotFoundError(address)
    return retrying(address, lambda: action(_file_system(protocol_of(address), os.getpid())))


def _can_exist(address: str) -> bool:
    bucket, _, key = address.partition("://")[2].partition("/")
    if protocol_of(address) in _EXTRAS and not _BUCKET.fullmatch(bucket):
        return False
    try:
        return len(key.encode()) <= _LONGEST_KEY
    except UnicodeError:
        return False


def _retry_seconds() -> float:
    try:
        return float(value := os.environ.get(RETRY_VARIABLE) or _RETRY_SECONDS)
    except ValueError:
        raise ConfigError(f"{RETRY_VARIABLE}={value} must be a number of seconds.") from None


def _is_an_answer(error: Exception, address: str) -> bool:
    """Return whether asking again would be of no use, as for a missing file or a full disk."""
    if isinstance(error, FileNotFoundError) and address.startswith("http"):
        # fsspec reports any failure of a web server as a missing file.
        return error.__cause__ is None or getattr(error.__cause__, "status", None) == 404
    kinds = (UserError, FileNotFoundError, NotADirectoryError, IsADirectoryError)
    return isinstance(error, kinds) or getattr(error, "errno", None) in _NO_ROOM


def _is_refusal(error: Exception) -> bool:
    code = getattr(getattr(error, "response", None), "status_code", None)
    is_denied = isinstance(error, PermissionError) or code in (401, 403)
    return is_denied or "Credentials" in type(error).__name__


def _way_in(address: str) -> str:
    protocol = protocol_of(address) or ""
    names = _CREDENTIALS.get(_EXTRAS.get(protocol, protocol))
    return f"Check the address, and your credentials{f' in {names}' if names else ''}."


@cache
def _file_system(protocol: str, process: int) -> Any:
    """Return this process's own file system. One that was made before a fork raises after it."""
    import fsspec

    try:
        kind = fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        raise ConfigError(_why_unknown(protocol, error)) from error
    if kind.__name__ != "S3FileSystem":
        return kind()
    # s3fs and botocore would each multiply our attempts by five.
    own = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    system = kind(
        config_kwargs={"retries": {"total_max_attempts": 1}} | own, skip_instance_cache=True
    )
    system.retries = 1
    return system


def _why_unknown(protocol: str, error: Exception) -> str:
    if protocol == "msc":
        return (
            "msc:// names a profile of NVIDIA's Multi-Storage Client, which is not installed. Give "
            "the s3:// or gs:// address that the profile stands for, and set AWS_ENDPOINT_URL if "
            "the store is not Amazon's."
        )
    if extra := _EXTRAS.get(protocol):
        return f"{protocol}:// needs the `{extra}` extra: pip install 'nemo-mm[{extra}]'."
    return (
        f"Cannot read {protocol}:// addresses ({first_line(error)}). Give a path, or an address "
        "that begins with s3://, gs:// or hf://, or name a plugin in model.data.plugins."
    )


def _fresh(system: Any) -> Any:
    """Drop the listings that fsspec remembers, which would hide a change."""
    # The hub's revision is fixed, and it lists a whole folder to describe one file.
    if type(system).__name__ != "HfFileSystem":
        system.invalidate_cache()
    return system


def _status(info: dict[str, Any]) -> Status:
    if info["type"] == "directory":
        return FOLDER
    version = next((info[key] for key in _VERSION_KEYS if info.get(key)), "")
    version = version.timestamp() if isinstance(version, datetime) else version
    return Status(False, info["size"] or 0, str(version).strip('"'))
