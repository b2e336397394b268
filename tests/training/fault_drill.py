"""Kill a rank or the whole job again and again, restart it, and compare with an unbroken run.

python -m tests.training.fault_drill --kills 20
"""

import argparse
import random
import tempfile
import time
from contextlib import chdir
from pathlib import Path

from tests.support.commands import last_step, start_training, wait_for
from tests.support.models import assert_same_bits, saved_tensors
from tests.support.ranks import OVERLAP, curve, settings, train
from tests.support.samples import write_mixed

STEPS_PER_KILL = 6


def drill(folder, kills, seed):
    """Returns a line for each kill."""
    rng, data, report = random.Random(seed), write_mixed(folder), []
    options = (
        f"trainer.max_steps={STEPS_PER_KILL * (kills + 3)}",
        "exp_manager.checkpoint_callback_params.every_n_train_steps=2",
        "exp_manager.checkpoint_callback_params.save_top_k=0",
        "model.hidden_dropout=0.1",
        "model.global_batch_size=4",
        "model.data.num_workers=1",
        *OVERLAP,
    )
    with chdir(folder):
        for number in range(kills):
            step = number * STEPS_PER_KILL + rng.randint(1, STEPS_PER_KILL)
            job = start_training(2, settings("run", data, *options))
            report.append(_kill(job, step, in_save=number % 2 == 1, rng=rng))
        found, expected = (train(run, data, *options, ranks=2) for run in ("run", "unbroken"))
        assert curve(found) == curve(expected)
        assert_same_bits(saved_tensors("run"), saved_tensors("unbroken"))
    return report


def _kill(job, step, in_save, rng):
    started = time.time()
    try:
        wait_for(lambda: _is_newer("run/status.json", started) and last_step("run") >= step)
        if in_save:
            wait_for(lambda: any(Path().glob("run/checkpoints/partial_*/*")))
        else:
            time.sleep(rng.random() / 10)
        victims = rng.choice([[0], [1], [0, 1]])
        for rank in victims:
            job.processes[rank].kill()
        assert job.outcomes() == [None, None]  # the other rank ends by itself
    finally:
        job.kill()
    return f"killed ranks {victims} after step {last_step('run')}" + ", during a save" * in_save


def _is_newer(path, moment):
    return Path(path).exists() and Path(path).stat().st_mtime > moment


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print(*drill(Path(scratch), arguments.kills, arguments.seed), sep="\n")
    print("The weights, optimizer state and losses equal those of the unbroken run, bit for bit.")
