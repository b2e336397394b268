import json
from pathlib import Path

import pytest

from nemo_mm.checkpoint.resolve import resolve_model
from nemo_mm.config import load_config
from nemo_mm.engine.parallel_dims import ParallelDims
from nemo_mm.engine.ranks import Ranks
from nemo_mm.errors import UserError
from nemo_mm.training.lr_scheduler import Schedule
from nemo_mm.training.setup import check_layout
from tests.support import models


@pytest.fixture
def folders():
    models.save_decoder("llm")
    models.save_tower("tower", "siglip")
    return ["+conf=demo", *models.pretrained("llm", "tower")]


def test_shapes_follow_from_the_pretrained_models(folders):
    found = resolve_model(load_config([*folders, "model.hidden_size=32"]).model)
    assert (
        found.decoder.num_layers,
        found.decoder.num_query_groups,
        found.decoder.kv_channels,
    ) == (4, 2, 8)
    assert (found.tower.patch_dim, found.tower.class_token_length, found.tower.used_layers) == (
        8,
        0,
        2,
    )


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("model.num_layers=40", "model.num_layers=40 conflicts with llm, which has 4"),
        (
            "model.mm_cfg.vision_encoder.patch_dim=14",
            "patch_dim=14 conflicts with tower, which has 8",
        ),
        ("model.mm_cfg.vision_encoder.class_token_length=1", "class_token_length=1 conflicts"),
        ("model.mm_cfg.vision_encoder.vision_select_layer=-5", "outside the tower's 3 layers"),
        ("model.mm_cfg.mm_mlp_adapter_type=identity", "equal widths"),
        ("model.mm_cfg.mm_mlp_adapter_type=mlp2x", "mlp2x is unknown"),
        ("model.mm_cfg.llm.from_pretrained=tower", "'siglip_vision_model', which is not supported"),
        ("model.mm_cfg.vision_encoder.from_pretrained=llm", "'llama', which is not supported"),
        (
            "model.mm_cfg.llm.from_pretrained=/no/such/model",
            "from_pretrained=/no/such/model does not exist",
        ),
    ],
)
def test_a_conflict_with_the_pretrained_model_is_named(folders, override, words):
    with pytest.raises(UserError, match=words):
        resolve_model(load_config([*folders, override]).model)


@pytest.mark.parametrize(
    ("kind", "words"),
    [("proportional", "RoPE scaling 'proportional'"), ("dynamic", "seq_length.*dynamic RoPE")],
)
def test_an_unsupported_rope_scaling_is_refused(folders, kind, words):
    path = Path("llm/config.json")
    rope = {"rope_type": kind, "factor": 2.0, "rope_theta": 1e4}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"rope_parameters": rope}))
    with pytest.raises(UserError, match=words):
        resolve_model(load_config([*folders, "model.encoder_seq_length=1000000"]).model)


@pytest.mark.parametrize(
    ("processes", "override", "words"),
    [
        (3, "model.tensor_model_parallel_size=2", "multiple of 2 processes, but the job has 3"),
        (4, "model.tensor_model_parallel_size=4", "2 query groups.*Choose from 1, 2"),
        (5, "model.pipeline_model_parallel_size=5", "at least 5 layers, but the model has 4"),
        (
            1,
            "model.virtual_pipeline_model_parallel_size=2",
            "needs model.pipeline_model_parallel_size",
        ),
        (1, "model.pipeline_layers=[3]", "add up to the model's 4 layers"),
        (2, "trainer.devices=4", "trainer.devices=4, but torchrun started 2"),
        (2, "trainer.num_nodes=2", "trainer.num_nodes=2, but torchrun started 1"),
    ],
)
def test_a_layout_that_does_not_fit_is_named(processes, override, words):
    ranks = Ranks(launcher="torchrun", size=processes, local_size=processes)
    with pytest.raises(UserError, match=words):
        check_layout(load_config(["+conf=demo", override]), ranks)


@pytest.mark.parametrize(
    ("layout", "layers", "extras", "expected"),
    [
        (ParallelDims(pp=4), 30, (0, 0), [7, 7, 8, 8]),
        (ParallelDims(pp=2), 30, (8, 2), [12, 18]),
        (ParallelDims(pp=2), 4, (100, 0), [1, 3]),
        (ParallelDims(pp=2, vpp=2), 12, (4, 0), [1, 4, 3, 4]),
    ],
)
def test_stages_are_balanced_and_lose_no_layer(layout, layers, extras, expected):
    assert layout.split_layers(layers, *extras) == expected


def schedule(*overrides, samples=1000):
    return Schedule.of(load_config(["model.global_batch_size=10", *overrides]), samples)


def test_nevas_learning_rates():
    found = schedule(
        "trainer.max_steps=104",
        "model.optim.lr=1.0",
        "model.optim.sched.warmup_steps=4",
        "model.optim.sched.min_lr=0.2",
    )
    assert [found.learning_rate(step) for step in (1, 2, 5, 55, 105)] == pytest.approx(
        [0.2, 0.4, 1, 0.6, 0.2]
    )


def test_epochs_and_a_warm_up_ratio():
    found = schedule(
        "trainer.max_epochs=2",
        "model.optim.sched.warmup_ratio=0.1",
        "trainer.val_check_interval=0.5",
        samples=95,
    )
    assert (found.steps, found.validation_interval) == (19, 5)
    assert [found.learning_rate(step) for step in (1, 2)] == [1e-3, 2e-3]
    assert (schedule().steps, schedule("trainer.max_epochs=3", "trainer.max_steps=7").steps) == (
        100,
        7,
    )
