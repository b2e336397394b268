import logging
from dataclasses import asdict
from pathlib import Path

import pytest
import yaml
from omegaconf import OmegaConf

from nemo_mm.config import foreign_keys, load_config
from nemo_mm.config.compose import RECIPES, recipe_names
from nemo_mm.config.schema import Config
from nemo_mm.config.typed import all_keys, flatten, nest
from nemo_mm.errors import ConfigError
from tests.support.samples import golden

NEVA = golden("neva/config_keys.json")


def neva_values(name):
    values = NEVA["neva_config"]["values"] | NEVA[name]["values"]
    return {key: value for key, value in values.items() if key not in NEVA[name].get("absent", ())}


@pytest.mark.parametrize("name", recipe_names())
def test_every_recipe_composes(name):
    """Its own values win over those of its groups, and each reaches its setting."""
    found = dict(flatten(asdict(load_config([f"+conf={name}"]))))
    written = OmegaConf.to_container(OmegaConf.load(RECIPES / f"{name}.yaml"))
    written.pop("defaults", None)
    assert found["exp_manager.name"] == name
    for key, value in flatten(written):
        assert found[key] == value or found[key] == str(value), key


@pytest.mark.parametrize("prefix", ["", "+", "++"])
def test_any_key_can_be_set_with_or_without_a_plus(prefix):
    config = load_config(
        ["+conf=demo", f"{prefix}model.optim.weight_decay=1e-2", f"{prefix}model.seed=3"]
    )
    assert (config.model.optim.weight_decay, config.model.seed) == (0.01, 3)


@pytest.mark.parametrize("prefix", ["", "+", "++"])
@pytest.mark.parametrize(
    ("wrong", "meant"),
    [
        ("model.tensor_model_paralel_size", "model.tensor_model_parallel_size"),
        ("model.data_path", "model.data.data_path"),
        ("trainer.max_step", "trainer.max_steps"),
        ("modle.optim.lr", "model.optim.lr"),
        ("Model.Seed", "model.seed"),
        ("model.data.cutoff_len", "model.encoder_seq_length"),
        ("learning_rate", "model.optim.lr"),
        ("model.data.template", "model.data.conv_template"),
    ],
)
def test_a_wrong_key_is_answered_with_the_right_one(prefix, wrong, meant):
    with pytest.raises(ConfigError, match=f"{wrong}.* {meant}"):
        load_config(["+conf=demo", f"{prefix}{wrong}=1"])


@pytest.mark.parametrize(
    ("override", "words"),
    [
        (
            "model.global_batch_size=0",
            "model.global_batch_size must be a whole number from 1, not 0",
        ),
        ("model.global_batch_size=1.5", "must be a whole number"),
        ("model.optim.lr=nan", "model.optim.lr must be a number above 0"),
        ("model.sequence_parallel=maybe", "must be true or false"),
        ("model.data.image_aspect_ratio=fit", "square or pad or keep"),
        ("model.optim=3", "model.optim is a group of settings"),
        ("model.seed.x=3", "model.seed"),
        ("model.data.split_special_tokens=true", "split_special_tokens=True is refused"),
        ("model.seed=${nowhere}", "nowhere"),
        ("max_steps", "key=value"),
        ("llm=huge", "llm=huge is unknown"),
        ("+conf=demos", "Did you mean demo"),
        ("model.data.data_path=[{path:a.json,imags:x}]", r"data_path\[0\].imags.*images"),
        ("model.data.concat_sampling_probabilities=[1,2]", "one weight for each of the 1"),
    ],
)
def test_a_bad_value_is_named(override, words):
    with pytest.raises(ConfigError, match=words):
        load_config(["+conf=demo", override])


@pytest.mark.parametrize(
    "path", ["my data/é (1).json", "shard-{000..009}.tar", "a=b.json", "2024", "x/*.tar"]
)
def test_paths_need_no_quoting(path):
    assert load_config([f"model.data.image_folder={path}"]).model.data.image_folder == path


@pytest.mark.parametrize(
    "listed", ["a.json,b.json", "a.json, b.json", "[a.json,b.json]", "[a.json,{path:b.json}]"]
)
def test_lists_of_datasets(listed):
    datasets = load_config(
        [f"model.data.data_path={listed}", "model.data.max_samples=3"]
    ).model.data.training_sets()
    assert [(entry.path, entry.max_samples) for entry in datasets] == [("a.json", 3), ("b.json", 3)]


def test_a_share_and_a_count_stay_apart():
    values = [
        load_config([f"trainer.val_check_interval={text}"]).trainer.val_check_interval
        for text in ("1", "1.0")
    ]
    assert [type(value) for value in values] == [int, float]


def test_groups_can_be_replaced():
    model = load_config(["+conf=demo", "llm=smollm2_135m"]).model
    assert (model.mm_cfg.llm.from_pretrained, model.num_layers) == (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        None,
    )


