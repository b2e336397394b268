"""The tables of docs/switching.md name real settings, and agree with the error messages."""

import re

import pytest

from nemo_mm.cli import main
from nemo_mm.config import Config, foreign_keys, load_config
from nemo_mm.config.typed import all_keys
from nemo_mm.errors import ConfigError
from tests.support.commands import ROOT

PAGE = (ROOT / "docs/switching.md").read_text()
SETTING = re.compile(r"\b(?:model|trainer|exp_manager)\.[\w.]*\w")


def rows():
    """Yield the other tools' options and ours, for each row of a table with a column `nemo_mm`."""
    for table in re.findall(r"(?m)(?:^\|.*\n)+", PAGE):
        header, _, *lines = (line.split("|") for line in table.splitlines())
        if " nemo_mm " in header:
            at = header.index(" nemo_mm ")
            for cells in lines:
                theirs = re.findall("`(.*?)`", "".join(cells[:at]))
                yield sorted(set(theirs)), re.findall("`(.*?)`", cells[at])


def test_every_setting_that_is_recommended_exists():
    keys = set(all_keys(Config))
    sections = {key.rpartition(".")[0] for key in keys}
    named = SETTING.findall(" ".join([PAGE, *foreign_keys.RENAMED.values()]))
    assert named and set(named) - keys - sections == set()


def test_an_option_of_another_tool_is_answered_as_the_page_answers_it():
    cases = [(option, ours) for theirs, ours in rows() for option in theirs]
    assert len(cases) > 100
    for option, ours in cases:
        with pytest.raises(ConfigError) as as_setting:
            load_config([f"{option}=value"])
        for answer in (str(as_setting.value), foreign_keys.setting_for_option(option)):
            assert any(key in answer for key in ours), (option, answer)


def test_keys_that_were_accepted_in_a_section_stay_accepted_there():
    assert load_config(["model.dpo.padding_free=true"]) == load_config([])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("train --lora_rank 8", "Here it is model.peft.lora_tuning.adapter_dim."),
        ("train --learning-rate=1e-4", "Here it is model.optim.lr."),
        ("evaluate run --max_new_tokens 8", "Did you mean --max-new-tokens?"),
        ("train --nonsense", "unknown option --nonsense\n"),
    ],
)
def test_an_option_with_dashes_is_answered_too(arguments, words, capsys):
    with pytest.raises(SystemExit):
        main(arguments.split())
    assert words in capsys.readouterr().err
