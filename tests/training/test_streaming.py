"""Whole runs that stream, and runs whose store fails."""

import json
import os
import signal
from pathlib import Path

import pytest

from nemo_mm.checkpoint.manifest import newest_checkpoint
from nemo_mm.config import load_config
from nemo_mm.errors import JobError
from nemo_mm.training import run
from nemo_mm.training.callback import Callback
from nemo_mm.training.status import read_status
from nemo_mm.utils.files import read_metrics
from tests.support.commands import nemo_mm, said, start_training
from tests.support.ranks import PP2, Group, curve, roll_back, settings, train
from tests.support.samples import noise_image, record, write_records
from tests.support.shards import pair_sample, write_shards

STREAMING = ("model.data.streaming=true", "model.data.streaming_window=2")
SAVES = "exp_manager.checkpoint_callback_params"


def sizes(metrics):
    return [(line["step"], line["tokens"]) for line in metrics if "tokens" in line]


class _KillsItself(Callback):
    def on_step_start(self, run):
        if run.step == 5:
            os.kill(os.getpid(), signal.SIGKILL)


def _train_until_killed(overrides):
    run.train_rank(load_config(overrides), [_KillsItself()], owns_process=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "layout"), [(1, ()), pytest.param(4, (PP2,), marks=pytest.mark.slow)]
)
def test_a_run_from_s3_that_is_killed_in_a_window_resumes_on_other_ranks(s3, ranks, layout):
    write_shards("shards", 8, 5)
    write_shards("held", 1, 5, first=100)
    data = f"{s3.upload('shards')}/*.tar"
    common = (
        *STREAMING,
        f"model.data.val_dataset={s3.upload('held')}/00000.tar",
        *("trainer.max_steps=7", "trainer.val_check_interval=3", f"{SAVES}.async_save=false"),
    )
    unbroken = train("unbroken", data, *common, "model.data.cache_dir=a")
    first = settings("run", data, *common, "model.data.cache_dir=b", "model.data.num_workers=2")
    assert None in Group(2, _train_until_killed, first).outcomes()
    assert newest_checkpoint(Path("run")).manifest["progress"]["bookmark"]["places"] == [[0, 2, 4]]
    s3.requests.clear()
    resumed = train("run", data, *common, *layout, "model.data.cache_dir=c", ranks=ranks)
    assert sizes(resumed) == sizes(unbroken)
    assert curve(resumed) == pytest.approx(curve(unbroken), rel=1e-4)
    # These are the two windows that are left of this epoch, two of the next, and the validation.
    assert len([key for key in s3.fetched() if key.endswith(".tar")]) <= 9


def _with_remote_pictures(s3):
    for number in range(32):
        noise_image(number).save("picture.png")
        s3.upload("picture.png", f"pictures/{number}.png")
    records = [record("<image>\nWhich?", f"{at}.", image=f"{at}.png") for at in range(32)]
    write_records("data.jsonl", records[:24])
    write_records("held.jsonl", records[24:])
    return f"model.data.image_folder={s3.address}/pictures", "model.data.val_dataset=held.jsonl"


@pytest.mark.slow
@pytest.mark.parametrize("failing", ["window", "picture", "validation picture"])
def test_a_network_error_saves_and_stops_all_ranks_and_the_run_goes_on(s3, failing):
    common = ["model.data.dataloader_type=single", "model.data.skip_bad_records=100"]
    if failing == "window":
        write_shards("shards", 6, 4)
        data, key = f"{s3.upload('shards')}/*.tar", "00005.tar"
        common += [*STREAMING, "model.data.num_workers=1"]
    else:
        data, key = "data.jsonl", "20.png" if failing == "picture" else "30.png"
        common += [*_with_remote_pictures(s3), "trainer.val_check_interval=2"]
    s3.fail(key=key, method="GET")
    overrides = settings("run", data, *common, "trainer.log_every_n_steps=10")
    assert start_training(2, overrides).outcomes() == [1, 1], said()
    status = read_status(Path("run"))
    assert (status["state"], status["step"]) == ("failed", 2)
    assert key in status["reason"]
    assert "saved after step 2" in said()
    assert "Traceback" not in said()
    progress = newest_checkpoint(Path("run")).manifest["progress"]
    assert (progress["step"], progress["broken_records"]) == (2, [])
    s3.mend()
    resumed, unbroken = (train(folder, data, *common) for folder in ("run", "unbroken"))
    assert curve(resumed[-3:]) == pytest.approx(curve(unbroken[-3:]), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["dpo", "reward"])
def test_pairs_in_one_window_train_as_they_do_without_streaming(objective):
    write_shards("a", 2, 5, pair_sample)
    write_shards("b", 2, 3, pair_sample, first=10)
    common = (
        f"model.objective={objective}",
        "model.data.concat_sampling_probabilities=[1,1]",
        "model.data.val_rate=0.2",
        "trainer.max_steps=3",
    )
    streamed = train("streamed", "[a/*.tar,b/*.tar]", *common, *STREAMING)
    whole = train("whole", "[a/*.tar,b/*.tar]", *common)
    assert newest_checkpoint(Path("streamed")).manifest["progress"]["bookmark"]
    assert curve(streamed) == pytest.approx(curve(whole), rel=1e-4)
    assert "reference_seconds" not in streamed[0]


def test_a_run_that_has_not_streamed_keeps_its_order():
    write_shards("a", 6, 4)
    common = ("trainer.max_steps=4", "trainer.val_check_interval=2", f"{SAVES}.save_top_k=-1")
    unbroken = train("unbroken", "a/*.tar", *common)
    overrides = settings(roll_back("unbroken", 2, "run"), "a/*.tar", *common, *STREAMING[:1])
    output = nemo_mm("train", *overrides)
    assert "indexed whole" in output.err
    assert "Changed since" not in output.err
    assert curve(read_metrics(Path("run/metrics.jsonl"))) == curve(unbroken)


@pytest.mark.slow
def test_evaluate_takes_the_samples_that_the_stream_has_held_out():
    write_shards("a", 6, 4)
    metrics = train("run", "a/*.tar", *STREAMING, "trainer.max_steps=1", "model.data.valid_size=1")
    report = json.loads(nemo_mm("evaluate", "run", "--json").out)
    assert report["loss"] == pytest.approx(metrics[-1]["val_loss"], rel=1e-4)


def _train_in_own_folder(overrides):
    os.chdir(f"node{os.environ['RANK']}")
    run.train_rank(load_config(overrides), owns_process=True)


@pytest.mark.slow
def test_ranks_whose_later_windows_differ_stop_together():
    for node in (0, 1):
        Path(f"node{node}").mkdir()
        for shard in range(4):
            count = 4 + (node and shard == 2)
            write_records(f"node{node}/{shard}.jsonl", [record("Which?", "That.")] * count)
    overrides = settings(Path("run").absolute(), "*.jsonl", *STREAMING)
    outcomes = Group(2, _train_in_own_folder, [*overrides, "model.data.dataloader_type=single"])
    for error in outcomes.outcomes():
        assert isinstance(error, JobError)
        assert "Rank 1 and rank 0 differ in the samples of a step" in str(error)
    assert json.loads(Path("run/status.json").read_text())["step"] == 1
