"""Reward functions in one process: the built-in ones, TRL's keywords, failures, and the page."""

import asyncio
import copy
import json
import math
import random
import re
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from nemo_mm.checkpoint.resolve import resolve_model
from nemo_mm.config import load_config
from nemo_mm.config.data_schema import SourceOptions
from nemo_mm.config.grpo_schema import GrpoConfig
from nemo_mm.data.conversation import Conversation, Message
from nemo_mm.data.groups import Group
from nemo_mm.errors import ConfigError, JobError
from nemo_mm.models.processing import build_processor
from nemo_mm.rewards.arguments import TrainerState
from nemo_mm.rewards.calls import call_functions
from nemo_mm.rewards.names import REWARDS, Reward, find_rewards, handed_over
from nemo_mm.rewards.time_limit import TimedRunner
from nemo_mm.training.completions_page import CompletionsPage
from nemo_mm.training.reward_scoring import check_rewards
from tests.support.samples import noise_image

STATE = TrainerState(global_step=3, max_steps=9, epoch=0.5, is_world_process_zero=True)


def group(*texts, ids=None, line=1, **columns):
    return Group(
        place=f"data.jsonl, line {line}",
        conversation=Conversation(prompt=[Message("user", "Well?")], response=[]),
        library=None,
        columns=columns,
        completion_ids=[np.array(one) for one in ids or [[1]] * len(texts)],
        completions=list(texts),
    )


@pytest.fixture
def pictured():
    model = load_config(["+conf=demo"]).model
    library = build_processor(model, resolve_model(model)).library(SourceOptions(), Path.cwd())
    noise_image(0).save("a.png")
    question = [Message("user", "<image>\nWhat is it?")]
    conversation = Conversation(prompt=question, response=[], system="Be brief.", images=["a.png"])
    return replace(group("A cat.", "A dog."), conversation=conversation, library=library)


def scores(function, *groups, seconds=20):
    names = {name for one in groups for name in one.columns}
    with closing(TimedRunner(seconds)) as runner:
        return call_functions([Reward("judge", "", function)], groups, names, STATE, runner)


def values(function, *groups, **options):
    if isinstance(function, str):
        settings = GrpoConfig(reward_funcs=[function], max_completion_length=20)
        function = find_rewards(settings)[0].function
    found = np.concatenate([one.values["judge"] for one in scores(function, *groups, **options)])
    return [None if math.isnan(value) else value for value in found.tolist()]


def test_rewards_of_form_and_length_equal_trls():
    from trl import rewards as trl

    rng = random.Random(0)
    pieces = ["<think>", "<think>", "</think>", "\n", "fog", " "]
    texts = ["".join(rng.choices(pieces, k=rng.randint(0, 5))) for _ in range(300)]
    ids = [rng.choices(range(3), k=rng.randint(1, 24)) for _ in texts]
    for name, theirs in (
        ("think_format", trl.think_format_reward),
        ("length", trl.get_soft_overlong_punishment(20, 4)),
        ("repetition", trl.get_repetition_penalty_reward()),
    ):
        expected = values(theirs, group(*texts, ids=ids))
        assert len(set(expected)) > 1
        assert values(name, group(*texts, ids=ids)) == pytest.approx(expected)


@pytest.mark.slow
def test_mathematical_rewards_equal_trls():
    from trl.rewards import accuracy_rewards as trl

    texts = [r"So \boxed{\frac{1}{2}}", r"\boxed{0.5}", r"\boxed{3}", "0.5", r"$x+x$", ""]
    ids = [[0] * count for count in (1, 7, 13, 20, 25, 2)]
    groups = [group(*texts, ids=ids, solution=one) for one in (r"$\frac{2}{4}$", "3", "$2x$", "no")]
    try:
        expected = values(trl.accuracy_reward, *groups, seconds=120)
        scaled = values(trl.get_cosine_scaled_reward(20), *groups, seconds=120)
    finally:
        trl._grader._process.kill()
        trl._grader._process.wait()
    assert set(expected) == {0, 1, None}
    assert values("math", *groups) == expected
    assert values("cosine", *groups) == pytest.approx(scaled)
    with ThreadPoolExecutor() as threads:
        assert threads.submit(values, "math", *groups).result() == expected


