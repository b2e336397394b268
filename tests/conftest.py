import json
import os
from collections import Counter
from contextlib import contextmanager

import pytest
import torch

from tests.support import samples
from tests.support.object_store import s3, s3_server  # noqa: F401

# The tests run side by side, and the models are too small to gain from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Only the tests marked `gpu` see one.
GPUS = os.environ.setdefault("GPUS_OF_THE_TESTS", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test marked `slow_matrix(every=n)`, every n-th case runs in the quick tier."""
    cases = Counter()
    for item in items:
        if marker := item.get_closest_marker("slow_matrix"):
            if cases[item.function] % marker.kwargs["every"]:
                item.add_marker("slow")
            cases[item.function] += 1


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NEMO_MM_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TOKENIZERS_PARALLELISM", "false")
        # The suite may itself run inside a job.
        for name in [name for name in os.environ if name.startswith("SLURM_")]:
            patch.delenv(name)
        yield


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(scope="session")
def mixed_data(tmp_path_factory):
    """A JSON file of uneven records with no, one or several pictures."""
    return samples.write_mixed(tmp_path_factory.mktemp("mixed"))


@pytest.fixture
def gpu():
    """Within `with gpu():`, new ranks and commands see the GPUs."""

    @contextmanager
    def visible():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("CUDA_VISIBLE_DEVICES", GPUS)
            if GPUS == "all":
                patch.delenv("CUDA_VISIBLE_DEVICES")
            yield

    with visible():
        if not torch.cuda.device_count():  # this asks NVML, and leaves CUDA untouched
            pytest.skip("no GPU")
    return visible


@pytest.fixture(scope="session")
def pair_data(mixed_data):
    """The same records, with a rejected answer of another length beside the last one."""
    records = json.loads(mixed_data.read_text())
    for number, item in enumerate(records):
        item["chosen"] = item["conversations"].pop()
        item["rejected"] = {"from": "gpt", "value": " ".join(samples.WORDS[: 1 + number % 9])}
    return samples.write_records(mixed_data.with_name("pairs.json"), records)


@pytest.fixture
def question():
    samples.noise_image(99, 61, 37).save("photo.png")
    return {"image": "photo.png", "prompt": "What is the shape?"}
