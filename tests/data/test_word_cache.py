"""Tokenising word by word gives the ids of one call on the whole text."""

import json
import random

import pytest
from tokenizers import Tokenizer

from nemo_mm.data.text import word_cache
from nemo_mm.data.text.word_cache import WordCache, encode_whole
from tests.support import text

BITS = [
    *("the", "The", "re", "'s", "'ll", "1", "2345", "...", "(", "\u7ea2", "\U0001f7e5", "e\u0301"),
    *(" ", " ", " ", " ", "  ", "\n", "\r\n", "\t", "\xa0", "\u3000", "\u2581", "\x1c", "\x85"),
    *("</s>", "<|im_end|>", "<|eot_id|>", "x" * 70),
]


def opened(name, change=lambda state: None):
    state = json.loads(text.pretrained(name).backend_tokenizer.to_str()) | {"post_processor": None}
    change(state)
    backend = Tokenizer.from_str(json.dumps(state))
    return backend, WordCache.fitting(backend, state)


@pytest.mark.parametrize("name", ["builtin", "mistral_v1", "llama3"])
def test_ids_and_bounds_equal_one_call(name, monkeypatch):
    monkeypatch.setattr(word_cache, "_MOST_WORDS", 500)
    (backend, cache), rng = opened(name), random.Random(0)
    for _ in range(1500):
        whole = "".join(rng.choices(BITS, k=rng.randint(0, 20)))
        offsets = range(len(whole) + 1)
        assert cache.encode(whole, offsets) == encode_whole(backend, whole, offsets)
    assert len(cache._ids) < 550 and max(map(len, cache._ids)) <= 64


@pytest.mark.parametrize(
    "change",
    [
        lambda state: state["model"]["vocab"].update({"of\u0120the": 999}),
        lambda state: state["added_tokens"][0].update(rstrip=True),
        lambda state: state["added_tokens"][0].update(content="<a b>"),
        lambda state: state.update(normalizer={"type": "Prepend", "prepend": "_"}),
        lambda state: state["model"].update(dropout=0.1),
    ],
)
def test_a_tokenizer_that_joins_words_gets_no_cache(change):
    assert opened("builtin", change)[1] is None
