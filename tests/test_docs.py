"""The manual's commands and examples run, its links lead somewhere, and its tables are current."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

from nemo_mm.config import load_config
from tests.support.commands import ROOT, nemo_mm
from tests.support.ranks import run_alone
from tests.support.samples import noise_image, record, write_records, write_video

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SHORT = {
    "train": ["trainer.max_steps=2", "trainer.limit_val_batches=1"],
    "generate": ["--max-new-tokens=3"],
    "evaluate": ["--max-new-tokens=1"],
}


def blocks(page, language):
    return re.findall(f"(?ms)^```{language}\\n(.*?)^```", page.read_text())


def commands(page, language):
    lines = "".join(blocks(page, language)).replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def with_blocks(*languages):
    pages = [page for page in PAGES if any(blocks(page, language) for language in languages)]
    return pytest.mark.parametrize("page", pages, ids=[page.name for page in pages])


@pytest.fixture(autouse=True)
def _users_files():
    Path("images").mkdir()
    noise_image(0).save("images/0.jpg")
    write_video("clip.mp4", [noise_image(number, 32, 32) for number in range(5)])
    for page in PAGES:  # a block that begins with a file's name is that file
        for block in blocks(page, "python"):
            if name := re.match(r"# (\w+\.py)\n", block):
                Path(name[1]).write_text(block)
    write_records("data.json", [record("<image>\nWhat is it?", "A cat.", image="0.jpg")] * 20)


@pytest.mark.slow
@with_blocks("bash")
def test_commands_run(page):
    """In their order, with runs and answers cut short."""
    for program, command, *arguments in commands(page, "bash"):
        assert program == "nemo-mm"
        nemo_mm(command, *arguments, *SHORT.get(command, ()))


@pytest.mark.slow
@with_blocks("python")
def test_examples_run(page):
    assert run_alone(exec, "\n".join(blocks(page, "python")), {"__name__": "__main__"}) is None


@with_blocks("sh", "yaml")
def test_settings_for_clusters_compose(page):
    Path("my_neva_config.yaml").write_text("model: {mcore_gpt: true}")
    for words in commands(page, "sh"):
        assert all((ROOT / word).exists() for word in words if word.startswith("scripts/"))
        if settings := [
            word for word in words if re.match(r"\+|(model|trainer|exp_manager)\.", word)
        ]:
            assert (
                load_config(settings) != load_config([]) or "+conf=my_neva_config.yaml" in settings
            )
    for text in blocks(page, "yaml"):
        Path("own.yaml").write_text(text)
        assert load_config(["+conf=own.yaml"]).model.data.data_path


@pytest.mark.parametrize("page", PAGES, ids=[page.name for page in PAGES])
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        titles = re.findall("(?m)^#+ (.*)", target.read_text()) if anchor else [""]
        assert anchor in [
            re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles
        ]


def test_the_configuration_page_is_current():
    script = runpy.run_path(ROOT / "scripts/write_configuration_page.py")
    assert script["PAGE"].read_text() == script["page"](), "run scripts/write_configuration_page.py"
