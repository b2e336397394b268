"""The index is reused only when nothing that shaped it has changed, and is never half there."""

import os
import resource
import sys
from pathlib import Path

import numpy as np
import pytest

from nemo_mm.data.dataset import open_corpus
from nemo_mm.data.formats.converters import CONVERTERS
from nemo_mm.data.index import build, code_key, codec
from nemo_mm.data.sample import IGNORE_INDEX
from nemo_mm.errors import ConfigError, DataError, JobError
from nemo_mm.utils.files import read_metrics
from nemo_mm.utils.plugins import import_plugin, plugin_scope
from nemo_mm.utils.source_code import reachable_digest
from tests.support import commands, datasets
from tests.support.ranks import run_ranks
from tests.support.samples import noise_image, record, write_records

SMALL_PIECES = "model.data.preprocessing_batch_size=4"
ONE_WORKER = "model.data.preprocessing_num_workers=1"
HOOK = """
def hook(record):
    with open("seen", "a") as file:
        file.write("x")
    return record
"""
COUNTED = "model.data.pre_tokenization_hook=hook.py:hook"


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("NEMO_MM_CACHE", str(tmp_path / "cache"))
    Path("pictures").mkdir()
    noise_image(0).save("pictures/0.png")
    Path("hook.py").write_text(HOOK)
    records = [record(f"<image>q{n}", "a" * (n + 1), image="pictures/0.png") for n in range(20)]
    return write_records("data.json", records)


def index(*overrides):
    (part,) = datasets.run_data("data.json", *overrides).corpus.parts
    return part


def contents(part):
    found = [part.samples(item)[0] for item in range(len(part))]
    return [(s.tokens.tolist(), s.labels.tolist(), s.media, s.placeholders) for s in found]


def test_runs_survive_storing():
    for seed in range(200):
        rng = np.random.default_rng(seed)
        ids = rng.choice([IGNORE_INDEX, 0, 1, 2**30], 12).repeat(rng.integers(1, 4, 12))
        np.testing.assert_array_equal(codec.unpack_runs(codec.pack_runs(ids)), ids)
    assert len(codec.pack_runs(np.full(576, 7))) == 2


@pytest.mark.parametrize(
    "change",
    [
        "model.data.conv_template=v1",
        "model.data.default_system=Hello",
        "model.data.train_on_prompt=true",
        "model.data.max_samples=3",
        "model.data.sep_image_conv_front=true",
        "model.encoder_seq_length=150",
        "model.mm_cfg.use_im_start_end=true",
        "model.mm_cfg.vision_encoder.patch_dim=16",
        "model.mm_cfg.mm_mlp_adapter_type=mlp_downsample",
        "model.tokenizer.additional_special_tokens=[q1]",
    ],
)
def test_a_setting_that_shapes_samples_is_in_the_key(change):
    write_records("data.json", [record("<image>q1", "a" * 200, image="pictures/0.png")] * 5)
    assert contents(index()) != contents(index(change))


def test_other_settings_and_a_copy_of_the_file_reuse_the_index():
    built = index().metadata["built"]
    Path("data.json").write_bytes(Path("data.json").read_bytes())
    assert index("model.seed=5", "model.global_batch_size=2").metadata["built"] == built
    assert index("model.data.overwrite_cache=true").metadata["built"] > built


