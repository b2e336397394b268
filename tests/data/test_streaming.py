"""The order, the cache and the errors of streamed data, in one process."""

import json
import os
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pyarrow.parquet
import pytest

from nemo_mm.checkpoint.resolve import resolve_model
from nemo_mm.config import load_config
from nemo_mm.data.dataset import open_run_data
from nemo_mm.data.order import SampleOrder
from nemo_mm.data.records import Readers
from nemo_mm.data.streaming.cache import WindowCache
from nemo_mm.data.streaming.lists import CannotStreamError, store_lists
from nemo_mm.data.streaming.start import open_stream
from nemo_mm.errors import DataError, JobError, NetworkError
from nemo_mm.models.processing import build_processor
from tests.support import datasets
from tests.support.samples import record, write_records
from tests.support.shards import write_shards

STREAMING = ("model.data.streaming=true", "model.data.streaming_window=2")
IN_ORDER = "model.data.dataloader_type=single"


@pytest.fixture(autouse=True)
def _cache_of_this_test(monkeypatch):
    monkeypatch.setenv("NEMO_MM_CACHE", str(Path("cache").absolute()))


def write_tables(folder, shards=6, samples=4, suffix=".jsonl"):
    Path(folder).mkdir()
    for shard in range(shards):
        rows = [record("Which?", f"{folder} {shard}." + " More." * at) for at in range(samples)]
        path = Path(folder, f"{shard:05}{suffix}")
        if suffix == ".parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        else:
            write_records(path, rows)
    return folder


class Job:
    def __init__(self, path, *overrides, position=0, bookmark=None, **options):
        overrides = ["+conf=demo", f"model.data.data_path={path}", *STREAMING, *overrides]
        self.config, self.start = load_config(overrides), (position, bookmark)
        model = self.config.model
        self.processor = build_processor(model, resolve_model(model))
        readers = Readers(model.data, self.processor)
        self.data, self.order = open_stream(self.config, readers, False, bookmark, **options)
        self.bookmarks, self.cached = [], []

    def steps(self, count, size=3, workers=0):
        """Each step's samples, as pairs of a file and a record."""
        steps = []
        with self.order.draws(*self.start, size, workers) as draws:
            for draw in islice(draws, count):
                if draw.error:
                    raise draw.error
                steps.append(names(self.data.corpus, draw.items))
                self.cached.append(len(list(Path("cache/windows").glob("*/"))))
                self.order.trained(draw.bookmark)
                self.bookmarks.append(json.loads(json.dumps(draw.bookmark)))
        return steps


def names(corpus, items):
    return [corpus.problem(item, "")[:2] for item in items]


def joined(steps):
    return [sample for step in steps for sample in step]


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".tar"])
def test_an_epoch_holds_every_sample_once_and_a_window_mixes_its_shards(suffix):
    write_shards("a", 6, 4) if suffix == ".tar" else write_tables("a", suffix=suffix)
    samples = joined(Job(f"a/*{suffix}").steps(16))
    everything = [(f"a/{shard:05}{suffix}", at) for shard in range(6) for at in range(4)]
    assert sorted(samples[:24]) == sorted(samples[24:]) == everything
    windows = [frozenset(file for file, _ in samples[at : at + 8]) for at in range(0, 48, 8)]
    assert {len(files) for files in windows} == {2}
    assert windows[:3] != windows[3:]
    assert samples[:8] != sorted(samples[:8])


def test_the_order_is_the_one_that_stored_runs_have():
    samples = joined(Job(write_tables("a")).steps(12))[::6]
    stored = [(1, 2), (5, 1), (4, 2), (2, 1), (2, 0), (0, 2)]
    assert [(int(file[2:7]), at) for file, at in samples] == stored


def test_without_shuffling_the_files_are_read_in_order():
    paths = f"[{write_tables('a', 3)},{write_tables('b', 2)}]"
    samples = joined(Job(paths, IN_ORDER).steps(5, size=4))
    assert samples == sorted(set(samples))


