"""A cache answers only for what it was filled from, is verified when read, and can be cleared."""

import errno
import json
import math
import os
import resource
import shutil
import subprocess
import sys
import tarfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import nemo_mm as package
from nemo_mm.checkpoint.nemo_unpacking import unpack_description
from nemo_mm.data import open_media
from nemo_mm.data.media.feature_cache import FeatureCache
from nemo_mm.data.sources.memory import store_records
from nemo_mm.data.sources.synthetic import draw
from nemo_mm.errors import UserError
from nemo_mm.utils.files import cache_folder, file_digest, using_caches
from tests.support.commands import nemo_mm
from tests.support.media import library
from tests.support.ranks import FROZEN_TOWER, curve, run_alone, settings, train
from tests.support.samples import GOLDEN, record, write_records

CACHE = Path("cache")
CACHED = (FROZEN_TOWER, "model.data.cache_dir=cache", "model.data.feature_cache_gib=1")
DPO = (*CACHED, "model.objective=dpo", "trainer.max_steps=1")
PAIR = {"prompt": "<image>Why?", "chosen": "red", "rejected": "fog", "image": "0.bmp"}


def paint(folder, colour):
    """All such pictures have one name, one size and one time."""
    Path(folder).mkdir(exist_ok=True)
    Image.new("RGB", (32, 32), colour).save(path := Path(folder, "0.bmp"))
    os.utime(path, ns=(0, 0))
    return folder


def pack(folder, name, mode="w"):
    with tarfile.open(name, mode) as archive:
        for path in Path(folder).iterdir():
            archive.add(path, path.name)
    os.utime(name, ns=(0, 0))
    return name


def flip(path, at=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if at is None else at] ^= 1
    path.write_bytes(content)


