"""A mistake ends with one message, no traceback and a failing status, on every rank."""

import sys
from pathlib import Path

import pytest

from nemo_mm.errors import DataError
from nemo_mm.utils.files import read_metrics
from tests.support import samples
from tests.support.commands import NEMO_MM, nemo_mm, run, torchrun
from tests.support.ranks import PP2, TP2, Group, curve, settings, train, train_rank


@pytest.fixture
def one_broken():
    records = [samples.record("<image>Why?", "So. " * (n + 1), image=f"{n}.jpg") for n in range(4)]
    for number in range(4):
        samples.noise_image(number, 200, 200).save(f"{number}.jpg")
    Path("2.jpg").write_bytes(Path("2.jpg").read_bytes()[:1500])
    samples.write_records("sound.json", records[:2] + records[3:])
    return samples.write_records("data.json", records)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["model.global_batchsize=4"], "Did you mean model.global_batch_size?"),
        (["trainer.devices=3", TP2], "multiple of 2 processes"),
        (["trainer.devices=2", "model.data.data_path=gone.json"], "gone.json does not exist"),
        (["trainer.devices=2", PP2], "data.json, record 2 (line 28): 2.jpg is truncated"),
    ],
)
def test_one_message_from_our_launcher(overrides, words, one_broken):
    output = run([*NEMO_MM, "train", *settings("run", one_broken, *overrides)])
    assert output.status == 1
    assert output.err.count("Error: ") == output.err.count(words) == 1, output.err
    assert "Traceback" not in output.err


@pytest.mark.slow
def test_one_message_under_torchrun(one_broken):
    output = run([*torchrun(2), *settings("run", one_broken, TP2, "model.num_query_groups=1")])
    assert output.status != 0
    assert output.err.count("does not divide the model's 4 attention heads") == 1
    assert "nemo_mm/" not in output.err  # torchrun prints a traceback of its own
    assert "Error: model.tensor_model_parallel_size" in output.err.partition("Root Cause")[2]
    assert "To enable traceback" not in output.err.partition("Root Cause")[2]


@pytest.mark.parametrize("layout", [(), (PP2,), (TP2,)], ids=["dp2", "pp2", "tp2"])
def test_a_broken_picture_is_raised_on_every_rank(layout, one_broken):
    outcomes = Group(
        2, train_rank, settings("run", one_broken, "model.data.num_workers=1", *layout)
    ).outcomes()
    assert all(
        isinstance(outcome, DataError) and "2.jpg is truncated" in str(outcome)
        for outcome in outcomes
    )


@pytest.mark.slow
@pytest.mark.parametrize("layout", [(1,), (2,), (2, PP2)], ids=["one", "dp2", "pp2"])
def test_a_skipped_picture_has_no_weight(layout, one_broken):
    found = train(
        "run",
        one_broken,
        "model.global_batch_size=4",
        "model.data.skip_bad_records=1",
        *layout[1:],
        ranks=layout[0],
    )
    expected = train("sound", "sound.json", "model.global_batch_size=3")
    assert curve(found) == pytest.approx(curve(expected), rel=1e-4)


def test_a_missing_picture_stops_the_run_before_step_1(one_broken):
    Path("1.jpg").unlink()
    output = nemo_mm("train", *settings("run", one_broken), status=1)
    assert "record 1" in output.err and "1.jpg is not found" in output.err
    assert "model.data.skip_bad_records=1" in output.err
    assert read_metrics(Path("run/metrics.jsonl")) == []


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("model.transformer_engine=true", "needs a GPU and Transformer Engine"),
        ("model.fp8=true", "model.fp8=true needs Transformer Engine"),
        ("model.gradient_accumulation_fusion=true", "needs a GPU"),
        ("model.data.conv_template=lama_3", "Did you mean llama_3?"),
        ("model.data.formatting=alpacca", "Did you mean alpaca?"),
        ("model.data.image_folder=nowhere", "nowhere does not exist"),
        ("exp_manager.explicit_log_dir=data.json/run", "Cannot use data.json/run"),
    ],
)
def test_settings_that_cannot_be_honoured(override, words, one_broken):
    assert words in nemo_mm("train", *settings("run", one_broken, override), status=1).err


def test_help_imports_no_heavy_library():
    script = "import sys, nemo_mm.cli as c; c.build_parser().format_help(); print(*sys.modules)"
    loaded = run([sys.executable, "-c", script]).out.split()
    assert "nemo_mm.cli" in loaded and not {"torch", "numpy", "transformers", "hydra"} & set(loaded)


@pytest.mark.slow
def test_a_key_that_another_overrules_is_named(mixed_data):
    both = ("trainer.max_epochs=0.2", "model.optim.sched.warmup_ratio=0.5")
    said = nemo_mm("train", *settings("run", mixed_data, *both)).err
    assert "trainer.max_epochs=0.2 ends the run before trainer.max_steps=5" in said
    assert "warmup_steps has no effect while warmup_ratio is set" in said