@pytest.mark.parametrize("weights", ["null", "[1,3]"])
def test_data_that_fits_a_window_trains_and_validates_as_without_streaming(weights):
    job = Job(
        f"[{write_tables('a', 3)},{write_tables('b', 2, 5)}]",
        "model.data.streaming_window=5",
        "model.data.val_rate=0.2",
        f"model.data.concat_sampling_probabilities={weights}",
    )
    model = job.config.model
    whole = open_run_data(model, job.processor)
    order = SampleOrder(whole.training, model.data.concat_sampling_probabilities, model.seed, True)
    assert job.steps(20) == [names(whole.corpus, order.take(3 * at, 3)) for at in range(20)]
    assert names(job.data.corpus, job.data.validation) == names(whole.corpus, whole.validation)
    assert job.order.epoch_size == order.epoch_size


@pytest.mark.parametrize("weights", ["null", "[1,2]"])
def test_a_resume_after_any_step_goes_on_exactly_on_any_rank(weights):
    paths = f"[{write_tables('a', 3, 3)},{write_tables('b', 2, 3)}]"
    blend = f"model.data.concat_sampling_probabilities={weights}"
    unbroken = Job(paths, blend)
    steps = unbroken.steps(9, workers=1)
    places = [place for bookmark in unbroken.bookmarks for place in bookmark["places"]]
    assert [0, 1, 0] in places  # a window's end
    assert [1, 0, 0] in places  # an epoch's end
    for done, bookmark in enumerate(unbroken.bookmarks[:6], 1):
        resumed = Job(paths, blend, position=3 * done, bookmark=bookmark, rank=done)
        assert resumed.steps(3) == steps[done : done + 3]
    if weights != "null":
        assert {sum(file.startswith("a") for file, _ in step) for step in steps} == {1}


def test_a_start_and_a_resume_fetch_one_window_and_the_cache_stays_small(s3, monkeypatch):
    address = s3.upload(write_tables("a", shards=12))
    job = Job(address)
    assert len(s3.fetched()) == 2
    steps = job.steps(14, workers=1)
    assert len(s3.fetched()) <= 14  # an epoch, and the window after it
    assert max(job.cached) <= 6
    assert [path.name for path in Path("cache").iterdir()] == ["windows"]
    monkeypatch.setenv("NEMO_MM_CACHE", "other")
    s3.requests.clear()
    resumed = Job(address, position=24, bookmark=job.bookmarks[7])
    assert resumed.steps(2) == steps[8:10]
    assert {f"{address[:-1]}{key}" for key in s3.fetched()} == {f for f, _ in joined(steps[8:10])}


