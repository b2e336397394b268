"""No reader takes a checkpoint that is not as it was written."""

import errno
import os
import shutil
from pathlib import Path

import pytest

from nemo_mm.checkpoint.manifest import Checkpoint
from nemo_mm.engine.tensor_files import StoredTensors
from nemo_mm.errors import DamagedError
from nemo_mm.utils.files import read_metrics
from tests.support.commands import nemo_mm, said, start_training
from tests.support.models import assert_same_bits, saved_tensors
from tests.support.ranks import TP2, curve, settings, train
from tests.support.samples import GOLDEN, flip_bit

KEEP = "exp_manager.checkpoint_callback_params"
NEWEST, SHARD = Path("run/checkpoints/step_00000005"), "__0_0.distcp"


@pytest.fixture(scope="module")
def finished(tmp_path_factory, mixed_data):
    folder = tmp_path_factory.mktemp("finished")
    train(folder, mixed_data, f"{KEEP}.every_n_train_steps=2")
    return folder


@pytest.fixture
def run(finished):
    return shutil.copytree(finished, "run")


def zero(path, start=0, length=None):
    data = bytearray(path.read_bytes())
    data[start : start + (length or len(data))] = bytes(length or len(data))
    path.write_bytes(data)


def flip_in_weight(folder):
    """Flip one bit among the values of the output layer, which every reader needs."""
    values = StoredTensors(folder).read("output_layer.weight")[3].numpy().tobytes()
    flip_bit(folder / SHARD, 8 * (folder / SHARD).read_bytes().index(values))


def verify(folder):
    Checkpoint.open(folder)
    StoredTensors(folder).verify(0, 1)


def test_zeroed_bytes_in_a_shard_send_a_resume_to_the_checkpoint_before(run, finished, mixed_data):
    zero(NEWEST / SHARD, (NEWEST / SHARD).stat().st_size // 2, 4096)
    damaged = (NEWEST / SHARD).read_bytes()
    error = nemo_mm("train", *settings(run, mixed_data, f"{KEEP}.save_top_k=0")).err
    assert f"step_00000005 is not whole: {SHARD} is damaged" in " ".join(error.split())
    assert "resumed from run/checkpoints/step_00000004" in error
    assert_same_bits(saved_tensors(run), saved_tensors(finished))
    found, expected = (read_metrics(Path(one, "metrics.jsonl")) for one in (run, finished))
    assert curve(found) == curve(expected)
    aside, _ = sorted(NEWEST.parent.iterdir())  # the others are pruned
    assert aside.name == "damaged_step_00000005_1" and (aside / SHARD).read_bytes() == damaged


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: flip_bit(path, 4 * path.stat().st_size),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        zero,
        Path.unlink,
    ],
    ids=["flipped", "cut", "zeroed", "missing"],
)
def test_damage_to_any_file_is_named(damage, run):
    for path in [path for path in NEWEST.rglob("*") if path.is_file()]:
        sound = path.read_bytes()
        damage(path)
        with pytest.raises(DamagedError, match=f"whole: {path.relative_to(NEWEST)} "):
            verify(NEWEST)
        path.write_bytes(sound)
    verify(NEWEST)


def test_no_flipped_bit_turns_a_manifest_into_one_of_another_format(run):
    path = NEWEST / "checkpoint.json"
    text = path.read_text()
    starts = [text.index(key) for key in ('"checksum"', '"format"', '"file_checksums"')]
    for bit in (8 * start + offset for start in starts for offset in range(8 * 16)):
        flip_bit(path, bit)
        with pytest.raises(DamagedError):
            Checkpoint.open(NEWEST)
        flip_bit(path, bit)


def test_the_ranks_verify_equal_shares_that_leave_nothing_out(run, monkeypatch):
    stored, shares = StoredTensors(NEWEST), []
    monkeypatch.setattr(
        "nemo_mm.engine.tensor_files.verified_bytes", lambda _, at: shares[-1].append(at.length)
    )
    for rank in range(4):
        shares.append([])
        stored.verify(rank, 4)
    size = (NEWEST / SHARD).stat().st_size
    assert sum(map(sum, shares)) == size and max(map(sum, shares)) < 0.3 * size


@pytest.mark.slow
def test_all_ranks_of_another_layout_go_back_alike(run, finished, mixed_data):
    flip_bit(NEWEST / SHARD, 8 * (NEWEST / SHARD).stat().st_size - 1)  # in the last rank's share
    Path("run/checkpoints/step_00000004/checkpoint.json").unlink()
    assert start_training(2, settings(run, mixed_data, TP2)).outcomes() == [0, 0]
    assert said().count("set aside") == 2 and "from run/checkpoints/step_00000002" in said()
    found, expected = (read_metrics(Path(one, "metrics.jsonl")) for one in (run, finished))
    assert curve(found) == pytest.approx(curve(expected), rel=1e-4)


@pytest.mark.slow
def test_a_run_without_a_sound_checkpoint_never_starts_afresh(run, mixed_data):
    for shard in NEWEST.parent.glob(f"*/{SHARD}"):
        zero(shard)
    metrics = Path("run/metrics.jsonl").read_text()
    for _ in range(2):
        error = nemo_mm("train", *settings(run, mixed_data), status=1).err
        assert error.count(SHARD) == 3 and "weights_only" not in error
    NEWEST.rename(NEWEST.with_name("damaged_step_00000005_1"))
    for folder in NEWEST.parent.glob("step_*"):
        shutil.rmtree(folder)
    assert "No checkpoint in run is" in nemo_mm("train", *settings(run, mixed_data), status=1).err
    assert Path("run/metrics.jsonl").read_text() == metrics


def test_a_file_that_cannot_be_read_just_now_is_no_damage(run, mixed_data):
    """A loop of links fails for root too, as a lacking permission would not."""
    (NEWEST / SHARD).unlink()
    (NEWEST / SHARD).symlink_to(SHARD)
    error = " ".join(nemo_mm("train", *settings(run, mixed_data), status=1).err.split())
    assert f"Cannot read {NEWEST / SHARD}: {os.strerror(errno.ELOOP)}" in error
    assert NEWEST.exists()


@pytest.mark.slow
@pytest.mark.parametrize("reader", ["generate", "evaluate", "export", "restore", "reference"])
def test_a_reader_names_the_shard_and_takes_no_other_step(reader, run, mixed_data, pair_data):
    flip_in_weight(NEWEST)
    dpo = ("model.objective=dpo", "model.dpo.ref_model=run")
    command = {
        "generate": ["generate", run, "--prompt=Why?"],
        "evaluate": ["evaluate", run, f"--data={mixed_data}"],
        "export": ["export", run, "export"],
        "restore": ["train", *settings("next", mixed_data, "model.restore_from_path=run")],
        "reference": ["train", *settings("next", pair_data, *dpo)],
    }[reader]
    error = " ".join(nemo_mm(*command, status=1).err.split())
    assert f"step_00000005 is not whole: {SHARD} is damaged" in error
    assert NEWEST.exists() and not Path("export").exists()


@pytest.mark.parametrize("damage", [lambda folder: zero(folder / SHARD), flip_in_weight])
def test_damage_shows_in_a_checkpoint_from_before_checksums(damage):
    stored = GOLDEN / "formats/3/checkpoints/step_00000002"
    folder = Path(shutil.copytree(stored, "old"))
    verify(folder)
    damage(folder)
    with pytest.raises(DamagedError, match=SHARD) as caught:
        StoredTensors(folder).read("output_layer.weight")
    assert "weights_only" not in str(caught.value)
