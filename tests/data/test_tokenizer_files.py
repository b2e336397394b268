"""A tokenizer's files read alike under every version of transformers."""

import json
from pathlib import Path

import pytest

from nemo_mm.data.text.tokenizer import protected_tokens
from nemo_mm.data.text.tokenizer_files import built_in, from_folder


@pytest.mark.parametrize("named", [None, {}, {"image_token": "<image>"}])
def test_a_listed_token_may_stand_in_a_message_as_version_4_saves_it(named):
    tokenizer = built_in()
    tokenizer.add_tokens(["<image>", "<|box_start|>", "<unlisted>"], special_tokens=True)
    tokenizer.save_pretrained("saved")
    path = Path("saved/tokenizer_config.json")
    settings = json.loads(path.read_text()) | {"additional_special_tokens": ["<|box_start|>"]}
    settings |= {} if named is None else {"extra_special_tokens": named}
    path.write_text(json.dumps(settings))

    read = from_folder(Path("saved"))
    assert read.get_vocab() == tokenizer.get_vocab()
    expected = ["<image>", "<unlisted>", "<|im_end|>", "<|im_start|>"]
    assert protected_tokens(read, markup="", recognised=()) == expected