def test_a_shard_stays_while_another_process_holds_it_and_no_longer():
    cache, key = WindowCache(Path("windows")), "ab" * 16
    with cache.filling(key) as folder:
        (folder / "copy").touch()
    program = (
        "from pathlib import Path; from nemo_mm.data.streaming.cache import WindowCache;"
        f"WindowCache(Path('windows')).hold('{key}'); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as holder:
        holder.stdout.readline()
        cache.sweep()
        was_kept = folder.exists()
        holder.kill()
    cache.sweep()
    assert was_kept
    assert not folder.exists()


def test_a_rank_passes_over_a_shard_that_another_is_fetching():
    shards = Job(write_tables("a"), IN_ORDER).order.shards
    program = (
        "from pathlib import Path; from nemo_mm.data.streaming.cache import WindowCache\n"
        f"with WindowCache(Path('cache/windows')).filling('{shards.listed[4].file.digest}'):\n"
        "    print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as other:
        other.stdout.readline()
        shards.prepare(4)
        indexes = len(list(Path("cache/windows").rglob("*.index")))
        other.kill()
    assert (indexes, len(shards.open(4))) == (2, 4)


def test_held_out_samples_are_never_trained_and_the_same_after_a_resume():
    job = Job(write_tables("a"), "model.data.valid_size=3")
    held = names(job.data.corpus, job.data.validation)
    trained = joined(job.steps(14))
    assert (len(held), len(set(trained)), len({*held, *trained})) == (3, 21, 24)
    resumed = Job("a", "model.data.valid_size=3", position=12, bookmark=job.bookmarks[3])
    assert names(resumed.data.corpus, resumed.data.validation) == held


def test_only_the_validation_files_that_are_used_are_read():
    limit = ("model.global_batch_size=5", "trainer.limit_val_batches=1")
    job = Job(write_tables("a"), f"model.data.val_dataset={write_tables('v')}", *limit)
    files = {file for file, _ in names(job.data.corpus, job.data.validation)}
    assert files == {"v/00000.jsonl", "v/00001.jsonl"}
    assert set(job.data.corpus.dataset_of(job.data.validation)) == {1}


@pytest.mark.parametrize(
    ("size", "said"), [(0, "is empty"), (3072, "cut short"), (None, "is empty")]
)
def test_a_cut_or_empty_shard_is_named(size, said):
    shard = write_shards("a", 4, 3)[3]
    os.truncate(shard, size or 0)
    if size is None:  # a tar without members
        shard.write_bytes(bytes(10240))
    with pytest.raises(DataError, match=rf"00003\.tar.* {said}"):
        Job("a/*.tar", IN_ORDER).steps(3, workers=1)


def test_a_shard_that_changes_is_named_during_the_run_and_at_a_resume(caplog):
    job, stored = Job(write_tables("a"), IN_ORDER), Path("shards.json")
    store_lists(stored, job.config.model.data, job.order.shards.training_files())
    write_records("a/00009.jsonl", [record("New?", "Yes.")])
    assert len(Job("a", stored_list=stored).order.streams[0].shards) == 6
    assert "without 1 file that" in caplog.text
    write_records("a/00004.jsonl", [record("Other?", "Yes.")])
    with pytest.raises(JobError, match=r"00004\.jsonl has changed"):
        job.steps(8)
    assert len(job.bookmarks) == 5
    with pytest.raises(DataError, match=r"00004\.jsonl has changed.*delete shards\.json"):
        Job("a", stored_list=stored)


def test_bad_records_count_once_over_windows_epochs_and_resumes():
    write_tables("a")
    for shard in (0, 2, 5):
        with Path(f"a/{shard:05}.jsonl").open("a") as file:
            file.write("{broken\n")
    job = Job("a", IN_ORDER, "model.data.skip_bad_records=2")
    with pytest.raises(DataError, match=r"(?s)3 bad record.*00005\.jsonl.*skip_bad_records=3"):
        job.steps(8)
    allowed = "model.data.skip_bad_records=3"
    resumed = Job("a", IN_ORDER, allowed, position=15, bookmark=job.bookmarks[-1])
    resumed.steps(12)
    assert resumed.bookmarks[-1]["tally"] == [27, 3, 0]


def test_a_network_error_is_no_bad_record(s3):
    address = s3.upload(write_tables("a"))
    s3.fail("denied", key="00002", method="GET")
    with pytest.raises(NetworkError, match="00002"):
        Job(address, IN_ORDER, "model.data.skip_bad_records=100").steps(4, workers=1)


def test_epochs_are_counted_by_parquets_footers_and_img2datasets_notes(s3):
    for shard in write_shards("b", 3, 2):
        Path(f"b/{shard.stem}_stats.json").write_text('{"count": 10, "successes": 2}')
    paths = f"[{s3.upload(write_tables('a', suffix='.parquet'))},{s3.upload('b')}]"
    assert Job(paths, "trainer.max_epochs=1").order.epoch_size == 24 + 6


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("trainer.max_epochs=1", "max_epochs is set"),
        ("trainer.max_steps=null", "max_steps is not set"),
        ("trainer.val_check_interval=0.5", "share of an epoch"),
        ("model.data.max_samples=5", "max_samples"),
        ("model.data.valid_size=8", "valid_size"),
        ("model.data.packed_sequence=true", "stored packs"),
        ("model.data.data_path=builtin:shapes", "no list of data files"),
    ],
)
def test_what_cannot_stream_says_why(setting, said):
    with pytest.raises(CannotStreamError, match=said):
        Job(write_tables("a"), setting)


def test_check_and_show_say_what_they_would_without_streaming_and_keep_nothing():
    samples = [{"jpg": b"no picture", "txt": "A caption."}]
    write_shards("a", 5, 2)
    write_shards("a", 1, 1, make=lambda _: samples[0], name="broken{}.tar")
    options = ("a/*.tar", "model.data.conv_template=plain")
    report, shown = datasets.check(*options, *STREAMING), datasets.show(*options, *STREAMING)
    assert not [*Path("cache").glob("windows/*/"), *Path("cache").glob("index")]
    assert (report["usable"], len(report["problems"]), len(shown)) == (10, 1, 10)
    assert (report, shown) == (datasets.check(*options), datasets.show(*options))