@pytest.mark.parametrize(
    ("name", "columns", "expected"),
    [
        (
            "exact_match",
            {"solution": "Dark red"},
            {" dark  RED.": 1, "red": 0, "dark red or blue": 0, "": 0, r"So \boxed{dark red}": 1}
            | {"<think>blue</think>Dark red": 1, "Well: <answer> dark red </answer>": 1},
        ),
        ("exact_match", {"answer": 0.0}, {"0": 1, "00": 0}),
        ("exact_match", {"solution": None, "answer": ["sofa", "couch"]}, {"Couch": 1, "bed": 0}),
        ("exact_match", {"solution": "<answer>B</answer>"}, {"b": 1}),
        ("exact_match", {"solution": None}, {"None": None}),
        (
            "format",
            {},
            {"<think>a\nb</think>\n<answer>c</answer>\n": 1, "<think>a</think>c": 0}
            | {"<think></think><answer>c</answer><answer>d</answer>": 0}
            | {"<think></think><answer>c</answer> or d": 0},
        ),
        (
            "box_iou",
            {"bbox": [0, 0, 10, 10]},
            {'{"bbox_2d": [0, 0, 10, 10]}': 1, "(5,0),(15,10)": 1 / 3, "[20, 20, 30, 30]": 0}
            | {"[10, 10, 0, 0]": 0, "None.": 0, "[0,0,10,10] [0,0,10,10]": 0.5}
            | {"<think>[1,1,2,2]</think>[0, 0, 10, 5.0]": 0.5},
        ),
        (
            "box_iou",
            {"solution": "[[0, 0, 2, 2], [4, 4, 6, 6]]"},
            {"[4,4,6,6] [0,0,2,1]": 0.75, "[0,0,2,2]": 0.5},
        ),
        ("box_iou", {"bbox": []}, {"None.": 1, "[0,0,2,2]": 0}),
    ],
)
def test_built_in_rewards(name, columns, expected):
    assert values(name, group(*expected, **columns)) == pytest.approx(list(expected.values()))


def test_a_function_gets_trls_keywords(pictured):
    from trl.data_utils import prepare_multimodal_messages

    seen = []

    def judge(completions, log_metric, log_extra, **others):
        seen.append({"completions": completions, **others})
        log_metric("calls", 1)
        log_extra("size", [len(one) for one in completions])
        return [0.0] * len(completions)

    plain = replace(group("Yes.", ids=[[4, 2]], level=7), is_chat=False)
    logged = scores(judge, pictured, group("No."), plain)[0]
    assert (logged.metrics, logged.extras) == ({"calls": [1]}, {"size": ["1", "1"]})
    image, chat, text = seen
    asked = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is it?"}]
    assert image["prompts"] == [prepare_multimodal_messages(asked, image["images"][0])] * 2
    assert image["completions"][1] == [{"role": "assistant", "content": "A dog."}]
    assert chat["prompts"] == [[{"role": "user", "content": "Well?"}]]
    assert (chat["level"], chat["image"], chat["trainer_state"].global_step) == ([None], [None], 3)
    expected = {"prompts": ["Well?"], "completions": ["Yes."], "completion_ids": [[4, 2]]}
    assert {name: text[name] for name in expected} == expected
    assert text["level"] == [7]


@pytest.mark.parametrize(
    "use",
    [
        np.asarray,
        copy.deepcopy,
        Image.Image.copy,
        lambda one: one.convert("L"),
        lambda one: one.size,
        lambda one: one.crop((2, 3, 9, 9)),
        lambda one: one.resize((5, 4)),
        lambda one: one.split()[0],
    ],
)
def test_an_image_is_read_when_it_is_used(pictured, use):
    seen = []
    scores(lambda image: seen.extend(image) or [0, 0], pictured)
    noise_image(1).save("a.png")  # after the call, which has not looked
    assert np.array_equal(use(seen[0]), use(noise_image(1)))


def test_all_kinds_of_callables_and_numbers_serve():
    async def waiting(completions, scale=1, **others):
        await barrier.wait()  # it passes only if both groups are under way together
        return torch.tensor([scale * len(one[0]["content"]) for one in completions])

    class Judge:
        def __call__(self, completions):
            return np.array([len(one[0]["content"]) for one in completions], np.float32)

    def with_alarm(completions, **others):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM) or signal.SIG_DFL)
        return (value for value in [True, None, torch.tensor(2.0)])

    barrier, groups, threads = (
        asyncio.Barrier(2),
        [group("a", "bb"), group("ccc")],
        threading.active_count(),
    )
    assert values(partial(waiting, scale=2), *groups) == [2, 4, 6]
    assert values(Judge(), *groups) == [1, 2, 3]
    assert values(with_alarm, group("a", "b", "c")) == [1, None, 2]
    assert threading.active_count() == threads


def _stubborn():
    with suppress(BaseException):
        time.sleep(30)
    return [0, 0]


async def _failing():
    raise KeyError("late")


