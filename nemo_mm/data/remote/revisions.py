"""Fix the revision of each repository on the hub, so that a run reads one state of it."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

from nemo_mm.data.remote import client
from nemo_mm.errors import DataError
from nemo_mm.utils.files import locked, read_json, write_json

log = logging.getLogger(__name__)

FILE_NAME = "hub_revisions.json"
_ADDRESS = re.compile(
    r"hf://(datasets/|(?!buckets/|datasets/))(?P<name>[^/@]+/[^/@]+)"
    r"(@(?P<revision>refs/(convert|pr)/[^/]+|[^/]+))?(?P<rest>/.*)?"
)
_COMMIT = re.compile("[0-9a-f]{40}")
_scopes: list[tuple[Path | None, dict[str, str]]] = [(None, {})]


@contextmanager
def keeping_revisions(run_folder: Path) -> Iterator[None]:
    """Within the block, take the revisions that a run has stored, and store those that it lacks."""
    _scopes.append((run_folder / FILE_NAME, {}))
    try:
        yield
    finally:
        _scopes.pop()


def pinned(address: str) -> str:
    """Spell an address on the hub as `hf://datasets/OWNER/NAME@COMMIT/FILE`. Others stay."""
    if not (match := _ADDRESS.fullmatch(address)):
        return address
    revision = commit_of(match["name"], match["revision"]) or match["revision"]
    repository = f"{match['name']}@{revision}" if revision else match["name"]
    return f"hf://datasets/{repository}{match['rest'] or ''}"


def commit_of(name: str, revision: str | None) -> str | None:
    """Return the commit that a dataset's branch or tag had when it was first asked for."""
    if revision and _COMMIT.fullmatch(revision):
        return revision
    (file, commits), revision = _scopes[-1], unquote(revision or "main")
    if (key := f"{name}@{revision}") not in commits:
        commit = _stored(file).get(key) or _ask_hub(name, revision)
        if commit is None:
            return None
        commits[key] = _store(file, key, commit) if file else commit
    return commits[key]


def _stored(file: Path | None) -> dict[str, str]:
    try:
        return read_json(file) if file and file.exists() else {}
    except ValueError as error:
        raise DataError(f"{file} is damaged. Delete it, to take the newest revisions.") from error


def _store(file: Path, key: str, commit: str) -> str:
    """Return the commit of the rank that came first, since the branch may move between ranks."""
    if key not in _stored(file):
        with locked(file.with_name(f".{FILE_NAME}.lock")):
            if key not in (stored := _stored(file)):
                write_json(file, stored | {key: commit})
                log.info("This run reads %s at the commit %s.", key, commit)
    return _stored(file)[key]


def _ask_hub(name: str, revision: str) -> str | None:
    import fsspec
    from huggingface_hub import HfApi, HfFileSystem, errors

    if not issubclass(fsspec.get_filesystem_class("hf"), HfFileSystem):  # a mirror has no commits
        return None

    def ask() -> str | None:
        try:
            return HfApi().dataset_info(name, revision=revision, expand=["sha"], timeout=30).sha
        except errors.RevisionNotFoundError:
            raise DataError(f"The dataset {name} has no revision {revision!r}.") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise DataError(
                f"The hub has no dataset {name} that you may read. Check the name, and log in with "
                "`hf auth login` or HF_TOKEN if it is private or gated."
            ) from None

    return client.retrying(f"hf://datasets/{name}", ask)
