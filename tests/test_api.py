"""`nemo_mm.train` and `nemo_mm.load`, as scripts and notebooks use them."""

import csv
import json
import logging
import os
import random
import resource
import signal
import sys
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

import nemo_mm
from nemo_mm.config import load_config
from nemo_mm.errors import ConfigError, DataError, JobError
from tests.support import commands
from tests.support.ranks import (
    EXPERTS,
    PP2,
    TP2,
    Group,
    curve,
    run_alone,
    run_ranks,
    settings,
    train,
)
from tests.support.samples import noise_image, record, write_records

ASK = {"prompt": "What is the shape?", "images": ["photo.png"], "max_new_tokens": 6}


class Diary(nemo_mm.Callback):
    def __init__(self):
        self.events = []

    def __getattribute__(self, name):
        if name.startswith("on_"):
            return lambda run, *metrics: self.events.append(f"{name[3:]} {run.step}")
        return super().__getattribute__(name)

    def close(self):
        self.events.append("close")


def _process_state():
    import tqdm
    from megatron.core import parallel_state
    from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator

    logger = logging.getLogger("nemo_mm")
    megatron = {
        name: module for name, module in sys.modules.items() if name.startswith("megatron.core")
    }
    return {
        "environment": dict(os.environ),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "threads": threading.enumerate(),
        "children": psutil.Process().children(recursive=True),
        "hidden": [name for name, module in sys.modules.items() if module is None],
        "tensor": {name: vars(torch.Tensor).get(name) for name in ("cuda", "type", "matmul")},
        "megatron": [
            name for name, m in megatron.items() if vars(m).get("torch", torch) is not torch
        ],
        "pipeline": dict(vars(P2PCommunicator)),
        "groups": [torch.distributed.is_initialized(), parallel_state.is_initialized()],
        "compiler": torch._dynamo.eval_frame._stance.stance,
        "generators": [
            torch.get_rng_state().tolist(),
            random.getstate(),
            np.random.get_state()[1].tolist(),
        ],
        "torch": [torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_device()],
        "limits": [
            resource.getrlimit(resource.RLIMIT_NOFILE),
            csv.field_size_limit(),
            Image.MAX_IMAGE_PIXELS,
        ],
        "log": [logger.handlers[:], logger.level, logger.propagate, warnings.filters[:]],
        "hooks": [sys.excepthook, tqdm.tqdm.monitor_interval, Path.cwd()],
    }


class Fails(nemo_mm.Callback):
    def on_step_end(self, run):
        raise ZeroDivisionError


def _many_runs_and_models(data, pairs):
    for name in ("OMP_NUM_THREADS", "TORCHDYNAMO_DISABLE"):
        os.environ.pop(name, None)
    before = _process_state()

    def changes():
        return [name for name, value in _process_state().items() if value != before[name]]

    with_workers = ("model.data.num_workers=1", "exp_manager.create_tensorboard_logger=true")
    first = nemo_mm.train(settings("first", data, *with_workers))
    assert changes() == []
    model = nemo_mm.load(first.folder)
    answers = [model.generate(**ASK)]
    assert changes() == []
    with pytest.raises(ZeroDivisionError):
        nemo_mm.train(settings("failed", data, *with_workers), callbacks=[Fails()])
    assert changes() == []
    experts = nemo_mm.load(nemo_mm.train(settings("experts", data, *EXPERTS)).folder)
    reward = nemo_mm.load(nemo_mm.train(settings("reward", pairs, "model.objective=reward")).folder)
    again = nemo_mm.train(load_config(settings("again", data)))
    answers += [
        experts.generate(**ASK),
        model.generate(**ASK | {"images": Image.open("photo.png")}),
    ]
    score = reward.score("Why?", "red", images=[Path("photo.png").read_bytes()])
    with pytest.raises(ConfigError, match="is a reward model"):
        reward.generate("Why?")
    assert changes() == []
    return first, again, answers, score


def test_runs_and_models_share_a_process_and_leave_it_as_it_was(mixed_data, pair_data, question):
    first, again, answers, score = run_alone(_many_runs_and_models, mixed_data, pair_data)
    assert (first.folder, first.step, first.stop_reason) == (Path("first").resolve(), 5, None)
    assert first.metrics == [
        json.loads(line) for line in Path("first/metrics.jsonl").read_text().splitlines()
    ]
    assert curve(first.metrics) == pytest.approx(curve(train("command", mixed_data)), rel=1e-6)
    assert curve(again.metrics) == curve(first.metrics)
    ask = ("--image=photo.png", f"--prompt={ASK['prompt']}", "--max-new-tokens=6")
    expected = [commands.nemo_mm("generate", run, *ask).out[:-1] for run in ("first", "experts")]
    assert answers == [*expected, expected[0]]
    scored = commands.nemo_mm(
        "score", "reward", "--image=photo.png", "--prompt=Why?", "--response=red"
    )
    assert score == {"reward": pytest.approx(json.loads(scored.out)["reward"])}


