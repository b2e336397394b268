"""What a resume refuses, what it names, and what the run's folder then says."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import yaml

from nemo_mm.config import Config, load_config
from nemo_mm.config.typed import all_keys, flatten
from nemo_mm.training import changed_settings
from nemo_mm.utils.files import read_metrics
from tests.support import models
from tests.support.commands import nemo_mm
from tests.support.ranks import LORA, settings
from tests.support.samples import GOLDEN, noise_image

DATA = "data/mixed.json"
KEEP = "exp_manager.checkpoint_callback_params"
RANDOM_PARTS = ("~llm", "~vision_encoder")


def train(*more, steps=1, run="run", data=DATA, status=0):
    options = settings(run, data, f"trainer.max_steps={steps}", "model.global_batch_size=2", *more)
    return " ".join(nemo_mm("train", *options, status=status).err.split())


def files(run="run"):
    found = (path for path in Path(run).rglob("*") if path.is_file())
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in found}


def refused(*more, **options):
    """Returns the message, having checked that the folder is untouched."""
    before = files()
    said = train(*more, status=1, **options)
    assert files() == before and "exp_manager.explicit_log_dir" in said
    return said


@pytest.fixture(autouse=True)
def _data(mixed_data):
    shutil.copytree(mixed_data.parent, "data")


def test_a_key_counts_unless_it_is_marked():
    tables = ("WITHOUT_EFFECT", "LAYOUT", "COMPARED_AS_RESOLVED")
    marked = set().union(*(getattr(changed_settings, name) for name in tables))
    assert marked < set(all_keys(Config))
    for key in dict(flatten(asdict(Config()))).keys() - {"model.objective"}:
        config = section = Config()
        *names, last = key.split(".")
        for name in names:
            section = getattr(section, name)
        setattr(section, last, "other")
        found = list(changed_settings.setting_changes(Config(), config, (), data_is_same=False))
        assert [text.startswith(key) for text in found] == [True] * (key not in marked), key


def test_a_path_in_another_spelling_is_no_change():
    before, now = (
        load_config([f"model.data.data_path={path}", f"model.data.image_folder={folder}"])
        for path, folder in (("a.json", "data"), ("[{path: ./a.json}]", Path("data").resolve()))
    )
    assert not list(changed_settings.setting_changes(before, now, (), data_is_same=False))


def test_every_changed_setting_is_named_and_kept_with_its_step():
    shutil.copytree("data", "pictures")
    changes = {
        "model.data.train_on_prompt": "true",
        "model.optim.weight_decay": 0.1,
        "model.optim.projector_lr": 0.1,
        "model.optim.betas": "[0.8,0.9]",
        "trainer.gradient_clip_val": 2,
        "model.hidden_dropout": 0.1,
        "model.data.image_folder": "pictures",
    }
    train()
    harmless = ("trainer.log_every_n_steps=2", "trainer.precision=32", "model.kv_channels=null")
    said = train(*(f"{key}={value}" for key, value in changes.items()), *harmless, steps=2)
    first, second = read_metrics(Path("run/history.jsonl"))
    named = {text.split()[0] for text in second["changes"]}
    assert named == {*changes, "trainer.max_steps"} and all(key in said for key in named)
    assert (first["from_step"], first["config"]["model"]["hidden_dropout"]) == (1, 0)
    assert second["from_step"] == 2
    assert second["config"] == yaml.safe_load(Path("run/config.yaml").read_text())


def test_a_finished_run_is_not_rewritten_by_other_settings():
    train()
    assert "model.optim.lr was 0.001 and is 0.5" in refused("model.optim.lr=0.5")
    before = files()
    Path("data").rename("moved")
    assert "has reached step 1 already" in train(
        "model.micro_batch_tokens=99", data="moved/mixed.json"
    )
    assert files() == before


@pytest.mark.slow
def test_changed_code_template_media_and_data_are_named():
    Path("helper.py").write_text("WORD = 'a'\n")
    Path("plugin.py").write_text("import sys\nsys.path.insert(0, '.')\nfrom helper import WORD\n")
    chat = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    Path("chat.jinja").write_text(chat)
    options = ("model.data.plugins=[plugin.py]", "model.data.conv_template=chat.jinja")
    train(*options)
    Path("helper.py").write_text("WORD = 'other'\n")
    Path("chat.jinja").write_text(chat.replace(": ", "- "))
    for number in range(12):
        noise_image(99).save(f"data/{number}.png")
    said = refused(*options)
    for words in ("the code of plugin.py", "the text of the template", "media such as"):
        assert words in said
    Path(DATA).write_text(json.dumps(json.loads(Path(DATA).read_text())[::-1]))
    assert f"the data in {DATA} is new or changed" in refused(*options)


@pytest.mark.slow
def test_more_epochs_continue_a_finished_run():
    train("trainer.max_epochs=0.05", steps=-1)
    assert "max_epochs was 0.05 and is 0.1" in train("trainer.max_epochs=0.1", steps=-1)
    assert [line["step"] for line in read_metrics(Path("run/metrics.jsonl"))] == [1, 2]


@pytest.mark.slow
def test_a_record_without_checkpoints_is_not_wiped():
    unsaved = "exp_manager.create_checkpoint_callback=false"
    train(unsaved)
    assert "holds a run" in refused(unsaved, "exp_manager.resume_if_exists=false")
    assert "model.seed was 1234 and is 1" in refused(unsaved, "model.seed=1")


@pytest.mark.slow
def test_a_run_does_not_go_on_in_the_name_of_another_base_run():
    train(run="a"), train("model.seed=1", run="b")
    train("model.restore_from_path=a")
    assert "b/checkpoints/step_00000001 are not" in refused("model.restore_from_path=b", steps=2)
    Path("a").rename("moved")
    assert "restore_from_path" not in train("model.restore_from_path=moved", steps=2)
    shutil.rmtree("moved")
    Path("b").rename("moved")
    assert "have been replaced" in refused("model.restore_from_path=moved", steps=3)
    train("model.seed=1", f"{KEEP}.save_top_k=0", run="moved", steps=2)
    assert "have been replaced" in refused("model.restore_from_path=moved", steps=3)
    shutil.rmtree("moved")
    assert "Finished 3 steps" in train("model.restore_from_path=moved", steps=3)


@pytest.mark.slow
@pytest.mark.parametrize("tuning", [(), LORA], ids=["full", "lora"])
def test_other_pretrained_parts_are_refused_and_moved_ones_are_not(tuning):
    models.save_decoder("llm"), models.save_tower("tower")
    models.save_decoder("other", initializer_range=0.1)
    train(*models.pretrained("llm", "tower"), *tuning)
    said = refused(*models.pretrained("other", "tower"), *tuning, steps=2)
    assert "of the language model from" in said
    Path("llm").rename("moved")
    assert "from_pretrained" not in train(*models.pretrained("moved", "tower"), *tuning, steps=2)
    models.save_tower("tower", seed=5)
    assert "vision tower" in refused(*models.pretrained("moved", "tower"), *tuning, steps=3)


@pytest.mark.slow
def test_a_whole_model_behind_the_same_name_is_compared():
    models.save_llava("a"), shutil.copytree("a", "b")
    with Path("b/model.safetensors").open("r+b") as file:
        file.seek(-4, 2), file.write(b"\0\0\0\0")
    Path("link").symlink_to("a")
    options = (*RANDOM_PARTS, "model.restore_from_path=link")
    train(*options)
    assert "has reached step 1 already" in train(*options)
    Path("link").unlink(), Path("link").symlink_to("b")
    assert "are not those" in refused(*options, steps=2)


@pytest.mark.slow
def test_stored_scores_do_not_hide_another_reference(pair_data):
    train(run="a"), train("model.seed=1", run="b")
    dpo = ("model.objective=dpo", "model.data.valid_size=2")
    train(*dpo, "model.dpo.ref_model=a", data=pair_data)
    said = refused(*dpo, "model.dpo.ref_model=b", data=pair_data, steps=2)
    assert "The reference model is not" in said
    Path("a").rename("moved")
    assert "ref_model" not in train(*dpo, "model.dpo.ref_model=moved", data=pair_data, steps=2)


@pytest.mark.slow
@pytest.mark.parametrize("stored", ["1/megatron_0.21", "3"])
def test_an_older_run_raises_no_false_alarm(stored):
    shutil.copytree(GOLDEN / "formats" / stored, "run")
    for name in ("settings.yaml", "data.json", "0.png"):
        shutil.copy(GOLDEN / "formats/1" / name, name)
    said = nemo_mm("train", "+conf=settings.yaml", "exp_manager.explicit_log_dir=run").err
    assert "resumed from" in said and "Changed since" not in said


@pytest.mark.slow
def test_a_second_stage_outlives_its_first_but_keeps_its_language_model():
    models.save_decoder("llm"), models.save_decoder("other", initializer_range=0.1)
    first = (*models.pretrained("llm"), *LORA, f"{KEEP}.save_top_k=0")
    starts = ("model.mm_cfg.pretrain_mm_mlp_adapter=a", "model.peft.restore_from_path=a")
    train(*first, run="a"), train(*first, *starts)
    assert "language model" in refused(*first, *starts, *models.pretrained("other"), steps=2)
    train(*first, run="a", steps=2)
    assert not Path("a/checkpoints/step_00000001").exists()
    assert "Finished 2 steps" in train(*first, *starts, steps=2)
