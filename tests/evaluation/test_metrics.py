"""The built-in metrics, against their reference implementations and their published rules."""

import random

import pytest

from nemo_mm.errors import DataError
from nemo_mm.evaluation.metrics import BUILT_IN, Truth

QUESTION = "Which one?\nA. red\nB. dark red\nC. A cat\nD. 12"
RECEIPT = '{"shop": "Park Deli", "total": "12.50", "items": [1, 2]}'


def score(name, answer, expected="", listed=(), question="", box=None):
    return BUILT_IN[name](answer, Truth(question, expected, list(listed), box))


def sentences(seed, count):
    rng, words = random.Random(seed), ["The", "cat", "cats", "sat,", "on", "a", "MAT.", "12", "x-y"]
    return [" ".join(rng.choices(words, k=rng.randint(1, 7))) for _ in range(count)]


def test_rouge_l_is_that_of_rouge_score():
    from rouge_score.rouge_scorer import RougeScorer

    theirs = RougeScorer(["rougeL"])
    for seed in range(200):
        answer, *listed = sentences(seed, 2 + seed % 3)
        expected = theirs.score_multi(listed, answer)["rougeL"].fmeasure
        assert score("rouge_l", answer, listed=listed) == pytest.approx(expected)


def test_anls_is_that_of_the_anls_package():
    from anls import anls_score

    found = []
    for seed in range(200):
        answer, *listed = sentences(seed, 2 + seed % 3)
        found.append(score("anls", answer, listed=listed))
        assert found[-1] == pytest.approx(anls_score(prediction=answer, gold_labels=listed))
    assert 0 in found and any(0.5 < value < 1 for value in found)


@pytest.mark.parametrize(("agreeing", "expected"), [(0, 0), (1, 0.3), (2, 0.6), (3, 0.9), (4, 1)])
def test_vqa_accuracy_has_the_values_of_the_challenge(agreeing, expected):
    people = ["2 dogs"] * agreeing + ["none"] * (10 - agreeing)
    assert score("vqa_accuracy", "The two dogs!", "none", people) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "answer", "expected", "value"),
    [
        ("exact_match", "Red", "red", 0),
        ("exact_match", "red", " red\n", 1),
        ("relaxed_match", "<think>blue</think> <answer>RED.</answer>", "red", 1),
        ("relaxed_match", "104.9", "100", 1),
        ("relaxed_match", "105.1", "100", 0),
        ("relaxed_match", "$1,200", "1200", 1),
        ("relaxed_match", "25%", "0.25", 1),
        ("relaxed_match", "25%", "25", 1),
        ("relaxed_match", "0.01", "0", 0),
        ("relaxed_match", "", "0", 0),
        ("multiple_choice", "b", "B", 1),
        ("multiple_choice", "(B) dark red", "dark red", 1),
        ("multiple_choice", "**B**", "B. dark red", 1),
        ("multiple_choice", "Not A. So the answer is B.", "B", 1),
        ("multiple_choice", "Dark red.", "B", 1),
        ("multiple_choice", "A cat is there", "A", 0),
        ("multiple_choice", "A cat is there", "C", 1),
        ("multiple_choice", "red or 12", "A", 0),
        ("multiple_choice", "12", "D", 1),
        ("vqa_accuracy", "Dont know", "don't know", 1),
        ("vqa_accuracy", "1,000.5", "1000.5", 1),
        ("anls", "ab", "ac", 0),
        ("rouge_l", "一只黑猫", "一只白猫", 0.75),
        ("rouge_l", "काली बिल्ली", "सफ़ेद बिल्ली", 0.5),
        ("box_iou", "It is at [0, 0, 10, 10].", "(0,0),(10,20)", 0.5),
        ("box_iou", "nowhere", "[0, 0, 1, 1]", 0),
        ("json_match", '```json\n{"total": 12.5, "shop": "PARK  deli"}\n```', RECEIPT, 0.5),
        ("json_match", RECEIPT[:-1] + ', "tax": 1}', RECEIPT, 0.8),
        ("json_match", RECEIPT[:-1], RECEIPT, 0),
        ("json_match", '{"code": 7}', '{"code": "007"}', 0),
        ("json_match", "[" * 100_000, "[]", 0),
    ],
    ids=lambda value: str(value)[:30],
)
def test_values(name, answer, expected, value):
    assert score(name, answer, expected, question=QUESTION) == pytest.approx(value)


def test_a_list_beside_one_answer_may_be_options_and_so_is_no_match():
    assert score("exact_match", "dog", "cat", ["cat", "dog"]) == 0
    assert score("exact_match", "dog", "", ["cat", "dog"]) == 1


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_record_without_an_answer_is_not_judged(name):
    assert score(name, "red") is None


@pytest.mark.parametrize("name", ["multiple_choice", "box_iou", "json_match"])
def test_an_expected_answer_of_another_kind_is_refused(name):
    with pytest.raises(DataError, match="green"):
        score(name, "A", "green", question=QUESTION)
