"""The manual's plugins, from outside the package: trained, resumed, evaluated and exported."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from nemo_mm.errors import ConfigError
from tests.support import models
from tests.support.commands import ROOT, nemo_mm
from tests.support.ranks import (
    FROZEN_TOWER,
    LORA,
    PP2,
    SP,
    TIED,
    TP2,
    curve,
    roll_back,
    settings,
    train,
)
from tests.support.samples import record, write_records

SIMPO = ("model.data.plugins=[simpo.py]", "model.objective=my_simpo")
VIP = ("model.data.plugins=[vip_llava.py]", *models.restored("vip"))
SAVED_TWICE = ("trainer.max_steps=4", "trainer.val_check_interval=2", "model.data.valid_size=4")
QUICK = ("--json", "--max-new-tokens=2")


@pytest.fixture(autouse=True)
def _files_of_the_manual():
    for name, code in re.findall(
        r"(?ms)^```python\n# (\w+\.py)\n(.*?)^```", (ROOT / "docs/plugins.md").read_text()
    ):
        Path(name).write_text(code)


def _follows_one_process_and_resumes(data, *options):
    """Under TP2 x PP2, from the start and from step 2. Returns the single process's metrics."""
    options = (*options, *SAVED_TWICE)
    alone = train("alone", data, *options)
    parallel = train("parallel", data, *options, TP2, SP, PP2, ranks=4)
    resumed = train(roll_back("parallel", 2, "resumed"), data, *options, TP2, SP, PP2, ranks=4)
    assert curve(parallel) == pytest.approx(curve(alone), rel=1e-4)
    assert curve(resumed) == curve(parallel)
    evaluated = [json.loads(nemo_mm("evaluate", run, *QUICK).out) for run in ("alone", "resumed")]
    assert evaluated[0]["records"] == 4 and evaluated[1] == pytest.approx(evaluated[0], rel=1e-4)
    return alone


@pytest.mark.slow
def test_an_objective_trains_under_any_layout(pair_data):
    assert len(Path("simpo.py").read_text().splitlines()) < 60
    options = ("model.objective_options.beta=2.5", "model.objective_options.margin=0")
    metrics = _follows_one_process_and_resumes(pair_data, *SIMPO, *options)
    # Without a margin, SimPO's first loss is that of DPO without a reference, on means per token.
    dpo = ("model.objective=dpo", "model.dpo.reference_free=true", "model.dpo.loss_type=ipo")
    first = train("dpo", pair_data, *dpo, *SAVED_TWICE, "trainer.max_steps=1")[0]
    assert metrics[0]["accuracy"] == first["rewards/accuracies"]
    assert "eval_accuracy" in metrics[-1] and "`my_simpo`" in Path("alone/README.md").read_text()

    Path("simpo.py").write_text("import absent_here")
    assert "absent_here" in nemo_mm("generate", "alone", "--prompt=Why?", "--max-new-tokens=2").err
    Path("simpo.py").unlink()
    output = nemo_mm("generate", "alone", "--prompt=Why?", "--max-new-tokens=2")
    assert "simpo.py is missing" in output.err


def test_an_objectives_loss_is_the_one_that_transformers_gives(question):
    decoder = models.save_decoder("llm")
    pair = record(
        "Why?", chosen={"from": "gpt", "value": "red fog"}, rejected={"from": "gpt", "value": "3"}
    )
    options = (*SIMPO, *models.pretrained("llm"), "~vision_encoder", "trainer.max_steps=1")
    found = train("run", write_records("pair.json", [pair]), *options)[0]["loss"]
    tokenizer, means = models.built_in(), []
    prompt = tokenizer.encode("<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n")
    for answer in ("red fog", "3"):
        ids = torch.tensor([prompt + tokenizer.encode(f"{answer}<|im_end|>")])
        labels = ids.where(torch.arange(ids.shape[1]) >= len(prompt), -100)
        means.append(-decoder(ids, labels=labels).loss.item())
    assert found == pytest.approx(np.logaddexp(0, 0.5 - 2 * (means[0] - means[1])), rel=1e-5)