def _from_memory(overrides, records):
    import datasets

    as_objects = [item | {"image": Image.open(item["image"])} for item in records]
    table = datasets.Dataset.from_list(records).cast_column("image", datasets.Image())
    transformed = datasets.Dataset.from_list([{"at": at} for at in range(len(records))])
    transformed.set_transform(
        lambda rows: {key: [records[at][key] for at in rows["at"]] for key in records[0]}
    )
    return [
        nemo_mm.train(
            [*overrides, f"exp_manager.explicit_log_dir=run{at}"], data=data, val_data=records[:3]
        ).metrics
        for at, data in enumerate([records, as_objects, table, transformed])
    ]


def test_records_in_memory_train_as_those_of_a_file():
    records = [record("<image>Why?", "red " * (n + 1), image=f"{n}.png") for n in range(6)]
    for number in range(6):
        noise_image(number).save(f"{number}.png")
    options = (
        "trainer.max_steps=2",
        f"model.data.val_dataset={write_records('val.json', records[:3])}",
    )
    expected = curve(train("file", write_records("data.json", records), *options))
    for metrics in run_alone(_from_memory, settings("run", "absent.json", options[0]), records):
        assert curve(metrics) == pytest.approx(expected, rel=1e-6)
    assert (
        json.loads(commands.nemo_mm("evaluate", "run1", "--json", "--max-new-tokens=1").out)[
            "records"
        ]
        == 3
    )


def _config_with(**values):
    config = load_config(["+conf=demo"])
    vars(config.model.data).update(values)
    return config


@pytest.mark.parametrize(
    ("config", "options", "error", "message"),
    [
        ("+conf=demo", {}, ConfigError, "a list of words"),
        (_config_with(num_workers=-1), {}, ConfigError, "model.data.num_workers must be"),
        (_config_with(num_worker=1), {}, ConfigError, "Did you mean model.data.num_workers"),
        (["+conf=demo"], {"callbacks": [Diary]}, ConfigError, "takes instances"),
        (["+conf=demo"], {"data": {"train": []}}, DataError, "give one split"),
        (["+conf=demo"], {"data": "data.json"}, DataError, "model.data.data_path"),
        (
            ["+conf=demo"],
            {"data": [{"text": "a"}, {"text": {1}}]},
            DataError,
            "record 1: it holds a set",
        ),
        (["+conf=demo", "trainer.devices=3", TP2], {}, ConfigError, "multiple of 2"),
    ],
)
def test_a_mistake_raises(config, options, error, message):
    with pytest.raises(error, match=message):
        nemo_mm.train(config, **options)


def _events(overrides):
    nemo_mm.train(overrides, callbacks=[diary := Diary()])
    return diary.events


def test_callbacks_follow_the_run(mixed_data):
    options = (
        "trainer.max_steps=3",
        "trainer.log_every_n_steps=10",
        "trainer.val_check_interval=2",
    )
    assert run_alone(_events, settings("run", mixed_data, *options, "model.data.valid_size=2")) == [
        "train_start 0",
        *("step_start 1", "step_end 1", "log 1"),
        *("step_start 2", "step_end 2", "validation 2", "checkpoint 2"),
        *("step_start 3", "step_end 3", "log 3", "validation 3", "checkpoint 3"),
        *("train_end 3", "close"),
    ]


class AsksAndStops(nemo_mm.Callback):
    """Only the last rank has it, so only that rank uses a whole model in mid-run."""

    def on_log(self, run, metrics):
        if run.rank == 1 and run.step == 1:
            self.answer = nemo_mm.load("teacher").generate(**ASK)
            run.request_checkpoint()
        if run.rank == 1 and run.step == 3:
            run.request_stop()


def _stop_and_go_on(overrides, starts_group):
    if starts_group:
        torch.distributed.init_process_group("gloo")
    callback = AsksAndStops()
    stopped = nemo_mm.train(overrides, callbacks=[callback] if os.environ["RANK"] == "1" else [])
    finished = nemo_mm.train(overrides)
    assert torch.distributed.is_initialized() == starts_group
    if starts_group:
        torch.distributed.barrier()
    return stopped, finished, vars(callback).get("answer")


@pytest.mark.slow_matrix(every=2)
@pytest.mark.parametrize(("layout", "starts_group"), [(TP2, False), (PP2, True)])
def test_launched_ranks_train_in_place_twice(layout, starts_group, mixed_data, question):
    expected = curve(train("teacher", mixed_data))
    results = run_ranks(2, _stop_and_go_on, settings("run", mixed_data, layout), starts_group)
    for stopped, finished, _ in results:
        assert (stopped.step, stopped.stop_reason) == (3, "a callback's request")
        assert curve(finished.metrics) == pytest.approx(expected, rel=1e-4)
    assert sorted(int(path.name[5:]) for path in Path("run/checkpoints").iterdir()) == [1, 3, 5]
    ask = ("--image=photo.png", f"--prompt={ASK['prompt']}", "--max-new-tokens=6")
    assert results[1][2] == commands.nemo_mm("generate", "teacher", *ask).out[:-1]


class Misbehaves(nemo_mm.Callback):
    def __init__(self, action, rank=0):
        self.action, self.rank = action, rank

    def on_step_start(self, run):
        if (run.step, run.rank) == (2, self.rank):
            self.action()


