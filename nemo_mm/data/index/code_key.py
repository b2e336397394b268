"""Identify the code that makes an index or features, ours and the libraries', for their keys.

Nobody has to remember a version number: our code counts if the indexer, a source or the model's
processor names it, however indirectly. Its comments and docstrings do not.
"""

from functools import cache
from importlib import import_module
from pathlib import Path

from nemo_mm.utils.code_identity import installed_version
from nemo_mm.utils.source_code import Name, reachable_digest

_PACKAGE = Path(__file__).parents[2]
# The other packages hold plumbing, and settings, whose values are in the key.
_PATTERNS = ("data/**/*.py", "models/**/*.py", "config/model_spec.py")
# They are read along with the code, so that an upgrade during a run cannot part the two.
_SOURCES = {
    ".".join(path.relative_to(_PACKAGE.parent).with_suffix("").parts): path.read_bytes()
    for pattern in _PATTERNS
    for path in _PACKAGE.glob(pattern)
    if not path.name.startswith(".")
}
_TEXT_LIBRARIES = ("tokenizers", "transformers", "jinja2")
_OTHER_LIBRARIES = ("num2words", "pillow", "pillow-heif", "av")
_MEDIA_LIBRARIES = ("pillow", "pillow-heif", "av", "decord", "torchvision", "transformers")


def code_key(*classes: type) -> list[object]:
    """Identify the code that builds an index with a source and processors of these classes."""
    return _index_code(classes)


@cache
def _index_code(classes: tuple[type, ...]) -> list[object]:
    roots: list[Name] = [
        ("nemo_mm.data.index.build", None),
        ("nemo_mm.data.sources.find", "open_shards"),
    ]
    return [
        *_own_code(roots, classes),
        [import_module(name).__version__ for name in _TEXT_LIBRARIES],
        [installed_version(name) for name in _OTHER_LIBRARIES],
    ]


def media_code_key(*classes: type) -> list[object]:
    """Identify the code that decodes and encodes media, with a processor and family of these."""
    own = _own_code([("nemo_mm.data.media.library", "MediaLibrary")], classes)
    return [*own, [installed_version(name) for name in _MEDIA_LIBRARIES]]


def _own_code(roots: list[Name], classes: tuple[type, ...]) -> list[object]:
    ours = [base for one in classes for base in one.__mro__ if base.__module__ in _SOURCES]
    roots = [*roots, *((base.__module__, base.__name__) for base in ours)]
    return [reachable_digest(_SOURCES, roots), [base.__name__ for base in ours]]