@pytest.mark.slow
def test_a_family_trains_under_any_layout_and_agrees_with_transformers(mixed_data, question):
    models.save_llava("vip", model_type="vipllava", vision_feature_layers=[-2, 1, 0])
    refused = nemo_mm("generate", "vip", "--prompt=Why?", "model.route=megatron", status=1)
    assert "not supported" in refused.err
    np.testing.assert_allclose(
        models.logits("vip", question, overrides=VIP[:1])[0],
        models.their_logits("vip", question),
        atol=1e-4,
    )
    _follows_one_process_and_resumes(mixed_data, *VIP)
    nemo_mm("export", "resumed", "out")
    assert json.loads(Path("out/config.json").read_text())["model_type"] == "vipllava"
    trained = models.their_logits("out", question)
    np.testing.assert_allclose(models.logits("resumed", question)[0], trained, atol=1e-4)
    assert np.abs(trained - models.their_logits("vip", question)).max() > 0.1
    assert "model.data.plugins" in nemo_mm("generate", "out", "--prompt=Why?", status=1).err


def test_a_familys_adapters_load_in_peft_and_its_features_are_cached(mixed_data, question):
    from peft import PeftModel

    base = models.save_llava("vip", model_type="vipllava", vision_feature_layers=[-2, 1])
    options = (*VIP, *LORA, FROZEN_TOWER)
    cached = train("run", mixed_data, *options, "model.data.feature_cache_gib=1")
    assert curve(cached) == pytest.approx(curve(train("plain", mixed_data, *options)), rel=1e-5)
    nemo_mm("export", "run", "adapter", "--adapter")
    theirs = models.their_logits("vip", question, PeftModel.from_pretrained(base, "adapter"))
    np.testing.assert_allclose(models.logits("run", question)[0], theirs, atol=1e-4)


WITH_REFERENCE = """
import nemo_mm, torch

class Mine(nemo_mm.Objective):
    sample_format = {format!r}
    reference = nemo_mm.ReferenceOptions(precompute={precompute})

    def loss(self, output, batch):
        gains = self.sequence_log_probs(output) - batch.reference_log_probs
        if self.sample_format == "single":
            return (gains - 1).square(), {{}}
        return -torch.nn.functional.logsigmoid(0.1 * (gains[::2] - gains[1::2])), {{}}

nemo_mm.register_objective("mine", Mine)
"""
MINE = ("model.data.plugins=[mine.py]", "model.objective=mine")


def test_a_plugin_gets_a_reference_for_pairs(pair_data):
    Path("mine.py").write_text(WITH_REFERENCE.format(format="pair", precompute=None))
    expected = curve(train("dpo", pair_data, "model.objective=dpo"))
    assert curve(train("mine", pair_data, *MINE)) == pytest.approx(expected, rel=1e-5)


def test_a_reference_for_single_sequences_is_the_same_live_and_cached(mixed_data):
    curves = []
    for precompute in (True, False):
        Path("mine.py").write_text(WITH_REFERENCE.format(format="single", precompute=precompute))
        curves.append(curve(train(f"run_{precompute}", mixed_data, *MINE)))
    assert curves[0] == pytest.approx(curves[1], rel=1e-4)


@pytest.mark.parametrize("tied", [(), (TIED,)], ids=["untied", "tied"])
def test_whole_logits_train_as_log_probabilities_do(tied, mixed_data):
    Path("mine.py").write_text("""
import nemo_mm, torch

class Mine(nemo_mm.Objective):
    outputs = ["logits", "log_probs"]
    summed = {"one": ()}

    def loss(self, output, batch):
        targets = batch.put(batch.host.targets)
        losses = torch.nn.functional.cross_entropy(output.logits, targets, reduction="none")
        halves = output.sum_per_sequence(losses - output.log_probs) / 2
        return halves, {"one": torch.ones_like(halves)}

nemo_mm.register_objective("mine", Mine)
""")
    found = train("mine", mixed_data, *MINE, *tied, TP2, ranks=2)
    assert [line["one"] for line in found] == [1] * 5
    assert curve(found) == pytest.approx(curve(train("sft", mixed_data, *tied)), rel=1e-4)


def test_a_score_head_is_trained_where_it_is_read():
    Path("mine.py").write_text("""
import nemo_mm

class Mine(nemo_mm.Objective):
    num_scores = 1

    def loss_weights(self, batch):
        return super().loss_weights(batch).clip(max=1)

    def loss(self, output, batch):
        return self.named_scores(output, batch)["score_0"], {}

nemo_mm.register_objective("mine", Mine)
""")
    data = write_records("data.json", [record("Why?", "red fog heron")])
    options = (*MINE, "trainer.max_steps=1", "model.optim.lr=1e-12")
    loss = train("run", data, *options)[0]["loss"]
    output = nemo_mm("score", "run", "--prompt=Why?", "--response=red fog heron")
    assert json.loads(output.out)["reward"] == pytest.approx(loss, abs=1e-5)


