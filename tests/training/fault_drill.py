"""Break a job again and again, restart it, and compare the result with an unbroken run.

python -m tests.training.fault_drill --faults 100
python -m tests.training.fault_drill --faults 100 --layouts
"""

import argparse
import errno
import os
import random
import re
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, chdir, suppress
from pathlib import Path

import psutil
import pytest

from nemo_mm.checkpoint.manifest import checkpoint_folders, folders_set_aside, step_of
from nemo_mm.utils.files import read_metrics
from tests.support.commands import last_step, said, start_training, wait_for
from tests.support.models import assert_same_bits, saved_tensors
from tests.support.ranks import FROZEN_TOWER, OVERLAP, PP2, SP, TP2, curve, settings
from tests.support.samples import flip_bit, write_mixed

DISK = Path("disk")
RUN, CACHE = DISK / "run", DISK / "cache"
LAYOUTS = {"DP2": (2, *OVERLAP), "one rank": (1,), "TP2": (2, TP2, SP), "PP2": (2, PP2)}
TOLERANCE = 1e-4
OPTIONS = (
    "exp_manager.checkpoint_callback_params.save_top_k=2",
    "model.global_batch_size=4",
    "model.data.feature_cache_gib=1",
    "model.optim.sched.name=Constant",  # so that the last step can be chosen at the end
    FROZEN_TOWER,
)
DISTURBED = (
    "exp_manager.checkpoint_callback_params.every_n_train_steps=2",
    "model.data.num_workers=1",
    f"model.data.cache_dir={CACHE}",
)
ONE_LAYOUT = ("model.hidden_dropout=0.1",)
# Dropout depends on the layout. At a high rate, training would magnify the rounding of any layout.
ANY_LAYOUT = ("model.optim.lr=1e-4",)


class Job:
    """The run that suffers the faults. Each fault's method ends the job, and says what it did."""

    def __init__(self, data, options, rng):
        self._data, self._options, self._rng = data, options, rng
        self.layout, self.damaged_checkpoints = "DP2", 0

    def start(self, steps=100_000):
        ranks, *layout = LAYOUTS[self.layout]
        for log in Path().glob("rank*.log"):
            log.unlink()
        options = (*self._options, *DISTURBED, *layout, f"trainer.max_steps={steps}")
        self.group = start_training(ranks, settings(RUN, self._data, *options))

    def suffer(self, kind):
        """Restart the job, let it save something new, and strike at a random moment."""
        reached = max(map(step_of, checkpoint_folders(RUN)), default=2)
        self.start()
        try:
            self._wait_for(lambda: max(map(step_of, checkpoint_folders(RUN)), default=0) > reached)
            assert len(folders_set_aside(RUN)) == self.damaged_checkpoints, said()
            workers = [worker for rank in self._ranks() for worker in rank.children()]
            if in_save := self._rng.random() < 0.5:
                self._wait_for(lambda: any(RUN.glob("checkpoints/partial_*")))
            else:
                time.sleep(self._rng.random() / 10)
            moment = f"after step {last_step(RUN)}" + ", during a save" * in_save
            deed = FAULTS[kind](self)
            wait_for(lambda: not any(map(_is_alive, workers)), seconds=30)
        finally:
            self.group.kill()
        return f"{moment}: {deed}"

    def kill_job(self):
        for process in self.group.processes:
            process.kill()
        self.group.outcomes()
        return "killed the job"

    def kill_rank(self):
        rank = self._rng.randrange(len(self.group.processes))
        self.group.processes[rank].kill()
        self._await_failure()  # the other rank ends by itself
        return f"killed rank {rank}"

    def kill_worker(self):
        workers = [worker for rank in self._ranks() for worker in rank.children()]
        self._rng.choice(workers).kill()
        self._await_failure("A data worker was killed")
        return "killed a worker"

    def fill_disk(self):
        """Fill a disk of the drill's own. Without one, a limit on files' sizes stands in for it."""
        if not DISK.is_mount():
            self._rng.choice(self._ranks()).rlimit(psutil.RLIMIT_FSIZE, (100_000, 100_000))
            self._await_failure("(?i)make room")
            return "limited the size of files"
        with (DISK / "ballast").open("wb", buffering=0) as ballast:
            wait_for(lambda: _fill(ballast) and not self._is_running())  # pruning makes room
            self._await_failure("(?i)make room")
        (DISK / "ballast").unlink()
        return "filled the disk"

    def flip_in_checkpoint(self):
        self.kill_job()
        self.damaged_checkpoints += 1
        folder = checkpoint_folders(RUN)[0]
        return self._flip(folder, self._rng.choice(["*.distcp", "*"]))

    def flip_in_index(self):
        self.kill_job()
        return self._flip(CACHE / "index")

    def flip_in_features(self):
        self.kill_job()
        return self._flip(CACHE / "features")

    def change_layout(self):
        self.kill_job()
        self.layout = self._rng.choice([name for name in LAYOUTS if name != self.layout])
        return f"changed the layout to {self.layout}"

    def _flip(self, folder, pattern="*"):
        files = [path for path in folder.rglob(pattern) if path.is_file() and path.stat().st_size]
        path = self._rng.choice(sorted(files))
        flip_bit(path, bit := self._rng.randrange(8 * path.stat().st_size))
        return f"flipped bit {bit} of {path}"

    def _ranks(self):
        return [psutil.Process(process.pid) for process in self.group.processes]

    def _is_running(self):
        return all(process.is_alive() for process in self.group.processes)

    def _wait_for(self, condition):
        wait_for(lambda: condition() or not self._is_running())
        assert self._is_running(), said()

    def _await_failure(self, words=""):
        assert 0 not in self.group.outcomes(seconds=60), said()
        assert re.search(words, " ".join(said().split())) and "Traceback" not in said(), said()


