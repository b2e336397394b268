"""What reaches the terminal: whole words, right plurals, and each error once."""

import json
import os
import pty
import random
import subprocess
import sys
import tempfile
import termios
from pathlib import Path

import pytest

from nemo_mm.errors import ConfigError
from nemo_mm.utils import progress
from nemo_mm.utils.console import counted, quoted, reporting_mistakes, shorten, wrapped
from nemo_mm.utils.rank_errors import is_first_to_say, remove_spent_claims

PACKAGE = Path(__file__).parents[2] / "nemo_mm"


def sentences(count):
    draw = random.Random(0)
    for _ in range(count):
        words = ("a", "photo,", "of", "well-known", "/data/train.jsonl", "größer", "don't")
        yield " ".join(draw.choices(words, k=draw.randint(1, 40))), draw.randint(25, 120)


def test_a_text_is_shortened_after_a_word():
    for text, width in sentences(300):
        short = shorten(text, width)
        if len(text) <= width:
            assert short == text
            continue
        kept = short.removesuffix(" ...").split()
        assert len(short) <= width and kept == text.split()[: len(kept)]
        assert len(short) + 1 + len(text.split()[len(kept)]) > width  # no further word fits


def test_a_text_without_spaces_still_shows_its_beginning():
    assert shorten("/data/photos/holiday/one.jpg", 20) == "/data/photos ..."
    assert shorten("a " + "猫" * 100, 50) == "a " + "猫" * 44 + " ..."
    assert quoted("What colour is the shape?", 20) == "'What colour is ...'"
    assert all(len(shorten("one two three", width)) <= width for width in range(14))


def test_counts():
    assert [counted(n, "GPU") for n in (0, 1, 1024)] == ["0 GPUs", "1 GPU", "1,024 GPUs"]
    assert counted(2, "entry", "entries") == "2 entries"


def test_lines_are_broken_between_words_on_a_terminal_only():
    row = "Data       Some records are bad, and `nemo-mm data check` lists all of these for you."
    leader, follower = pty.openpty()
    with os.fdopen(leader), os.fdopen(follower, "w") as terminal, Path("log").open("w") as file:
        assert wrapped(row, file) == wrapped(row, terminal) == row  # it has no size yet
        termios.tcsetwinsize(follower, (24, 48))
        assert wrapped(row, terminal).splitlines() == [
            "Data       Some records are bad, and",
            "           `nemo-mm data check` lists all of",
            "           these for you.",
        ]
        assert wrapped(f"  {'a' * 30} {'b' * 30}", terminal, " \\").endswith(f"a \\\n  {'b' * 30}")
        assert wrapped(repr("word\n" * 12), terminal).splitlines()[1].startswith("word")
        for text, _ in sentences(100):
            lines = wrapped(text, terminal).splitlines()
            assert max(map(len, lines)) <= 48 and " ".join(lines) == text


def mistake():
    raise ConfigError("model.sed is unknown.")


@pytest.mark.parametrize(
    ("changes", "exits", "is_printed"),
    [
        ({}, True, False),
        ({}, False, True),
        ({"GROUP_WORLD_SIZE": "2"}, True, True),
        ({"TORCHELASTIC_MAX_RESTARTS": "1"}, True, True),
    ],
)
def test_an_error_is_left_to_torchrun_only_if_that_will_print_it(
    changes, exits, is_printed, tmp_path, monkeypatch, capsys
):
    (file := tmp_path / "0/error.json").parent.mkdir()
    variables = {"RANK": "0", "GROUP_WORLD_SIZE": "1", "TORCHELASTIC_ERROR_FILE": str(file)}
    variables |= {"TORCHELASTIC_RESTART_COUNT": "0", "TORCHELASTIC_MAX_RESTARTS": "0"}
    for name, value in (variables | changes).items():
        monkeypatch.setenv(name, value)
    assert reporting_mistakes(mistake, exits) == 1
    assert ("model.sed" in capsys.readouterr().err) == is_printed
    assert "Error: model.sed is unknown." in json.loads(file.read_text())["message"]["message"]


def test_the_ranks_files_are_removed_once_their_job_has_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("RANK", "0")
    assert is_first_to_say("Why?")
    remove_spent_claims()
    monkeypatch.setenv("RANK", "1")
    assert not is_first_to_say("Why?")
    (alive,) = tmp_path.glob("nemo_mm_said_*")

    say = "from nemo_mm.utils.rank_errors import is_first_to_say; is_first_to_say('So.')"
    child = os.environ | {"TMPDIR": str(tmp_path), "PYTHONPATH": str(PACKAGE.parent)}
    subprocess.run([sys.executable, "-c", say], env=child, check=True)
    assert len(list(tmp_path.glob("nemo_mm_said_*"))) == 2
    remove_spent_claims()
    assert list(tmp_path.glob("nemo_mm_said_*")) == [alive]


def test_a_download_is_counted_once_and_a_cached_model_shows_nothing(monkeypatch, capsys, caplog):
    monkeypatch.setattr(progress, "_LOG_SECONDS", -1)
    with caplog.at_level("INFO", "nemo_mm"), progress.counting_download("Downloading a") as bar:
        files, arrived, written = bar(total=2), bar(unit="B", total=0), bar(unit="B", total=0)
        files.update(2)
        arrived.set_description("Download complete")
        assert not caplog.messages
        arrived.update(2_500_000)
        written.update(3_000_000)
    counts = [message.partition(",")[0] for message in caplog.messages]
    assert counts == ["Downloading a: 2 megabytes", "Downloading a: 3 megabytes"]
    assert capsys.readouterr().err == ""
