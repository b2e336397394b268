"""Rollouts on a server. vLLM needs a GPU, so a stand-in serves the export with transformers."""

import json
import socket
from pathlib import Path

import pytest

from nemo_mm.errors import ConfigError, JobError
from nemo_mm.training.vllm.server import VllmServer
from tests.support import models, tiny_families
from tests.support.commands import nemo_mm
from tests.support.ranks import AUDIO, EP2, FROZEN_TOWER, LORA, PP2, SP, TP2, train
from tests.support.samples import noise_image, write_records
from tests.support.vllm_stand_in import StandIn, serving

DRIFT = "sampling/sampling_logp_difference/mean"
GRPO = (
    "model.objective=grpo",
    "model.grpo.reward_funcs=[rewards.py:parity]",
    "model.grpo.num_generations=3",
    "model.grpo.max_completion_length=3",
    "model.grpo.temperature=0.8",
    "model.global_batch_size=4",
    "model.optim.lr=0.01",
    "model.data.val_rate=0",
    "trainer.max_steps=3",
    "trainer.log_every_n_steps=1",
)


@pytest.fixture(autouse=True)
def _data():
    Path("rewards.py").write_text(
        "def parity(completion_ids):\n    return [sum(ids) % 5 for ids in completion_ids]\n"
    )
    for seed in (0, 1):  # in the demo's size, as transformers resizes with another library
        noise_image(seed, 32, 32).save(f"{seed}.png")
    asked = [
        ("<image>\nWhat is it?", ["0.png"]),
        ("Why?", []),
        ("<image>\nWhere?", ["1.png"]),
        ("<image>\n<image>\nWhich?", ["1.png", "0.png"]),
    ]
    records = [{"prompt": [{"role": "user", "content": t}], "images": i} for t, i in asked]
    write_records("data.jsonl", records)


def on_server(url, *more, ranks=1):
    server = ("model.grpo.use_vllm=true", f"model.grpo.vllm_server_base_url={url}")
    return train("run", "data.jsonl", *GRPO, *server, *more, ranks=ranks)


@pytest.fixture(scope="module")
def export(tmp_path_factory, mixed_data):
    """Its weights are not those that the run under test starts from."""
    folder = tmp_path_factory.mktemp("served")
    train(folder / "run", mixed_data, "trainer.max_steps=1", "model.seed=5")
    nemo_mm("export", folder / "run", folder / "export")
    return folder / "export"


def assert_follows_the_policy(stand_in, metrics):
    """The server's log-probabilities are the policy's at each step only if all weights arrive."""
    assert len(stand_in.updates) == len(metrics) == 3
    assert min(line["grad_norm"] for line in metrics) > 0
    assert [line[DRIFT] for line in metrics] == pytest.approx([0] * 3, abs=1e-5)
    assert not list(Path("run").glob("vllm_weights*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "ranks"),
    [((), 1), ((TP2, PP2, *LORA, "model.peft.quantization_bit=8", FROZEN_TOWER), 4)],
    ids=["all weights", "quantised LoRA under TP2 x PP2"],
)
def test_the_server_follows_the_policy(export, layout, ranks):
    stand_in = StandIn(export)
    with serving(stand_in.routes) as url:
        assert_follows_the_policy(stand_in, on_server(url, *layout, ranks=ranks))
    first, later, _ = stand_in.updates
    assert any("embed_tokens" in name for name in first)
    assert any("patch_embedding" in name for name in later) == (FROZEN_TOWER not in layout)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout", "ranks"),
    [("idefics3", ("model.route=transformers",), 1), ("qwen3_vl_moe", (TP2, EP2, SP), 4)],
)
def test_a_published_model_is_served_from_its_own_files(family, layout, ranks):
    stand_in = StandIn(folder := tiny_families.save(family))
    own = (*models.restored(folder), "model.data.conv_template=auto")
    with serving(stand_in.routes) as url:
        assert_follows_the_policy(stand_in, on_server(url, *own, *layout, ranks=ranks))


@pytest.mark.slow
def test_a_server_with_another_template_or_shape_stops_the_run(export):
    stand_in = StandIn(export)
    stand_in.processor.chat_template += " Well,"
    with serving(stand_in.routes) as url:
        with pytest.raises(JobError, match=r"tokens of a prompt with \d.png.*nemo-mm export"):
            on_server(url, ranks=2)
        with pytest.raises(JobError, match=r"/collective_rpc with 500.*the policy's shape"):
            on_server(url, "model.ffn_hidden_size=48")


def test_what_cannot_be_served_is_refused():
    with pytest.raises(ConfigError, match="vllm_server_base_url=http"):
        on_server("null")
    with pytest.raises(ConfigError, match="exports as a class of transformers"):
        on_server("null", *AUDIO)


def test_an_absent_server_is_named():
    with socket.socket() as reserved:  # the port is ours, and nothing listens on it
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(JobError, match=f"No vLLM server answers at {url}.*vllm serve"):
            VllmServer(url, 5).connect(0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (None, "404.*VLLM_SERVER_DEV_MODE=1"),
        ('{"vllm_config": {"model_config": {"logprobs_mode": "raw"}}}', "processed_logprobs"),
        ("[]", "does not answer as vLLM does"),
    ],
)
def test_a_server_that_was_started_wrongly_is_refused(settings, message):
    routes = {"/health": lambda body: None, "/v1/models": lambda body: {"data": [{"id": "a"}]}}
    if settings:
        routes["/server_info?config_format=json"] = lambda body: json.loads(settings)
    with serving(routes) as url, pytest.raises(JobError, match=message):
        VllmServer(url, 5).connect(5)
