"""Training on shards equals training on the same records in plain files."""

from pathlib import Path

import pytest
import yaml

from tests.support.ranks import curve, train
from tests.support.samples import write_records
from tests.support.shards import chat_sample, pair_sample, write_energon, write_shards

SHORT = ("trainer.max_steps=2", "model.global_batch_size=4")


def write_plain(name, make, numbers):
    for number in numbers:
        Path(f"{number}.jpg").write_bytes(make(number)["jpg"])
    return write_records(name, [make(at)["json"] | {"image": f"{at}.jpg"} for at in numbers])


@pytest.mark.slow
def test_pairs_from_tars():
    write_shards("set", 2, 3, pair_sample)
    plain = write_plain("pairs.jsonl", pair_sample, range(6))
    found = curve(train("shards", "set", *SHORT, "model.objective=dpo"))
    assert found and found == curve(train("plain", plain, *SHORT, "model.objective=dpo"))


@pytest.mark.slow
def test_a_metadataset_trains_as_its_weighted_datasets():
    fields = {"image": "jpg", "conversation": "json"}
    for name, numbers in (("a", range(3)), ("b", range(3, 9))):
        write_energon(name, "OwnSample", fields, {"train": [list(map(chat_sample, numbers))]})
        write_plain(f"{name}.jsonl", chat_sample, numbers)
    blend = [{"path": "a", "weight": 3}, {"path": "b"}]
    Path("mix.yaml").write_text(yaml.safe_dump({"splits": {"train": {"blend": blend}}}))
    weights = "model.data.concat_sampling_probabilities=[3,1]"
    found = curve(train("shards", "mix.yaml", *SHORT))
    assert found and found == curve(train("plain", "[a.jsonl,b.jsonl]", *SHORT, weights))