DAMAGES = {
    "flipped": flip,
    "cut": lambda path: os.truncate(path, path.stat().st_size // 20),
    "empty": lambda path: os.truncate(path, 0),
}


def stored():
    kinds = json.loads(nemo_mm("cache", "--cache-dir=cache", "--json").out)["kinds"]
    return {row["kind"]: row["entries"] for row in kinds if row["entries"]}


def test_dpo_takes_no_scores_or_features_of_a_picture_with_the_same_name_size_and_time():
    data = write_records("a.json", [PAIR])
    red, blue = (
        train(f"run_{name}", data, *DPO, f"model.data.image_folder={paint(name, name)}")[0]
        for name in ("red", "blue")
    )
    assert blue["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert abs(blue["logps/chosen"] - red["logps/chosen"]) > 1e-4


@pytest.mark.slow
def test_old_scores_serve_neither_other_media_nor_other_runs():
    shutil.copytree(GOLDEN / "formats/1", ".", dirs_exist_ok=True)
    Path("other").mkdir()
    for name in ("0.png", "0.mp4"):
        os.utime(name, ns=(0, 0))
        shutil.copy2(name, "other")
    resume = ("train", "+conf=dpo_without_reference.yaml", "model.data.cache_dir=cache")
    assert "first_stage" in nemo_mm(*resume, "model.data.image_folder=other", status=1).err
    assert "The reference's weights are gone" in nemo_mm(*resume).err
    assert "reference" not in stored()


@pytest.mark.parametrize("store", ["folder", "a.tar", "a.tgz"])
def test_a_media_item_is_known_by_its_content_alone(store):
    def name(colour, place):
        paint(place, colour)
        mode = "w:gz" if store == "a.tgz" else "w"
        files = library(place if store == "folder" else pack(place, store, mode))
        return files.fingerprint(files.describe("image", "0.bmp"))

    assert name("red", "a") == name("red", "b") != name("blue", "b")


def test_the_remembered_checksum_of_a_large_file_goes_with_its_content():
    path, digests = Path("large"), set()
    for byte in b"ab":
        path.write_bytes(bytes([byte]) * 2**22)
        os.utime(path, ns=(0, 0))
        digests |= {open_media(".", CACHE).digest("large") for _ in range(2)}
    assert len(digests) == len(list(CACHE.glob("digests/*"))) == 2


def test_a_tar_that_is_replaced_while_it_is_open_is_an_error():
    store = open_media(pack(paint("a", "red"), "a.tar"))
    pack(paint("a", "blue"), "a.tar")
    with pytest.raises(UserError, match=r"a\.tar changed while it was read"):
        store.image("0.bmp")


@pytest.mark.slow
def test_a_run_is_the_same_after_every_entry_has_been_damaged():
    data = write_records("a.json", [PAIR])
    options = (*DPO, f"model.data.image_folder={pack(paint('a', 'red'), 'a.tgz', 'w:gz')}")
    expected = train("sound", data, *options)
    for path in (paths := list(CACHE.rglob("*.entry"))):
        flip(path)
    said = nemo_mm("train", *settings("damaged", data, *options)).err
    for kind in ("digests", "archives", "features", "reference"):
        assert any(f"{path} is damaged" in said for path in paths if kind in path.parts), kind
    assert curve(train("damaged", data, *options)) == curve(expected)
    assert "damaged," not in nemo_mm("train", *settings("mended", data, *options)).err


@pytest.mark.parametrize("damage", DAMAGES)
def test_each_kind_of_damaged_entry_is_rebuilt(damage):
    spoil, source = DAMAGES[damage], Path(paint("a", "red"), "0.bmp")
    Path("a/model_config.yaml").write_text("hidden_size: 32")
    archive = Path(pack("a", "a.tgz", "w:gz"))

    def read():
        with open_media(archive, CACHE).open("0.bmp") as member:
            return [
                member.read(),
                file_digest(source, CACHE),
                (unpack_description(archive, CACHE) / "model_config.yaml").read_bytes(),
                store_records([{"text": "Why?"}], "data", CACHE).read_bytes(),
            ]

    expected = read()
    for path in [path for path in CACHE.rglob("*") if path.is_file() and path.stat().st_size]:
        spoil(path)
        assert read() == expected, path


def test_an_unpacked_member_is_verified_each_time_that_it_is_opened():
    store = open_media(pack(paint("a", "red"), "a.tgz", "w:gz"), CACHE)
    expected, (copy,) = Path("a/0.bmp").read_bytes(), CACHE.rglob("unpacked.entry")
    for spoil in (lambda: flip(copy, copy.read_bytes().index(expected) + 99), copy.unlink):
        spoil()
        with store.open("0.bmp") as member:
            assert member.read() == expected


def test_a_damaged_drawing_is_drawn_again():
    picture = next(draw("builtin:shapes", "validation", CACHE).parent.glob("*.png"))
    expected = picture.read_bytes()
    flip(picture)
    draw("builtin:shapes", "validation", CACHE)
    assert picture.read_bytes() == expected


def test_damaged_records_from_python_are_refused_until_they_are_passed_again():
    path = store_records([record("Why?", "So.")], "data", cache_folder(CACHE))
    path.write_text(path.read_text().replace("So.", "No."))
    refused = nemo_mm("data", "check", *settings("run", path), status=1)
    assert "passed from Python are damaged or gone" in refused.err


def _descriptors_of_tars(count):
    before = len(list(Path("/dev/fd").iterdir()))
    stores = [open_media(f"{number}.tar", CACHE) for number in range(count)]
    stores.append(open_media("*.tar", CACHE))
    assert all(store.image("0.bmp") for store in stores)
    return len(list(Path("/dev/fd").iterdir())) - before


def test_tars_hold_no_descriptors():
    pack(paint("a", "red"), "0.tar")
    for number in range(1, 50):
        shutil.copy("0.tar", f"{number}.tar")
    assert run_alone(_descriptors_of_tars, 50) == 0


def epoch(cache, count):
    """Return how many of the items were found. The others are stored."""
    names = [f"{number:032x}" for number in range(count)]
    missed = [name for name in names if cache.get(name) is None]
    for name in missed:
        cache.put({name: np.zeros(900, np.uint8)})
    return count - len(missed)


def feature_bytes():
    return sum(path.stat().st_size for path in CACHE.glob("features/*/*/*"))


def abandon():
    for path in CACHE.glob("features/*/*/*"):
        os.utime(path, ns=(0, 0))
    (CACHE / "features/ledger.entry").unlink()


def test_an_epoch_larger_than_the_cache_has_hits_and_an_abandoned_run_gives_way():
    for tower in ("a" * 32, "b" * 32):
        ranks = [FeatureCache(CACHE, tower, 11_000) for _ in range(2)]
        assert [epoch(ranks[number % 2], 30) for number in range(4)] == [0, 10, 10, 10]
        assert 10_000 < feature_bytes() <= 11_000
        abandon()
    lowered = FeatureCache(CACHE, "b" * 32, 5_000)
    lowered.put({})
    assert 0 < feature_bytes() <= 5_000


def test_a_damaged_entry_is_replaced_in_a_full_cache():
    cache = FeatureCache(CACHE, "a" * 32, 11_000)
    epoch(cache, 30)
    flip(next(CACHE.glob("features/*/*/*")))
    assert [epoch(cache, 30), epoch(cache, 30)] == [9, 10]


@pytest.mark.slow
def test_the_limit_holds_for_all_ranks_and_towers_together(mixed_data):
    options = (*CACHED, "model.data.feature_cache_gib=0.00003", "trainer.max_steps=3")
    train("first", mixed_data, *options, "model.seed=1")
    (former,) = CACHE.glob("features/*/")
    train("second", mixed_data, *options, "model.seed=2", ranks=2)
    assert 0.7 < feature_bytes() / (0.00003 * 2**30) <= 1 and not list(former.glob("*/*"))


@contextmanager
def small_disk(size):
    CACHE.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", str(CACHE)]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting is not allowed")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", str(CACHE)], check=True)


def fill_disk():
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        (CACHE / "filler").write_bytes(bytes(2**23))


def _unpack_into_little_room(function):
    resource.setrlimit(resource.RLIMIT_FSIZE, (2048, 2048))
    function(Path("a.tgz"), CACHE)


@pytest.mark.parametrize("function", [open_media, unpack_description])
def test_a_disk_that_fills_during_unpacking_is_named(function):
    pack(paint("a", "red"), "a.tgz", "w:gz")
    with pytest.raises(UserError, match=r"The disk of cache\S* is full"):
        run_alone(_unpack_into_little_room, function)
    assert not any(path.stat().st_size for path in CACHE.rglob("*") if path.is_file())


@pytest.mark.slow
def test_a_full_disk_stops_a_first_run_and_only_slows_one_that_has_its_index():
    paint(".", "red")
    data = write_records("a.json", [PAIR])
    with small_disk("4m"):
        fill_disk()
        for options in (settings("run", data, *DPO), ["+conf=demo", *CACHED]):
            assert os.strerror(errno.ENOSPC) in nemo_mm("train", *options, status=1).err
        (CACHE / "filler").unlink()
        nemo_mm("data", "prepare", *settings("run", data, *DPO))
        fill_disk()
        said = nemo_mm("train", *settings("run", data, *DPO)).err
        assert "No more features are stored. The disk of cache" in said
        assert "scores are not stored. The disk of cache" in said
        assert not {"features", "reference"} & stored().keys()
        assert not list(CACHE.rglob(".*.entry"))


def _train_on_records(overrides):
    package.train(overrides, data=[PAIR])


def test_clearing_removes_only_what_is_ours_and_what_no_job_needs():
    mine = [CACHE / name for name in ("notes", "index/a.json", f"features/{'0' * 32}.npy")]
    for path in mine:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    folder = f"model.data.image_folder={pack(paint('a', 'red'), 'a.tgz', 'w:gz')}"
    run_alone(_train_on_records, settings("run", "unused", *DPO, folder))
    kinds = {"index", "features", "reference", "archives", "digests", "records"}
    assert stored().keys() == kinds
    assert "tokenised data files" in nemo_mm("cache", "model.data.cache_dir=cache").out
    assert "Did you mean index?" in nemo_mm("cache", "clear", "indx", status=1).err

    with using_caches():
        cache_folder(CACHE)
        refused = nemo_mm("cache", "clear", "--cache-dir=cache", status=1)
    assert "these stay: index, archives" in refused.err
    assert stored().keys() == {"index", "archives", "records"}

    assert "cannot be remade" in nemo_mm("cache", "clear", "--cache-dir", "cache").out
    assert stored() == {"records": 1}
    nemo_mm("cache", "clear", "--cache-dir=cache", "records")
    assert sorted(path for path in CACHE.rglob("*") if path.is_file()) == sorted(mine)


def test_the_command_imports_no_torch():
    code = "import sys, nemo_mm.cli as c; c.main(['cache']); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
