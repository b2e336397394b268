"""Tokenise a text dataset once into memory-mapped arrays of one length."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nemo_mm.data.media.store import Location
from nemo_mm.data.sources.hub import load_split
from nemo_mm.data.tokenized.columns import FORMAT, ColumnWriter, Table, open_columns
from nemo_mm.errors import ConfigError, DataError
from nemo_mm.utils.code_identity import code_identity, installed_version
from nemo_mm.utils.entries import report_damage
from nemo_mm.utils.files import (
    cache_folder,
    check_stamp,
    file_digest,
    file_stamp,
    fingerprint,
    locked,
)
from nemo_mm.utils.hub import locate
from nemo_mm.utils.workers import Prefetcher, usable_cpus

_ROWS_AT_ONCE = 1000
_DROPPED = ("text", "prompt", "label", "valid_sample")


@dataclass
class TextTokenizer:
    """Tokenises the column `key`, a text or a list of them, and pads with EOS.

    This is the default `tokenizer_fn`.
    """

    tokenizer: Any
    max_length: int
    key: str = "text"

    def __call__(self, rows: Mapping[str, Any]) -> Table:
        texts = rows[self.key]
        encoded = self.tokenizer(
            texts, max_length=self.max_length, padding="max_length", truncation=True
        )
        return {name: np.array(encoded[name], np.int64) for name in ("input_ids", "attention_mask")}


def tokenized_dataset(
    split: str,
    max_length: int,
    dataset_name: Location,
    tokenizer_fn: Callable[
        [Any, int], Callable[[Mapping[str, Any]], Mapping[str, Any]]
    ] = TextTokenizer,
    *,
    pre_tokenization_hook: Callable[[Any], Any] | None = None,
    root_dir: Location | None = None,
    from_disk: bool = False,
    valid_size: int = 2000,
    num_workers: int | None = None,
    tokenizer_class: Any = None,
    tokenizer_model_name: str = "openai-community/gpt2",
) -> Table:
    """Tokenise a dataset, or load it from the cache, as one read-only array per numeric column.

    `tokenizer_fn(tokenizer, max_length)` gives the function that tokenises a batch of rows. Rows
    whose `valid_sample` is false are dropped.
    """
    from datasets.fingerprint import Hasher

    cache = cache_folder(root_dir)
    dataset = load_split(str(dataset_name), split, from_disk=from_disk)
    tokenizer = _load_tokenizer(tokenizer_model_name, tokenizer_class)
    files = [Path(part["filename"]) for part in dataset.cache_files]
    stamps = {file: file_stamp(file) for file in files}
    content = [file_digest(file, cache) for file in files]
    size = min(valid_size, len(dataset)) if split.startswith("valid") else len(dataset)
    code: list[object] = [
        Hasher.hash(tokenizer),
        *map(code_identity, (tokenizer_fn, pre_tokenization_hook)),
    ]
    code += map(installed_version, ("tokenizers", "transformers"))
    folder = cache / "tables" / fingerprint([FORMAT, content, split, size, max_length, code])
    with locked(folder.with_suffix(".lock")):
        if (stored := open_columns(folder)) is not None:
            return stored
        if folder.exists():
            report_damage(folder)
        dataset = dataset.select(range(size)) if size < len(dataset) else dataset
        dataset = pre_tokenization_hook(dataset) if pre_tokenization_hook else dataset
        tokenise = tokenizer_fn(tokenizer, max_length)

        def batch(start: int) -> Table:
            rows = dataset[start : start + _ROWS_AT_ONCE]
            columns = {name: values for name, values in rows.items() if _is_numeric(values)} | dict(
                tokenise(rows)
            )
            for file, stamp in stamps.items():
                check_stamp(file, stamp)
            kept = [name for name in columns if name not in _DROPPED]
            return _select(columns, kept, "valid_sample" if "valid_sample" in columns else None)

        starts = range(0, len(dataset), _ROWS_AT_ONCE)
        workers = num_workers or max(usable_cpus() // 2, 1)
        with Prefetcher(batch, starts, workers if workers > 1 and starts[1:] else 0) as batches:
            return _write(folder, batches)


def store_table(
    table: Mapping[str, Any],
    folder: Location,
    columns: Sequence[str] | None = None,
    prefix: Sequence[str] = (),
    filter_column: str | None = None,
) -> Table:
    """Store equal-length numeric columns in `folder/prefix...`, in place of an earlier table."""
    path = Path(folder, *prefix, "table")
    names = [name for name in table if name != filter_column] if columns is None else columns
    with locked(path.with_suffix(".lock")):
        return _write(path, [_select(table, names, filter_column)])


def load_table(folder: Location, prefix: Sequence[str] = ()) -> Table:
    if (stored := open_columns(Path(folder, *prefix, "table"))) is None:
        raise DataError(
            f"{Path(folder, *prefix)} holds no whole table, or a damaged one. Store it again."
        )
    return stored


def _load_tokenizer(name: str, tokenizer_class: Any) -> Any:
    from transformers import AutoTokenizer

    tokenizer = (tokenizer_class or AutoTokenizer).from_pretrained(
        locate(name, "tokenizer_model_name").folder()
    )
    if tokenizer.eos_token is None:
        raise ConfigError(f"The tokenizer {name} has no EOS token to pad with.")
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "right"
    return tokenizer


def _is_numeric(values: list[Any]) -> bool:
    first = values[0]
    while isinstance(first, list) and first:
        first = first[0]
    return isinstance(first, int | float)


def _select(table: Mapping[str, Any], names: Sequence[str], filter_column: str | None) -> Table:
    arrays = {}
    for name in [*names, *([filter_column] if filter_column else [])]:
        try:
            arrays[name] = np.asarray(table[name])
        except (KeyError, ValueError) as error:
            raise DataError(
                f"The column {name!r} is missing, or its rows differ in length."
            ) from error
        if arrays[name].dtype.kind not in "biuf" or len(arrays[name]) != len(
            next(iter(arrays.values()))
        ):
            raise DataError(
                f"The column {name!r} must hold numbers, and as many rows as the others."
            )
    kept = arrays[filter_column].astype(bool) if filter_column else slice(None)
    return {name: arrays[name][kept] for name in names}


def _write(folder: Path, batches: Iterable[Table]) -> Table:
    writer = ColumnWriter(folder)
    for batch in batches:
        writer.append(batch)
    return writer.finish()
