"""`generate --prompts` reads what training reads, and loses no answer to a bad record."""

import io
import json
import tarfile
from pathlib import Path

import pytest

from nemo_mm.utils.files import read_metrics
from tests.support import samples
from tests.support.commands import nemo_mm
from tests.support.ranks import run_alone, train

ASKED = "What is the shape?"
SAMPLED = ("--max-new-tokens=8", "--temperature=0.05")
PARTS = [{"type": "image", "image": "0.png"}, {"type": "text", "text": ASKED}]


@pytest.fixture(scope="module")
def run(tmp_path_factory, mixed_data):
    folder = tmp_path_factory.mktemp("prompts") / "run"
    train(folder, mixed_data, "trainer.max_steps=1", "model.init_method_std=0.5")
    return folder


@pytest.fixture(autouse=True)
def _images():
    for number in range(2):
        samples.noise_image(number).save(f"{number}.png")


def answers(run, path, *more, status=0):
    output = nemo_mm("generate", run, f"--prompts={path}", *SAMPLED, *more, status=status)
    return [json.loads(line) for line in output.out.splitlines()], output.err


def test_each_format_asks_what_the_plain_record_asks(run):
    user, answer = {"role": "user", "content": f"<image>\n{ASKED}"}, "A ring."
    said = {"role": "assistant", "content": answer}
    same = [
        {"text": ASKED, "image": "0.png"},
        {"instruction": ASKED, "output": answer, "images": ["0.png"]},
        {"question": ASKED, "response": answer, "image": "0.png"},
        samples.record(f"<image>\n{ASKED}", image="0.png"),
        samples.record(f"<image>\n{ASKED}", answer, image="0.png"),
        {"messages": [user], "images": ["0.png"]},
        {"messages": [{"role": "user", "content": PARTS}, said]},
        {"prompt": [user], "solution": "ring", "image": "0.png"},
        {"chosen": [user, said], "rejected": [user, said | {"content": "No."}], "image": "0.png"},
        {"prompt": [user], "completion": [said], "label": False, "image": "0.png"},
    ]
    follow_up = [
        samples.record(f"<image>\n{ASKED}", answer, "Why?", *last, image="0.png")
        for last in ((), ("So.",))
    ]
    listed = [
        {"question": ASKED, "choices": ["ring", "box"], "image": "0.png"},
        {"prompt": f"{ASKED}\nA. ring\nB. box", "image": "0.png"},
    ]
    records = [*same, *follow_up, *listed, {"prompt": ASKED, "image": "1.png"}]
    lines, _ = answers(run, samples.write_records("q.jsonl", records))
    alone = nemo_mm("generate", run, f"--prompt={ASKED}", "--image=0.png", *SAMPLED).out
    *firsts, later, later_too, option, option_too, other = (line["response"] for line in lines)
    assert firsts == [alone.removesuffix("\n")] * len(same)
    assert (later, option) == (later_too, option_too) and len(
        {firsts[0], later, option, other}
    ) == 4
    assert lines[2]["expected"] == answer


def test_bad_records_are_named_and_the_others_answered(run):
    Path("cut.png").write_bytes(Path("0.png").read_bytes()[:200])
    good = json.dumps({"prompt": ASKED, "image": "0.png"})
    bad = [
        good.replace("0.png", "gone.png"),
        good.replace("0.png", "cut.png"),
        "{",
        "3",
        '{"id": 1}',
    ]
    bad.append(json.dumps({"question": ASKED, "choices": ["a", "b"], "image": "gone.png"}))
    Path("q.jsonl").write_text("\n".join([good, *bad, good]))
    said = nemo_mm("generate", run, "--prompts=q.jsonl", "--output=a.jsonl", *SAMPLED, status=1).err
    first, *failed, last = read_metrics(Path("a.jsonl"))
    assert first == last and first["response"] and "6 of 8 records could not be answered" in said
    for number, line in enumerate(failed, 2):
        assert line["response"] is None and line["error"].startswith(f"q.jsonl, line {number}: ")
        assert line["error"] in said


@pytest.mark.slow
def test_tables_shards_and_named_columns(run):
    ((plain,), _) = answers(
        run, samples.write_records("q.json", [{"prompt": ASKED, "image": "0.png"}])
    )
    Path("photos").mkdir()
    Path("0.png").rename("photos/0.png")
    Path("q.csv").write_text(f"\ufeffFoto;Frage\r\n0.png;{ASKED}\r\n")
    named = ("model.data.images=Foto", "model.data.prompt=Frage", "model.data.image_folder=photos")
    assert answers(run, "q.csv", *named)[0][0]["response"] == plain["response"]
    # A run's names for its columns do not keep it from reading the usual ones.
    assert answers(run, "q.json", *named[:2], "--media-folder=photos")[0] == [plain]
    with tarfile.open("shard.tar", "w") as tar:
        for key, caption in (("a", b"A ring."), ("b", b"Something else.")):
            tar.add("photos/0.png", f"{key}.png")
            member = tarfile.TarInfo(f"{key}.txt")
            member.size = len(caption)
            tar.addfile(member, io.BytesIO(caption))
    one, other = answers(run, "shard.tar")[0]
    assert one["response"] == other["response"]  # so the caption is no part of the prompt


def _lines_on_disk_as_each_record_is_read(run):
    from nemo_mm.cli import main

    Path("spy.py").write_text(
        "from pathlib import Path\n"
        "def hook(record):\n"
        "    with Path('seen').open('a') as seen:\n"
        "        print(len(Path('a.jsonl').read_text().splitlines()), file=seen)\n"
        "    return record\n"
    )
    arguments = ["--prompts=q.jsonl", "--output=a.jsonl", "--batch-size=2", "--max-new-tokens=1"]
    assert (
        main(["generate", str(run), *arguments, "model.data.pre_tokenization_hook=spy.py:hook"])
        == 0
    )
    return list(map(int, Path("seen").read_text().split()))


@pytest.mark.slow
def test_answers_are_written_as_they_come(run):
    samples.write_records("q.jsonl", [samples.record(ASKED, "A ring.")] * 6)
    Path("a.jsonl").touch()
    assert run_alone(_lines_on_disk_as_each_record_is_read, run) == [0, 0, 2, 2, 4, 4]
    nemo_mm("generate", run, "--prompts=q.jsonl", "--output=q.jsonl", "--max-new-tokens=1")
    assert Path("q.jsonl").read_text() == Path("a.jsonl").read_text()
