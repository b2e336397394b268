"""WebDataset's tars, and img2dataset's output."""

import pytest

from tests.support.datasets import check, run_data, show
from tests.support.shards import caption_sample, chat_sample, jpeg, pair_sample, write_shards
from tests.support.sources import answers


@pytest.mark.parametrize("make", [caption_sample, chat_sample, pair_sample])
def test_a_folder_of_shards_is_checked_shown_and_indexed(make):
    write_shards("set", 2, 3, make)
    overrides = ["model.objective=dpo"] if make is pair_sample else []
    report = check("set", *overrides)
    assert report["problems"] == []
    for number, line in enumerate(show("set", *overrides)):
        assert f"Picture {number}." in answers(line)[0]
    corpus = run_data("set", *overrides).corpus
    sources = [part.samples(at)[0].media[0].source for part in corpus.parts for at in range(3)]
    assert not any(isinstance(source, bytes) for source in sources)
    assert list(map(bytes, sources)) == list(map(jpeg, range(6)))
