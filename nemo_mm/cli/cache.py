"""The commands `nemo-mm cache` and `nemo-mm cache clear`."""

import argparse
import json
from datetime import datetime
from pathlib import Path
from typing import Any

from nemo_mm.cli.arguments import add_command
from nemo_mm.errors import ConfigError, JobError, look_up, suggest
from nemo_mm.utils.console import counted, show


def add_commands(commands: Any) -> None:
    usage = "[clear [KIND ...]] [--cache-dir FOLDER] [--json] [+conf=NAME]"
    parser = add_command(commands, "cache", cache, usage)
    parser.add_argument(
        "words", nargs="*", metavar="clear", help="remove the kinds that follow, or all"
    )
    parser.add_argument(
        "--cache-dir",
        metavar="FOLDER",
        help="default: model.data.cache_dir, else $NEMO_MM_CACHE, else ~/.cache/nemo_mm",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def cache(options: argparse.Namespace, overrides: list[str]) -> None:
    """Show what the cache holds, or clear it.

    `clear` removes the kinds that you name, or else all that can be made again. It leaves other
    files in the folder alone, and what a running job needs.
    """
    from nemo_mm.config import load_config
    from nemo_mm.utils.files import cache_location

    words = [word for word in (*options.words, *overrides) if "=" not in word]
    settings = [word for word in (*options.words, *overrides) if "=" in word]
    configured = load_config(settings).model.data.cache_dir if settings else None
    folder = cache_location(options.cache_dir or configured)
    if words and words[0] != "clear":
        raise ConfigError(
            f"`nemo-mm cache {words[0]}` is unknown.{suggest(words[0], ['clear'])} "
            "Name a folder with --cache-dir."
        )
    if words:
        _clear(folder, words[1:], is_quiet=options.json)
    if options.json or not words:
        _show(folder, options.json)


def _show(folder: Path, as_json: bool) -> None:
    from rich.filesize import decimal

    from nemo_mm.utils.cache_contents import KINDS, usage

    rows: list[dict[str, Any]] = []
    for kind in KINDS:
        entries, size, used = usage(folder / kind)
        last_use = used and datetime.fromtimestamp(used).astimezone().isoformat(timespec="seconds")
        rows.append({"kind": kind, "entries": entries, "bytes": size, "last_use": last_use})
    total = sum(row["bytes"] for row in rows)
    if as_json:
        print(json.dumps({"folder": str(folder), "bytes": total, "kinds": rows}))
        return
    print(f"{folder} holds {decimal(total)}.\n")
    print(f"{'Kind':10}{'Entries':>10}{'Size':>12}  {'Last use':18}Holds")
    for row in rows:
        last_use = (row["last_use"] or "-")[:16].replace("T", " ")
        figures = f"{row['entries']:>10,}{decimal(row['bytes']):>12}"
        show(f"{row['kind']:10}{figures}  {last_use:18}{KINDS[row['kind']].holds}")


def _clear(folder: Path, named: list[str], is_quiet: bool) -> None:
    from nemo_mm.utils.cache_contents import KINDS, keeping_jobs_out, remove, usage

    for name in named:
        look_up(KINDS, name, "KIND")
    if not folder.is_dir():
        lines, needed = [f"There is no cache in {folder}."], list[str]()
    else:
        lines, needed = [], []
        try:
            with keeping_jobs_out(folder) as is_in_use:
                for name in named or KINDS:
                    kind, entries = KINDS[name], usage(folder / name).entries
                    is_chosen = bool(named) or kind.can_be_remade
                    if is_chosen and is_in_use and not kind.outlives_removal:
                        needed += [name] if entries else []
                        continue
                    if is_chosen:
                        remove(folder / name, is_in_use)
                    if entries:
                        lines.append(_outcome(name, entries, is_chosen, kind.can_be_remade))
        except OSError as error:
            raise JobError(f"Cannot clear {folder}: {error}.") from error
    if not is_quiet and (lines or not needed):
        show("\n".join(lines) or f"{folder} holds nothing to clear.")
    if needed:
        raise JobError(
            f"A running job uses {folder}, so these stay: {', '.join(needed)}. Clear them once it "
            "has ended."
        )


def _outcome(kind: str, entries: int, was_removed: bool, can_be_remade: bool) -> str:
    count = f"{kind}: {counted(entries, 'entry', 'entries')}"
    if can_be_remade:
        return f"Removed {count}."
    warning = "They cannot be remade, and a run that was given them needs them"
    if was_removed:
        return f"Removed {count}. {warning}: pass them from Python again to resume it."
    return f"Kept {count}. {warning}. `nemo-mm cache clear {kind}` removes them."
