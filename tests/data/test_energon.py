"""Energon's prepared datasets and metadatasets."""

import json
import pickle
from pathlib import Path

import pytest
import yaml

from nemo_mm.config import load_config
from nemo_mm.config.data_schema import DataConfig, DatasetConfig
from nemo_mm.data.blends import flatten_blends
from nemo_mm.data.sources.find import list_dataset
from nemo_mm.errors import ConfigError, DataError
from tests.support.datasets import run_data, show
from tests.support.samples import noise_image, record, write_records, write_video
from tests.support.shards import caption_sample, jpeg, write_energon, write_shard
from tests.support.sources import answers, raw_records, values

CAPTIONS = {"image": "jpg", "caption": "txt"}


def captions(folder, train=(3, 3), val=(2,), **options):
    numbers = iter(range(1000))
    splits = {
        split: [[caption_sample(next(numbers)) for _ in range(size)] for size in sizes]
        for split, sizes in (("train", train), ("val", val), ("test", ()))
    }
    return write_energon(folder, "CaptioningSample", CAPTIONS, splits, **options)


def numbers(path, *split, **settings):
    return [int(one["__key__"]) for one in values(path, *split, **settings)]


def metadataset(name="mix.yaml", **splits):
    header = {"__module__": "megatron.energon", "__class__": "MetadatasetV2"}
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(yaml.safe_dump(header | {"splits": splits}))
    return name


def test_splits_and_excludes():
    captions("set", (3, 3, 2), exclude=["train-2.tar", "train-{0..1}.tar/00000000{1,3}"])
    assert numbers("set") == [0, 2, 4, 5]
    assert numbers("set", "validation") == numbers("set", split="val") == [8, 9]
    assert numbers("set/train-*.tar") == list(range(8))
    with pytest.raises(DataError, match="gives the split 'test' no shards"):
        values("set", split="test")
    with pytest.raises(DataError, match="has no split 'other', only test, train, val"):
        values("set", split="other")


def test_shards_are_listed_with_counts_and_without_being_opened():
    captions("set", exclude=["train-1.tar/000000004"])
    Path("set/train-0.tar").write_bytes(b"?" * 600)
    files = list_dataset(DatasetConfig(path="set"), "train")
    assert [(one.address, one.samples) for one in files] == [
        ("set/train-0.tar", 3),
        ("set/train-1.tar", 2),
    ]


def test_a_changed_exclude_changes_the_index():
    captions("set")
    assert len(run_data("set").corpus) == 6
    captions("set", exclude=["train-0.tar/000000001"])
    (part, _) = run_data("set").corpus.parts
    sources = [part.samples(at)[0].media[0].source for at in range(len(part))]
    assert not isinstance(sources[0], bytes) and list(map(bytes, sources)) == [jpeg(0), jpeg(2)]


def test_the_older_files():
    meta = captions("set") / ".nv-meta"
    (meta / ".info.yaml").write_text(yaml.safe_dump(json.loads((meta / ".info.json").read_text())))
    (meta / ".info.json").unlink()
    (meta / "split.yaml").write_text("split_parts: {train: ['train-{0..1}.tar']}")
    described = {"__module__": "megatron.energon", "__class__": "CaptioningWebdataset"}
    (meta / "dataset.yaml").write_text(yaml.safe_dump(described | {"field_map": CAPTIONS}))
    assert numbers("set") == list(range(6))
    write_shard("set/train-1.tar", [caption_sample(0)])
    with pytest.raises(DataError, match=r"train-1.tar holds 1 sample, but had 3"):
        values("set")
    Path("set/train-1.tar").unlink()
    with pytest.raises(DataError, match=r"1 shard that does not exist: set/train-1.tar"):
        values("set")