@pytest.mark.parametrize(
    ("old", "new", "options", "message"),
    [
        ("return losses,", "return losses.mean(),", (), r"`losses` with the shape \(\)"),
        ('{"accuracy": chosen', '{"wins": chosen', (), "that `summed` and `listed` name"),
        ("output.log_probs", "output.mean_logits", (), "Add it to its `outputs`"),
        ('"pair"', '"pairs"', (), "sample_format is 'pairs'"),
        ("SimPo)\n", "SimPo(None))\n", (), "the class itself"),
        ("beta: float = 2.0", "beta: float", (), "objective_options.beta is missing"),
        ("", "", ["model.objective_options.bata=1"], "Did you mean model.objective_options.beta"),
        ("", "", ["model.objective_options.beta=high"], "beta must be a number"),
        ("", "", ["model.objective=dpo", "model.objective_options.beta=1"], "under model.dpo"),
        ("", "", ["model.data.plugins=null"], "my_simpo is unknown.*model.data.plugins"),
    ],
)
def test_a_mistake_in_an_objective_is_named(old, new, options, message, pair_data):
    Path("simpo.py").write_text(Path("simpo.py").read_text().replace(old, new))
    with pytest.raises(ConfigError, match=message):
        train("run", pair_data, *SIMPO, *options)


def test_a_source_reads_its_files_and_its_edits_count():
    Path("folder").mkdir()
    Path("folder/a.yaml").write_text(yaml.safe_dump([record("Why?", "So."), record("Who?", "Me.")]))
    write_records("folder/b.json", [record("When?", "Now.")])
    check = (
        "data",
        "check",
        "--json",
        *settings("run", "folder", "model.data.plugins=[yaml_source.py]"),
    )
    assert json.loads(nemo_mm(*check).out)["usable"] == 3
    source = Path("yaml_source.py").read_text()
    Path("yaml_source.py").write_text(source.replace("read_bytes())", "read_bytes())[:1]"))
    assert json.loads(nemo_mm(*check).out)["usable"] == 2
    Path("folder/a.yaml").write_text("[")
    assert "folder/a.yaml, record 0: its source raised" in nemo_mm(*check, status=1).err


def test_a_source_may_claim_a_place_that_is_no_file():
    Path("counting.py").write_text("""
import pathlib, nemo_mm

class Counting(nemo_mm.DataSource):
    splits_itself = True

    def claims(self, location):
        return location.startswith("count://")

    def shards(self, path, dataset, split, cache):
        count = int(path[8:]) if split == "train" else 2
        records = [{"question": f"{n} + 1?", "answer": str(n + 1)} for n in range(count)]
        return [nemo_mm.DataShard(split, pathlib.Path(), str(count), lambda: records)]

nemo_mm.register_source("counting", Counting)
""")
    output = nemo_mm(
        "data", "check", "--json", *settings("run", "count://7", "model.data.plugins=[counting.py]")
    )
    assert list(json.loads(output.out)["datasets"].values()) == [7, 2]


def test_an_edit_to_a_module_that_a_plugin_imports_builds_the_index_anew():
    Path("mine.py").write_text("""
import sys
sys.path.append(".")
sys.dont_write_bytecode = True
from helper import keeps

def hook(record):
    return record if keeps(record) else None
""")
    write_records("data.json", [record("Why?", "So.", id=number) for number in range(5)])
    check = (
        "data",
        "check",
        "--json",
        *settings("run", "data.json", "model.data.pre_tokenization_hook=mine.py:hook"),
    )
    for limit in (2, 4):
        Path("helper.py").write_text(f"def keeps(record):\n    return record['id'] < {limit}\n")
        assert json.loads(nemo_mm(*check).out)["usable"] == limit


def test_every_command_imports_the_plugins_first():
    Path("broken.py").write_text("1 / 0")
    for command in ("train", "plan", "doctor", "data check", "data show", "data prepare"):
        output = nemo_mm(*command.split(), "+conf=demo", "model.data.plugins=[broken.py]", status=1)
        assert "cannot import broken.py: ZeroDivisionError" in output.err
