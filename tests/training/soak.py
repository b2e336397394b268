"""Train on video and sound many times in one process, and check that nothing is left over.

python -m tests.training.soak --runs 100
"""

import argparse
import faulthandler
import logging
import shutil
import tempfile
import time
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

import nemo_mm
from nemo_mm.data import open_media
from tests.support.ranks import AUDIO, curve, settings
from tests.support.samples import noise_image, record, write_audio, write_records, write_video

HANG_SECONDS = 600


class Usage(NamedTuple):
    threads: int
    """Those that libraries start in native code too."""
    descriptors: int
    children: int

    @classmethod
    def now(cls):
        process = psutil.Process()
        return cls(process.num_threads(), process.num_fds(), len(process.children(recursive=True)))


def soak(runs):
    """Works in the current folder. Returns the usage after each run."""
    options, usages, curves = _write_data(), [], []
    for number in range(runs):
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=2)
        media = open_media(".")  # a script looks at its data between runs
        media.audio("0.wav"), media.video("0.mp4", 2)
        # Each run has a cache of its own, so that it indexes in workers too.
        own_cache = f"model.data.cache_dir=run{number}/cache"
        run = nemo_mm.train(settings(f"run{number}/run", "a.json", *options, own_cache))
        shutil.rmtree(f"run{number}")
        curves.append(curve(run.metrics))
        usages.append(Usage.now())
        assert run.step == 2 and curves[-1] == curves[0], f"run {number} differs from the first"
        # The first run starts the pools that libraries keep for good.
        assert not any(np.greater(usages[-1], usages[0])), f"something grows: {usages}"
        assert not usages[-1].children, f"run {number} has left a process"
        assert not psutil.Process().net_connections(), f"run {number} has left a process group"
    faulthandler.cancel_dump_traceback_later()
    return usages


def _write_data():
    """Returns the settings of two steps, a validation and a save."""
    records = []
    for number in range(4):
        write_video(f"{number}.mp4", [noise_image(number + at, 32, 32) for at in range(4)])
        sound = np.random.default_rng(number).uniform(-0.5, 0.5, (4000, 2))
        write_audio(f"{number}.wav", sound, 8000)  # at a rate that has to be resampled
        media = {"video": f"{number}.mp4", "audio": f"{number}.wav"}
        records.append(record("<video><audio>What is it?", "Noise.", **media))
    write_records("a.json", records)
    write_records("b.json", records[:2])
    return (
        *AUDIO,
        "trainer.max_steps=2",
        "trainer.val_check_interval=2",
        "exp_manager.create_tensorboard_logger=true",
        "model.global_batch_size=2",
        "model.data.val_dataset=b.json",
        "model.data.num_frames=2",
        "model.data.num_workers=2",
        "model.data.preprocessing_num_workers=2",
        "model.data.preprocessing_batch_size=2",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    count, began = parser.parse_args().runs, time.monotonic()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch, chdir(Path(scratch)):
        first, *_, last = soak(max(count, 2))
    print(f"{count} runs took {time.monotonic() - began:.0f} s, and none hung.")
    print(f"After the first: {first}\nAfter the last:  {last}")