def test_an_edit_that_keeps_size_and_time_is_noticed(data):
    before, status = contents(index()), data.stat()
    data.write_text(data.read_text().replace("q0", "z0"))
    os.utime(data, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert contents(index())[0] != before[0]


def test_an_edited_hook_is_noticed():
    index(COUNTED)
    Path("hook.py").write_text(HOOK + "LIMIT = 2\n")
    index(COUNTED)
    assert len(Path("seen").read_text()) == 40


def flip(path, at, keeps_time=False):
    status, content = path.stat(), bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)
    if keeps_time:  # as when the disk itself fails
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_any_damage_to_an_index_is_reported_and_mended(caplog):
    model, processor = datasets.prepared("data.json", SMALL_PIECES, ONE_WORKER)

    def opened():
        return open_corpus(model.data, processor).parts[0]

    before = contents(opened())
    (path,) = Path("cache/index").glob("*.index")
    size = path.stat().st_size
    for damage in (
        lambda: path.write_bytes(b""),
        lambda: os.truncate(path, path.stat().st_size - 8),
        lambda: flip(path, 60, keeps_time=True),
        lambda: flip(path, -20, keeps_time=True),
        *(lambda at=at: flip(path, at) for at in (0, 60, size // 2, -1)),
    ):
        damage()
        caplog.clear()
        assert contents(opened()) == before and "is damaged" in caplog.text
        opened()
        caplog.clear()
        assert contents(opened()) == before and not caplog.text


def losses(name, *overrides):
    settings = ["model.data.data_path=data.json", "trainer.max_steps=2", *overrides]
    output = commands.nemo_mm(
        "train", "+conf=demo", f"exp_manager.explicit_log_dir={name}", *settings
    )
    steps = read_metrics(Path(name, "metrics.jsonl"))
    return [step["loss"] for step in steps if "loss" in step], output.err


@pytest.mark.slow
def test_a_flipped_bit_among_the_tokens_changes_no_loss():
    before, _ = losses("first")
    flip(next(Path("cache/index").glob("*.index")), 60)
    after, said = losses("second")
    assert before and after == before and "is damaged, and is rebuilt" in said


@pytest.mark.parametrize("is_damaged", [False, True])
def test_an_interrupted_build_goes_on_from_its_last_sound_block(monkeypatch, is_damaged):
    options, append = (COUNTED, SMALL_PIECES, ONE_WORKER), build._Writer.append

    def append_twice(writer, chunk):
        if writer.metadata["total"] == 8:
            raise KeyboardInterrupt
        append(writer, chunk)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(build._Writer, "append", append_twice)
        index(*options)
    if is_damaged:
        flip(next(Path("cache/index").glob("*.partial")), -1)
    assert contents(index(*options)) == contents(index())
    assert len(Path("seen").read_text()) == 12 + (16 if is_damaged else 12)


def test_a_file_that_is_cut_while_it_is_indexed_leaves_nothing():
    path = write_records("a.jsonl", [record(f"q{n}", "a " * 40) for n in range(400)])
    whole = path.read_bytes()
    Path("hook.py").write_text(
        "import os\ndef hook(record):\n"
        "    if 'q20' in str(record) and os.path.exists('cut'):\n"
        f"        os.remove('cut'), os.truncate('a.jsonl', {whole.index(b'q250')})\n"
        "    return record\n"
    )
    Path("cut").touch()
    with pytest.raises(JobError, match=r"a\.jsonl changed while it was read"):
        datasets.check(path, COUNTED, SMALL_PIECES, ONE_WORKER)
    assert not list(Path("cache/index").glob("*.partial"))
    path.write_bytes(whole)
    assert datasets.check(path, COUNTED)["usable"] == 400


@pytest.mark.parametrize(
    "place", ["from wording import WORDS\n{}", "{}    from wording import WORDS\n"]
)
def test_an_edit_to_a_module_that_a_plugin_imports_is_noticed(place):
    hook = place.format("def hook(record):\n") + "    return {'text': WORDS[0]}\n"
    Path("hook.py").write_text(hook)
    seen = []
    for text in ("old", "newer"):
        Path("wording.py").write_text(f"WORDS = [{text!r}]\n")
        seen += run_ranks(1, _contents_with_hook_on_path)
    assert seen[0] != seen[1]


def _contents_with_hook_on_path():
    sys.path.insert(0, str(Path.cwd()))
    return _contents_with_hook()


def test_a_plugin_runs_anew_once_its_helper_is_edited(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("hook.py").write_text("from a_helper import TEXT\ndef hook(_): return {'text': TEXT}\n")
    for text in ("old", "new"):
        Path("a_helper.py").write_text(f"TEXT = {text!r}\n")
        assert text in datasets.texts("data.json", COUNTED)[0]


def test_a_plugin_that_fails_does_so_each_time_and_registers_nothing():
    Path("half.py").write_text(
        "from nemo_mm.data import register_converter\nregister_converter('half', dict)\n1 / 0\n"
    )
    with plugin_scope():
        for _ in range(2):
            with pytest.raises(ConfigError, match="ZeroDivisionError"):
                import_plugin("half.py")
            assert "half" not in CONVERTERS


@pytest.mark.slow
def test_evaluate_knows_the_converter_of_a_run():
    Path("riddles.py").write_text(
        "from nemo_mm.data import Conversation, Message, register_converter\n"
        "register_converter('riddles', lambda record, _: Conversation(\n"
        "    prompt=[Message('user', record['q'])], response=[Message('assistant', record['a'])]))"
    )
    write_records("data.json", [{"q": "Why?", "a": "So."}] * 2)
    losses("run", "model.data.plugins=[riddles.py]", "model.data.formatting=riddles")
    commands.nemo_mm("evaluate", "run", "--data", "data.json", "--max-new-tokens", "2")


def test_a_file_reads_the_same_alone_and_in_its_folder():
    Path("set").mkdir()
    noise_image(0).save("set/0.png")
    write_records("set/a.jsonl", [record('<img src="0.png">What?', "Noise.")])
    assert datasets.texts("set") == datasets.texts("set/a.jsonl")
    assert len(list(Path("cache/index").glob("*.index"))) == 1


def test_only_code_that_can_alter_an_index_is_in_its_key():
    def key(module="", old=b"", new=b""):
        sources, name = dict(code_key._SOURCES), f"nemo_mm.{module}"
        if module:
            assert old in sources[name]
            sources[name] = sources[name].replace(old, new, 1)
        roots = [("nemo_mm.data.index.build", None)]
        return reachable_digest(sources, roots)

    assert key("data.text.render", b'"""', b'# A comment.\n\n"""More. ') == key()
    assert key("data.text.render", b"\nclass ", b"\ndef unused(): pass\nclass ") == key()
    assert key("data.batches.plan", b"return ", b"return 0 or ") == key()
    for module in ("text.render", "text.word_cache", "formats.parts", "media.video", "pairs"):
        assert key(f"data.{module}", b"    return ", b"    return 0 or ") != key(), module


def test_another_version_of_the_tokenizers_library_voids_the_index(monkeypatch):
    built = index().metadata["built"]
    monkeypatch.setattr("tokenizers.__version__", "0.0")
    monkeypatch.setattr(code_key, "_index_code", code_key._index_code.__wrapped__)
    assert index().metadata["built"] > built


def _run_under_limit(limit, value, overrides):
    resource.setrlimit(limit, (value, resource.getrlimit(limit)[1]))
    return commands._main(overrides)


@pytest.mark.slow
def test_more_files_and_datasets_than_descriptors_train():
    Path("set").mkdir()
    for n in range(500):
        write_records(
            f"set/{n}.jsonl", [record(f"q{n}", "An answer. " * 5)] * (200 if n < 9 else 1)
        )
    paths = ",".join(["set", *(f"set/{n}.jsonl" for n in range(499))])
    weights = f"model.data.concat_sampling_probabilities={[1] * 500}"
    words = ["train", "+conf=demo", f"model.data.data_path=[{paths}]", weights]
    (output,) = run_ranks(
        1, _run_under_limit, resource.RLIMIT_NOFILE, 256, [*words, "trainer.max_steps=2"]
    )
    assert output.status == 0, output.err


def test_a_cache_without_room_is_named():
    words = ["data", "check", "+conf=demo", "model.data.data_path=data.json"]
    (output,) = run_ranks(1, _run_under_limit, resource.RLIMIT_FSIZE, 1000, words)
    assert output.status and "cache/index is full" in output.err
    assert len(index()) == 20


def test_workers_give_the_same_index():
    assert contents(index(SMALL_PIECES, "model.data.preprocessing_num_workers=3")) == contents(
        index("model.data.overwrite_cache=true")
    )


def test_one_of_several_processes_builds():
    found = run_ranks(3, _contents_with_hook)
    assert found[0] == found[1] == found[2] and len(Path("seen").read_text()) == 20


def _contents_with_hook():
    return contents(index(COUNTED))


def test_media_that_come_and_go_are_noticed():
    built = index().metadata["built"]
    noise_image(1).save("pictures/other.png")
    assert index().metadata["built"] == built
    Path("pictures/0.png").rename("0.png")
    with pytest.raises(DataError, match="20 bad record"):
        index()
    Path("0.png").rename("pictures/0.png")
    assert len(index()) == 20


def test_a_picture_whose_size_counts_is_watched():
    before = contents(index("model.data.image_aspect_ratio=keep"))
    noise_image(0, 30, 30).save("pictures/0.png")
    assert len(contents(index("model.data.image_aspect_ratio=keep"))[0][0]) < len(before[0][0])
