"""`generate`, `evaluate` and `score` on several ranks say what one process says."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest

from tests.support import samples
from tests.support.ranks import INTERLEAVED, PP2, SP, TP2, run_ranks, train

SAMPLED = ("--max-new-tokens=6", "--temperature=1")
pytestmark = pytest.mark.slow


def _commands(commands, layout):
    from nemo_mm.cli import main

    outputs = []
    for command in commands:
        with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
            status = main([*command, *layout])
        outputs.append((status, out.getvalue(), err.getvalue()))
    return outputs


def _rounded(output):
    lines = output.splitlines()
    return [pytest.approx(json.loads(x), abs=1e-4) if x[:2] == '{"' else x for x in lines]


def test_ranks_answer_as_one_process_does_and_only_the_first_reports():
    data = samples.write_mixed(Path(), 9)
    pairs = [{"prompt": "?" * n, "chosen": "Yes.", "rejected": "No."} for n in range(1, 9)]
    train("run", data, "trainer.max_steps=1")
    rated = samples.write_records("pairs.json", pairs)
    train("judge", rated, "trainer.max_steps=1", "model.objective=reward")
    asked = [{"prompt": "?" * n, "image": f"{n}.png", "response": "No."} for n in range(1, 6)]
    samples.write_records("asked.jsonl", asked)
    Path("cut.png").write_bytes(Path("0.png").read_bytes()[:200])
    samples.write_records("broken.jsonl", [asked[0], asked[1] | {"image": "cut.png"}])
    commands = [
        ["generate", "run", "--prompt=Why?", "--image=0.png", *SAMPLED],
        ["generate", "run", "--prompts=asked.jsonl", "--batch-size=2", *SAMPLED],
        ["evaluate", "run", f"--data={data}", "--json", "--max-new-tokens=2", "--batch-size=2"],
        ["evaluate", "run", f"--data={data}", "--base", "--metric=anls", "--max-new-tokens=2"],
        ["score", "judge", "--prompts=asked.jsonl", "--batch-size=2"],
        ["generate", "run", "--prompts=broken.jsonl"],
    ]
    (expected,) = run_ranks(1, _commands, commands, ())
    assert [status for status, *_ in expected] == [0, 0, 0, 0, 0, 1]
    for ranks, *layout in ((2, TP2, SP), (4, PP2, INTERLEAVED)):
        first, *others = of_ranks = run_ranks(ranks, _commands, commands, layout)
        for (status, out, _), (wanted_status, wanted, _) in zip(first, expected, strict=True):
            assert status == wanted_status
            found = [json.loads(x) if x[:2] == '{"' else x for x in out.splitlines()]
            assert found == _rounded(wanted)
        assert all(
            one[:2] == (want[0], "")
            for rank in others
            for one, want in zip(rank, expected, strict=True)
        )
        assert "".join(rank[-1][2] for rank in of_ranks).count("cut.png") == 1