def test_each_type_of_sample():
    clip = write_video("v.mp4", [noise_image(0, 32, 32)] * 4).read_bytes()
    asked = {"image": "png,jpg", "context": "json[qa][0][q]", "answers": "json[qa][0][a]"}
    chat = record("<image><image>Same?", "No.")["conversations"]
    cases = {
        "CaptioningSample": (
            {"image": "jpg", "caption": "json[nope],json[alt]"},
            {"jpg": jpeg(0), "json": {"alt": "A cat."}, "txt": "Not this."},
            (1, 0, "", "A cat."),
        ),
        "VQASample": (
            asked,
            {"jpg": jpeg(0), "json": {"qa": [{"q": "What?", "a": ["dog", "cat", "cat"]}]}},
            (1, 0, "What?", "cat"),
        ),
        "WeightedSample": (
            asked | {"answer_weights": "json[w]"},
            {"jpg": jpeg(0), "json": {"qa": [{"q": "What?", "a": ["a", "b"]}], "w": [0.1, 1]}},
            (1, 0, "What?", "b"),
        ),
        "MultiChoiceVQASample": (
            {"image": "jpg", "context": "txt", "choices": "json", "correct_choice_idx": "cls"},
            {"jpg": jpeg(0), "txt": "Is it red or blue?", "json": ["red", "blue"], "cls": 1},
            (1, 0, "blue?\nA. red\nB. blue", "B"),
        ),
        "VidQASample": (
            {"video": "mp4", "context": "q.txt", "answers": "a.txt"},
            {"mp4": clip, "q.txt": "What moves?", "a.txt": "Nothing."},
            (0, 1, "What moves?", "Nothing."),
        ),
        "InterleavedSample": (
            {"sequence": "json"},
            {"json": ["One:", "1.jpg", "Two:", "0.jpg"], "0.jpg": jpeg(0), "1.jpg": jpeg(1)},
            (2, 0, "Two:", "One:"),
        ),
        "TextSample": ({"text": "txt"}, {"txt": "Words."}, (0, 0, "", "Words.")),
        "ChatMLWebdataset": (
            {"imgs": "jpgs", "videos": "videos", "conversation": "json"},
            {
                "jpgs": pickle.dumps([jpeg(0), jpeg(1)]),
                "videos": pickle.dumps([]),
                "json": {"conversations": chat},
            },
            (2, 0, "Same?", "No."),
        ),
        "Frames": (
            {"imgs": "jpgs", "videos": "videos", "conversation": "json"},
            {
                "videos": pickle.dumps([[jpeg(0), jpeg(1)]]),
                "json": record("<video>What?", "Fog.")["conversations"],
            },
            (0, 1, "What?", "Fog."),
        ),
    }
    for name, (field_map, sample, _) in cases.items():
        write_energon(name, name, field_map, {"train": [[sample]]})
    lines = show(f"[{','.join(cases)}]", "model.data.num_frames=2")
    for line, (*_, (images, videos, question, answer)) in zip(lines, cases.values(), strict=True):
        assert (len(line["images"]), len(line["videos"])) == (images, videos)
        assert question in line["text"] and answers(line)[0].startswith(answer)
    assert values("InterleavedSample")[0]["images"] == [jpeg(1), jpeg(0)]


def test_pairs_go_by_their_fields_names():
    sides = {"prompt": "json[q]", "chosen": "json[a][0]", "rejected": "json[a][1]"}
    sample = {"jpg": jpeg(0), "json": {"q": "What?", "a": ["A cat.", "A dog."]}}
    write_energon("set", "OwnSample", {"image": "jpg", **sides}, {"train": [[sample]]})
    assert run_data("set", "model.objective=dpo").corpus.column("is_pair").tolist() == [1]


def test_a_sample_that_does_not_fit_its_map_is_a_bad_record():
    fields = {"context": "json[q]", "choices": "json[c]", "correct_choice_idx": "json[i]"}
    samples = [{"json": {"q": "?", "c": ["a"]}}, {"json": {"q": "?", "c": ["a"], "i": 1}}]
    write_energon("set", "MultiChoiceVQASample", fields, {"train": [samples]})
    missing, beyond = (raw.error for raw in raw_records("set"))
    assert "sample 000000000, the `field_map` expects 'correct_choice_idx' at 'json[i]'" in missing
    assert "none of 1 option," in beyond


def test_code_is_named_but_never_run(caplog):
    sample = {"jpg": jpeg(0), "json": {"context": "What?", "answers": ["A cat."]}}
    write_energon("set", "VQASample", None, {"train": [[sample]]}, sample_loader="sample_loader.py")
    Path("set/.nv-meta/sample_loader.py").write_text("open('touched', 'w')")
    (one,) = values("set")
    assert (one["question"], one["answer"], one["image"]) == ("What?", "A cat.", jpeg(0))
    assert "(sample_loader.py), which is never run" in caplog.text
    Path("set/.nv-meta/dataset.yaml").write_text("!!python/object/apply:os.mkdir [touched]")
    with pytest.raises(DataError, match=r"dataset.yaml is not valid"):
        values("set")
    assert not Path("touched").exists()


def flattened(path, **settings):
    data = flatten_blends(DataConfig(data_path=path, **settings))
    assert flatten_blends(data) == data
    return data, data.concat_sampling_probabilities


