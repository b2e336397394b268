"""The tokenised tables and the endless loader."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from nemo_mm.data import (
    ComparisonData,
    EndlessLoader,
    PromptData,
    load_table,
    store_table,
    tokenized_dataset,
)
from nemo_mm.data.text.tokenizer_files import built_in
from nemo_mm.errors import ConfigError, DataError

OPTIONS = {"from_disk": True, "tokenizer_model_name": "tokenizer", "root_dir": "cache"}
TOKENIZER = built_in()


def save(name, **columns):
    import datasets

    TOKENIZER.save_pretrained("tokenizer")
    table = datasets.Dataset.from_dict(columns)
    datasets.DatasetDict(train=table, valid=table).save_to_disk(name)


def texts(ids, mask):
    return [TOKENIZER.decode(row[kept == 1]) for row, kept in zip(ids, mask, strict=True)]


def test_rows_are_padded_cut_and_mapped():
    save("set", text=["ab", "abcdefgh"], score=[0.5, 1.5], label=[0, 1])
    table = tokenized_dataset("train", 4, "set", **OPTIONS)
    assert table.keys() == {"input_ids", "attention_mask", "score"}
    assert texts(table["input_ids"], table["attention_mask"]) == ["ab", "abcd"]
    assert table["input_ids"][0, -1] == TOKENIZER.eos_token_id
    assert table["input_ids"].dtype == np.int64 and isinstance(table["input_ids"].base, np.memmap)


def test_the_key_is_complete():
    save("set-one", text=list("abcd"))
    save("set-two", text=list("wxyz"))

    def load(split="train", name="set-one", **options):
        table = tokenized_dataset(split, 2, name, **OPTIONS, **options)
        return "".join(texts(table["input_ids"], table["attention_mask"]))

    def first(count):
        return lambda dataset: dataset.select(range(count))

    assert (load(), load(name="set-two"), load()) == ("abcd", "wxyz", "abcd")
    assert [load("valid", valid_size=size) for size in (1, 3, 99)] == ["a", "abc", "abcd"]
    assert [load(pre_tokenization_hook=first(count)) for count in (1, 2)] == ["a", "ab"]
    assert len(list(Path("cache/tables").glob("*/"))) == 7


def test_prompt_data_drops_rows_that_fill_the_length():
    save("set", prompt=["xyz", "x", "xxxxxx"], label=["1", "23", "45"])
    table = PromptData.load("train", 8, "set", **OPTIONS)
    assert texts(table["input_ids"], table["attention_mask"]) == ["xyz1", "x23"]
    assert table["prompt_rindex"].tolist() == [2, 0]


def test_comparison_data():
    good, bad = "1 2 3 4 5", "5 4 3 2 1"
    save("set", prompt=list("pqrs"), chosen=[good, good, "1", bad], rejected=[bad, good, bad, good])
    (batch,) = EndlessLoader(2, 16, ComparisonData, "cpu", "set", infinite=False, **OPTIONS)
    chosen = texts(batch.chosen_input_ids, batch.chosen_attention_mask)
    rejected = texts(batch.rejected_input_ids, batch.rejected_attention_mask)
    assert dict(zip(chosen, rejected, strict=True)) == {
        f"p\n{good}": f"p\n{bad}",
        f"s\n{bad}": f"s\n{good}",
    }


def test_any_table_can_be_stored():
    table = {"a": [[1, 2], [3, 4]], "b": [0.5, 1.5], "keep": [False, True]}
    store_table(table, "folder", ["a"], ("x", "y"), "keep")
    assert {name: array.tolist() for name, array in load_table("folder", ("x", "y")).items()} == {
        "a": [[3, 4]]
    }
    with pytest.raises(DataError, match="no whole table"):
        load_table("folder", ("x",))
    with pytest.raises(DataError, match="differ in length"):
        store_table({"a": [[1], [2, 3]]}, "folder")


@dataclass
class Numbers:
    value: object
    default_dataset = "numbers"

    @staticmethod
    def load(split, length, name):
        return {"value": np.arange(13)}


def batches(count, **options):
    loader = EndlessLoader(3, 1, Numbers, **options)
    return [batch.value.tolist() for batch in islice(loader, count)], loader


def test_epochs_ranks_prefetching_and_resuming():
    plain, _ = batches(8)
    assert len(set(np.ravel(plain[:4]))) == len(set(np.ravel(plain[4:]))) == 12
    assert plain[:4] != plain[4:] and batches(8, seed=1)[0] != plain
    assert batches(99, infinite=False)[0] == plain[:4]
    start, loader = batches(3, prefetch=4)
    assert start + batches(5, prefetch=2, consumed=loader.consumed)[0] == plain
    assert [batches(4, rank=rank, world_size=2)[0] for rank in (0, 1)] == [plain[::2], plain[1::2]]
    with pytest.raises(ConfigError, match="batches of 14 from 13 rows"):
        EndlessLoader(14, 1, Numbers)


def test_an_error_in_a_thread_reaches_the_consumer():
    class Broken(Numbers):
        def __init__(self, value):
            raise KeyError("in the thread")

    with pytest.raises(KeyError, match="in the thread"):
        next(iter(EndlessLoader(3, 1, Broken, prefetch=2)))


def test_a_flipped_bit_in_a_stored_table_is_an_error():
    store_table({"a": np.arange(9)}, "kept")
    path = Path("kept/table/0.bin")
    path.write_bytes(b"\1" + path.read_bytes()[1:])
    with pytest.raises(DataError, match="damaged"):
        load_table("kept")
