import os
import sys
import zipfile
from pathlib import Path

import pytest

from nemo_mm.config.compose import RECIPES
from tests.support.commands import ROOT, run


@pytest.mark.slow
def test_the_wheel_carries_the_recipes_and_trains_from_an_empty_folder(tmp_path):
    built = run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT
    )
    assert built.status == 0, built.err
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall("site")
    shipped = Path("site/nemo_mm/conf")
    assert {p.relative_to(shipped) for p in shipped.rglob("*.yaml")} == {
        p.relative_to(RECIPES) for p in RECIPES.rglob("*.yaml")
    }
    script = "import sys, nemo_mm.cli; print(nemo_mm.__file__); sys.exit(nemo_mm.cli.main())"
    command = [sys.executable, "-c", script, "train", "+conf=demo", "trainer.max_steps=2"]
    output = run(command, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
    assert output.status == 0, output.err
    assert output.out.startswith(str(tmp_path / "site"))