OWN_FILE = """# für uns
defaults: [demo, _self_]
exp_manager:
trainer:
  max_time: 1:01:30:00
model:
  seed: 7
  optim: {lr: 2e-5}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_users_file_extends_a_recipe_however_it_was_saved(encoding, line_end):
    Path("my run.yml").write_bytes(OWN_FILE.replace("\n", line_end).encode(encoding))
    overrides = ["+conf=demo", "model.seed=7", "model.optim.lr=2e-5", "trainer.max_time=1:01:30:00"]
    assert load_config(["+conf=my run.yml"]) == load_config(overrides)


@pytest.mark.parametrize("quote", ["", '"'])
def test_a_users_file_may_have_any_name_and_hydras_quotes(quote):
    path = Path("the lab's runs, [v=2]/own.yaml")
    path.parent.mkdir()
    path.with_name("base.yaml").write_text("model: {seed: 7}")
    path.write_text("defaults: [base]")
    found = load_config([f"+conf={quote}{path}{quote}", f"llm={quote}tiny{quote}"])
    assert found == load_config(["model.seed=7", "llm=tiny"])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"model:\n\tseed: 1\n", "own.yaml is not valid YAML.*line 2"),
        (b"model:\n  seed: 1\n  seed: 2\n", "duplicate key seed"),
        (b"# f\xfcr\nmodel: {}\n", "own.yaml is not UTF-8"),
        (b"", "own.yaml holds no settings"),
        (b"- a\n", "own.yaml holds no settings"),
        (b"defaults: [nothing]\n", "nothing"),
        (b"model:\n  sead: 1\n", "Did you mean model.seed"),
    ],
)
def test_a_bad_file_is_named(content, words):
    Path("own.yaml").write_bytes(content)
    with pytest.raises(ConfigError, match=words):
        load_config(["+conf=own.yaml"])


def test_every_key_of_neva_is_known():
    ours = {*all_keys(Config), *foreign_keys.COPIES}
    keys = {key for name in NEVA for key in neva_values(name)}
    assert [key for key in keys - ours if not foreign_keys.is_ignored(key, None)] == []
    assert not ours & {*foreign_keys.FIXED, *foreign_keys.WITHOUT_EFFECT}


@pytest.mark.parametrize("name", NEVA)
def test_nevas_own_files_compose_with_one_notice(name, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("nemo_mm"), "propagate", True)
    values = neva_values(name)
    Path("neva.yaml").write_text(yaml.safe_dump(nest(values)))
    config = load_config(["+conf=neva.yaml", "++cluster_type=BCP", "model.global_batch_size=64"])
    assert (config.model.global_batch_size, config.trainer.precision) == (64, "bf16")
    assert config.model.optim.lr == float(values["model.optim.lr"])
    assert len(caplog.records) == 1 and "model.megatron_amp_O2" in caplog.text


@pytest.mark.parametrize(
    "text", ["1.10", "2024_01", "007", "1e5", "0x1F", "no", "True", "12:30", "Open at 09:00:00"]
)
def test_text_that_looks_like_a_number_stays_as_typed(text):
    Path("base.yaml").write_text(f"exp_manager:\n  name: {text}\n")
    Path("own.yaml").write_text(
        f"defaults: [base]\nmodel:\n  seed: 0x10\n  data:\n    default_system: {text}\n"
        f"    data_path:\n    - {text}\n    - path: {text}\n      max_samples: 1_000\n"
    )
    typed = [
        f"exp_manager.name={text}",
        "model.seed=16",
        f"model.data.default_system={text}",
        f"model.data.data_path=[{text}, {{path:{text}, max_samples:1_000}}]",
    ]
    for config in map(load_config, (["+conf=own.yaml"], typed)):
        data = config.model.data
        assert config.exp_manager.run_folder.name == data.default_system == text
        assert [(one.path, one.max_samples) for one in data.training_sets()] == [
            (text, None),
            (text, 1000),
        ]
        assert config.model.seed == 16


@pytest.mark.parametrize("text", ["[INST]", "{name:value}", "{}"])
def test_a_prompt_may_look_like_a_list_or_a_group(text):
    assert load_config([f"model.data.default_system={text}"]).model.data.default_system == text


def test_free_form_options_keep_their_types():
    options = "{thinks: false, depth: 2, opens: 10:00:00, extra: {}}"
    Path("own.yaml").write_text(f"model:\n  data:\n    chat_template_kwargs: {options}")
    found = load_config(["+conf=own.yaml"]).model.data.chat_template_kwargs
    assert found == {"thinks": False, "depth": 2, "opens": "10:00:00", "extra": {}}


@pytest.mark.parametrize(
    ("key", "words"),
    [("model.nonsense", "Unknown key model.nonsense"), ("model.seed", "model.seed must be")],
)
def test_an_empty_group_is_judged_like_any_value(key, words):
    Path("own.yaml").write_text(yaml.safe_dump(nest({key: {}})))
    for overrides in ([f"++{key}={{}}"], ["+conf=own.yaml"]):
        with pytest.raises(ConfigError, match=words):
            load_config(overrides)


def test_an_empty_section_sets_nothing():
    empty = [
        f"{key}={{}}" for key in ("model.optim", "model.nsys_profile", "model.objective_options")
    ]
    assert load_config(["+conf=demo", *empty]) == load_config(["+conf=demo"])