def test_nested_blends_are_flattened():
    for name in "abc":
        captions(f"sets/{name}")
    inner = [{"path": "b", "subflavors": {"x": 1}}, {"path": "c", "weight": 3, "split_part": "val"}]
    metadataset("sets/inner.yaml", train={"datasets": inner})
    outer = [{"path": "./sets/a", "weight": 2}, {"path": "sets/inner.yaml", "weight": 8}]
    path = metadataset(train={"blend": outer}, val={"path": "sets/a"})
    data, weights = flattened(path, val_dataset=path)
    assert weights == pytest.approx([0.2, 0.2, 0.6])
    assert [(one.name, one.path, one.split) for one in data.data_path + data.val_dataset] == [
        ("a", "sets/a", "train"),
        ("b", "sets/b", "train"),
        ("c", "sets/c", "val"),
        ("a", "sets/a", "val"),
    ]
    assert len(values(path)) == 6 + 6 + 2
    _, weights = flattened([path, "more.json"], concat_sampling_probabilities=[10, 5])
    assert weights == pytest.approx([2, 2, 6, 5])
    with pytest.raises(ConfigError, match="need weights too"):
        flattened([path, "more.json"])


def test_a_metadataset_in_an_object_store(s3):
    captions("sets/a", exclude=["train-0.tar/000000001"])
    metadataset("sets/mix.yaml", train={"blend": [{"path": "a", "weight": 3}, {"path": "./a"}]})
    address = s3.upload("sets")
    data, weights = flattened(f"{address}/mix.yaml")
    assert weights == [0.75, 0.25] and data.data_path[0].path == f"{address}/a"
    assert values(f"{address}/a") == values("sets/a")


def test_repetitions_count_samples():
    captions("a"), captions("b", (2,))
    blend = [{"path": "a"}, {"path": "b"}]
    assert flattened(metadataset(train={"blend_epochized": blend}))[1] is None
    blend[1]["repetitions"] = 9
    assert flattened(metadataset(train={"blend_epochized": blend}))[1] == [6 / 24, 18 / 24]


def test_subsets_and_other_descriptions():
    captions("a", (4, 4, 2))
    Path("a/.nv-meta/few.yaml").write_text("split_parts: {train: [train-2.tar]}")
    write_records("chats.jsonl", [record("Q", "A", __key__="77"), record("Q", "A", __key__="78")])
    blend = [
        {"path": "a", "subset": {"range": ["20%", "100%"]}},
        {"path": "a", "subset": {"range": [6, "end"]}},
        {"path": "a", "split_config": "few.yaml"},
    ]
    cut = {"blend": blend, "subset": {"range": ["0%", "50%"]}}
    data, _ = flattened(metadataset(train={"blend": [cut, {"path": "chats.jsonl"}]}))
    found = [numbers(one.path, subset=one.subset, split=one.split) for one in data.data_path]
    assert found == [[2, 3, 4, 5], [6, 7], [8], [77, 78]]


@pytest.mark.parametrize(
    ("train", "words"),
    [
        ({"join": [{"path": "a"}], "joiner": {"__module__": "os"}}, "uses `join`"),
        ({"blend": [{"path": "a", "aux": {"media": "filesystem://x"}}]}, "uses `aux`"),
        ({"blend": [{"path": "a", "wieght": 1}]}, "unknown key 'wieght'"),
        ({"blend": [{"path": "a", "weight": -1}]}, "`weight` must be a number"),
        ({"blend": [{"path": "a", "repetitions": 2}]}, "takes `weight`, not `repetitions`"),
        ({"blend": []}, "is empty"),
        ({"path": "gone"}, "names the dataset gone, which does not exist"),
        ({"path": "mix.yaml"}, "names itself"),
        ({"path": "a", "subset": {"range": ["50%", 3]}}, "`range` must be like"),
    ],
)
def test_what_a_metadataset_cannot_have_is_named(train, words):
    Path("a").mkdir()
    with pytest.raises(DataError, match=f"mix.yaml.*{words}"):
        flattened(metadataset(train=train))


def test_nevas_keys_name_the_datasets():
    keys = "model.energon.data.splits"
    train = f"{keys}.train.datasets=[{{path: a, weight: 3}}, {{path: b, split_part: test}}]"
    val, switch = f"{keys}.val.datasets=[{{path: a}}]", "model.energon.use_energon=true"
    data = load_config(["+conf=demo", switch, train, val]).model.data
    assert [(one.path, one.split) for one in data.training_sets()] == [("a", None), ("b", "test")]
    assert data.concat_sampling_probabilities == [3, 1] and data.validation_sets()[0].path == "a"
    assert load_config([train, "model.data.data_path=c"]).model.data.data_path == "c"
    assert load_config([switch, "model.data.data_path=c"]).model.data.data_path == "c"
    with pytest.raises(ConfigError, match="datasets has no `path`"):
        load_config([switch, f"{keys}.train.datasets=[{{path: null, weight: 1}}]"])