LATE = r"did not return within 0.2 s.*reward_timeout_seconds"
FAULTS = {
    "raises": (lambda: 1 / 0, r"raised ZeroDivisionError.*line \d+ of .*test_reward_functions.py"),
    "exits": (sys.exit, "raised SystemExit"),
    "raises later": (_failing, "raised KeyError"),
    "too few": (lambda: [1], r"1 value for 2 completions"),
    "no list": (lambda: 1.0, "returned 1.0. It must return a list"),
    "nothing": (lambda: None, "returned None"),
    "text": (lambda: [0, "1"], "returned '1' for the completion 'b'"),
    "nested": (lambda: [[1], [2]], r"returned \[1\]"),
    "nan": (lambda: [math.nan, 0], "returned nan for the completion 'a'"),
    "infinite": (lambda: np.array([0, -np.inf]), "returned -inf"),
    "sleeps": (lambda: time.sleep(30), LATE),
    "keeps the GIL": (lambda: re.match("(a+)+$", "a" * 60 + "b"), LATE),
    "catches all": (_stubborn, LATE),
    "awaits": (lambda: asyncio.sleep(30), LATE),
}


@pytest.mark.parametrize(("fault", "message"), FAULTS.values(), ids=FAULTS)
def test_a_failure_names_the_function_and_the_record(fault, message):
    groups = [group("a", "b", line=line, is_bad=line == 2) for line in (1, 2, 3)]
    before, seconds = signal.getsignal(signal.SIGVTALRM), 0.2 if message == LATE else 20
    with pytest.raises(JobError, match=f"judge failed on data.jsonl, line 2: .*{message}"):
        scores(lambda is_bad: fault() if is_bad[0] else [0, 0], *groups, seconds=seconds)
    assert signal.getsignal(signal.SIGVTALRM) == before


def test_a_missing_column_is_named():
    with pytest.raises(JobError, match=r"takes the argument soluton.* solution"):
        scores(lambda completions, soluton: [0], group("a", solution="a"))
    with pytest.raises(JobError, match="no column solution or answer"):
        values("exact_match", group("a", truth="a"))
    with pytest.raises(JobError, match=r"line 1: a box must be .*\[5, 5, 2, 2\]"):
        values("box_iou", group("a", bbox=[5, 5, 2, 2]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "reward_funcs is empty"),
        ({"reward_funcs": ["exact_mach"]}, "Did you mean exact_match"),
        ({"reward_funcs": ["math:nothing"]}, "names no function"),
        ({"reward_funcs": ["mine.py"]}, "file.py:function"),
        ({"reward_funcs": ["gone.py:f"]}, "cannot import gone.py"),
        ({"reward_funcs": ["format"], "reward_weights": [1, 2]}, "2 weight"),
        ({"reward_funcs": ["format"], "reward_weights": [0]}, "all 0"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        check_rewards(GrpoConfig(**settings))


def test_functions_are_handed_over_for_one_call():
    with handed_over([partial(values), values, "format", TimedRunner(1).call]) as entries:
        assert entries == ["values", "values_2", "format", "call"]
        assert REWARDS["values_2"] is values
    assert "values" not in REWARDS


class Page(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tags, self.steps, self.text = [], [], ""
        self.feed(Path("completions.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.steps += [int(value) for name, value in attributes if name == "data-step"]

    def handle_data(self, data):
        self.text += data


def test_the_page_keeps_text_as_text_and_each_step_once(pictured):
    markup = '<script>x</script></article>\n<article data-step="9">&amp;</article>\n'
    shown = replace(pictured, completions=[markup, "b"], columns={markup: markup}, place=markup)
    shown.notes[markup] = [markup]
    page = CompletionsPage(Path(), 1, [markup, "length"])
    for step in (1, 2, 3):
        page.add(step, [shown], [[1, math.nan], [0, -1]], [0.7, -0.7])
    with Path("completions.jsonl").open("a") as file:
        file.write('{"step": 1, "cut": ')
    CompletionsPage(Path(), 3, ["a"]).add(3, [group("new")], [[2]], [0])
    lines = list(map(json.loads, Path("completions.jsonl").read_text().splitlines()))
    assert [line["step"] for line in lines] == [1, 1, 2, 2, 3]
    assert (lines[0]["completion"], lines[0]["rewards"]) == (markup, {markup: 1, "length": None})
    page = Page()
    assert (page.steps, page.tags.count("img"), page.text.count(markup)) == ([3, 2, 1], 2, 14)
    assert "script" not in page.tags


def test_the_page_is_bounded():
    page = CompletionsPage(Path(), 1)
    for step in range(1, 61):
        page.add(step, [group("x" * 20_000 + "end")], [1], [0])
    assert Page().steps == list(range(60, 12, -1))
    assert Page().text.count("xend") == 48
    assert Path("completions.html").stat().st_size < 300_000
