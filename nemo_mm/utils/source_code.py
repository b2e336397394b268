"""Hash Python source by what it does, so that comments, docstrings and layout do not count."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from nemo_mm.utils.files import checksum, fingerprint

Name = tuple[str, str | None]
"""A module, and one of its names. None stands for all of the module."""


class Statement(NamedTuple):
    """Describes a statement at the top level of a module."""

    digest: str
    defines: list[str]
    """It is empty for a statement that is run for its effect."""
    reads: set[str]
    imports: list[tuple[str, str | None, str]]
    """The module, the name in it and the local name, for each import at any depth."""
    is_import: bool


@lru_cache(maxsize=1024)
def statements(source: bytes, with_docstrings: bool = False) -> list[Statement]:
    body = ast.parse(source).body
    return [
        _describe(node, with_docstrings) for node in body if with_docstrings or not _is_text(node)
    ]


def _is_text(node: object) -> bool:
    return type(node) is ast.Expr and type(node.value) is ast.Constant


def _describe(top: ast.stmt, with_docstrings: bool) -> Statement:
    words: list[object] = []
    reads: set[str] = set()
    imports: list[tuple[str, str | None, str]] = []
    pending: list[object] = [top]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name):
            reads.add(node.id)
            words += ("Name", node.id)
        elif isinstance(node, ast.AST):
            if isinstance(node, ast.Import):
                imports += [(one.name, None, one.asname or one.name) for one in node.names]
            elif isinstance(node, ast.ImportFrom):
                module = "." * node.level + (node.module or "")
                imports += [(module, one.name, one.asname or one.name) for one in node.names]
            # Empty fields are left out, since each version of Python adds some.
            held = {f: v for f in node._fields if (v := getattr(node, f)) is not None and v != []}
            words.append((type(node).__name__, *held))
            pending += held.values()
        elif isinstance(node, list):
            items = [item for item in node if with_docstrings or not _is_text(item)]
            words.append(len(items))
            pending += items
        else:
            words.append(node)
    is_import = isinstance(top, ast.Import | ast.ImportFrom)
    return Statement(checksum(ascii(words).encode()), _defined(top), reads, imports, is_import)


def _defined(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.Assign | ast.AnnAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        return [target.id for target in targets if isinstance(target, ast.Name)]
    return []


def reachable_digest(sources: Mapping[str, bytes], roots: Iterable[Name]) -> str:
    """Hash the definitions that the roots name, however indirectly, within the given modules.

    A class counts whole. So does whatever a module that is reached runs when it is imported.
    """
    digests, seen, pending = defaultdict[str, dict[int, str]](dict), set(), list(roots)
    while pending:
        module, name = wanted = pending.pop()
        if wanted in seen:
            continue
        seen.add(wanted)
        if f"{module}.{name}" in sources:
            pending.append((f"{module}.{name}", None))
        for at, statement in enumerate(statements(sources.get(module, b""))):
            if statement.is_import:
                pending += [(m, n) for m, n, local in statement.imports if local == name]
            elif at not in digests[module] and (
                name is None or name in statement.defines or not statement.defines
            ):
                digests[module][at] = statement.digest
                pending += [(module, read) for read in statement.reads]
                pending += [(m, n) for m, n, _ in statement.imports]
    ordered = {module: [held[at] for at in sorted(held)] for module, held in digests.items()}
    # The names from outside count too, since an import decides what a local name means.
    outside = sorted(f"{module}.{name}" for module, name in seen if module not in sources)
    return fingerprint([ordered, outside])