UNDER_ONE_LAYOUT = {
    "job": Job.kill_job,
    "rank": Job.kill_rank,
    "worker": Job.kill_worker,
    "disk": Job.fill_disk,
    "checkpoint": Job.flip_in_checkpoint,
    "index": Job.flip_in_index,
    "features": Job.flip_in_features,
}
FAULTS = UNDER_ONE_LAYOUT | {"layout": Job.change_layout}


def drill(folder, kinds, faults, seed, report=print):
    """Draw the faults from shuffled decks of `kinds`, so that each comes as often as the others."""
    rng, data, changes_layout = random.Random(seed), write_mixed(folder), "layout" in kinds
    options = (*OPTIONS, *(ANY_LAYOUT if changes_layout else ONE_LAYOUT))
    decks = (rng.sample(kinds, len(kinds)) for _ in range(faults))
    drawn = [kind for deck in decks for kind in deck][:faults]
    with chdir(folder):
        job = Job(data, options, rng)
        for number, kind in enumerate(drawn, 1):
            report(f"{number}. {job.suffer(kind)}")
        job.start(steps := last_step(RUN) + 8)  # these steps meet most of the cached features
        assert set(job.group.outcomes()) == {0}, said()
        assert len(folders_set_aside(RUN)) == job.damaged_checkpoints
        ranks, *layout = LAYOUTS["DP2"]
        own = (f"trainer.max_steps={steps}", "model.data.cache_dir=unbroken_cache", *layout)
        unbroken = start_training(ranks, settings("unbroken", data, *options, *own))
        assert set(unbroken.outcomes(seconds=300 + 5 * steps)) == {0}, said()
        verdict = _compare(is_exact=not changes_layout)
    report(f"{faults} faults in {steps} steps: {dict(Counter(drawn))}. {verdict}")


def _compare(is_exact):
    found, expected = (read_metrics(Path(run, "metrics.jsonl")) for run in (RUN, "unbroken"))
    assert [line["step"] for line in found] == [line["step"] for line in expected]
    ours, theirs = saved_tensors(RUN), saved_tensors("unbroken")
    if is_exact:
        assert curve(found) == curve(expected)
        assert_same_bits(ours, theirs)
        return "Weights, optimizer state and losses equal the unbroken run's, bit for bit."
    assert ours.keys() == theirs.keys()
    difference = max(float((ours[key] - theirs[key]).abs().max()) for key in ours)
    assert difference <= TOLERANCE, difference
    assert curve(found) == pytest.approx(curve(expected), rel=TOLERANCE)
    return f"Weights and optimizer state differ from the unbroken run's by {difference:.1e}."


def _fill(file):
    try:
        while True:
            file.write(bytes(2**20))
    except OSError as error:
        return error.errno == errno.ENOSPC


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--faults", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--layouts", action="store_true", help="also restart under other layouts")
    parser.add_argument("--mount", action="store_true", help="fill a real disk; this needs root")
    arguments = parser.parse_args()
    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if arguments.mount:
            (disk := folder / DISK).mkdir()
            size = f"size={64 + arguments.faults}m"  # damaged checkpoints are never deleted
            subprocess.run(["mount", "-t", "tmpfs", "-o", size, "tmpfs", disk], check=True)
            stack.callback(subprocess.run, ["umount", "--lazy", disk], check=True)
        kinds = list(FAULTS if arguments.layouts else UNDER_ONE_LAYOUT)
        drill(folder, kinds, arguments.faults, arguments.seed, lambda line: print(line, flush=True))


if __name__ == "__main__":
    main()