def _disturbed(data):
    interrupt = Misbehaves(lambda: signal.raise_signal(signal.SIGINT))
    stall = Misbehaves(lambda: time.sleep(3))
    nested = Misbehaves(lambda: nemo_mm.train(settings("inner", data)))
    with pytest.raises(JobError, match="under way"):
        nemo_mm.train(settings("outer", data), callbacks=[nested])
    runs = [nemo_mm.train(settings("interrupted", data), callbacks=[interrupt])]
    runs.append(
        nemo_mm.train(settings("stalled", data, "trainer.timeout_seconds=1"), callbacks=[stall])
    )
    thread = threading.Thread(target=lambda: runs.append(nemo_mm.train(settings("thread", data))))
    thread.start(), thread.join()
    return [(run.step, run.stop_reason) for run in runs]


@pytest.mark.slow
def test_a_signal_or_a_stall_never_ends_the_process(mixed_data):
    assert run_alone(_disturbed, mixed_data) == [(2, "SIGINT"), (5, None), (5, None)]


def _lose_rank_one(overrides):
    nemo_mm.train(overrides, callbacks=[Misbehaves(lambda: os._exit(1), rank=1)])


@pytest.mark.slow
def test_a_lost_rank_raises(mixed_data):
    error, lost = Group(2, _lose_rank_one, settings("run", mixed_data)).outcomes()
    assert lost is None and isinstance(error, JobError) and "Rank 1 died" in str(error)


SCRIPT = """
import json, pathlib, sys
import nemo_mm

print("the script runs")
SCALE = 2

class Doubled(nemo_mm.Objective):
    def loss(self, output, batch):
        return output.sum_per_sequence(-SCALE * output.log_probs), {}

class Signs(nemo_mm.Callback):
    def on_train_end(self, run):
        (run.folder / f"rank{run.rank}").touch()

class Fails(nemo_mm.Callback):
    def on_train_start(self, run):
        raise nemo_mm.errors.DataError("as planned")

nemo_mm.register_objective("doubled", Doubled)
records = json.loads(pathlib.Path(sys.argv[1]).read_text())
settings = [*sys.argv[2:], "model.objective=doubled", "trainer.devices=2"]
print(nemo_mm.train(settings, data=records, callbacks=[Signs()]).metrics[0]["loss"])
try:
    nemo_mm.train([*settings, "trainer.max_steps=9"], data=records, callbacks=[Fails()])
except nemo_mm.errors.DataError as error:
    print(error)
"""


@pytest.mark.slow
def test_a_script_starts_its_ranks_and_hands_them_its_classes(mixed_data):
    """Like a notebook's, its code lies in no file."""
    overrides = settings("run", "absent", TP2, f"model.data.image_folder={mixed_data.parent}")
    output = commands.run([sys.executable, "-c", SCRIPT, mixed_data, *overrides])
    assert output.status == 0, output.err
    greeting, loss, error = output.out.splitlines()
    assert (greeting, error) == ("the script runs", "as planned")
    assert float(loss) == pytest.approx(2 * train("plain", mixed_data)[0]["loss"], rel=1e-5)
    assert Path("run/rank0").exists() and Path("run/rank1").exists()


def _registered_callbacks(data):
    Path("mine.py").write_text("""
import nemo_mm

class Signs(nemo_mm.Callback):
    def on_train_end(self, run):
        (run.folder / "first").touch()

class Nothing(nemo_mm.Objective):
    def loss(self, output, batch):
        return output.sum_per_sequence(0 * output.log_probs), {}

nemo_mm.register_callback("signs", Signs)
nemo_mm.register_objective("sft", Nothing)
""")
    short, plugin = "trainer.max_steps=1", "model.data.plugins=[mine.py]"
    runs = [nemo_mm.train(settings("with", data, short, plugin))]
    runs.append(nemo_mm.train(settings("without", data, short)))
    Path("mine.py").write_text(
        Path("mine.py").read_text().replace("first", "later").replace('"sft"', '"other"')
    )
    runs.append(nemo_mm.train(settings("edited", data, short, plugin)))
    return [run.metrics[0]["loss"] > 0 for run in runs]


def test_a_plugin_serves_only_its_own_runs_and_an_edit_replaces_it(mixed_data):
    assert run_alone(_registered_callbacks, mixed_data) == [False, True, True]
    signed = [str(path) for name in ("first", "later") for path in Path().glob(f"*/{name}")]
    assert signed == ["with/first", "edited/later"]


def test_settings_compose_in_a_script_that_uses_hydra():
    import hydra

    Path("own.yaml").write_text("model: {seed: 7}")
    with hydra.initialize_config_dir(str(Path.cwd()), version_base="1.3"):
        assert load_config(["+conf=own.yaml"]).model.seed == 7
        assert hydra.compose("own").model.seed == 7


def test_importing_the_package_imports_no_torch():
    code = "import sys, nemo_mm; assert 'torch' not in sys.modules; nemo_mm.errors.UserError"
    assert commands.run([sys.executable, "-c", code]).status == 0
