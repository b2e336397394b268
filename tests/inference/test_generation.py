"""Generation with the cache, in batches, against transformers."""

import json

from tests.support import models
from tests.support.commands import nemo_mm
from tests.support.samples import write_records

PROMPTS = ["Why?", "What is the colour of the shape on the left side?", "é"]


def answers(*options):
    path = write_records("q.jsonl", [{"prompt": prompt} for prompt in PROMPTS])
    output = nemo_mm("generate", "llm", "--prompts", path, "--max-new-tokens=12", *options).out
    return [json.loads(line)["response"] for line in output.splitlines()]


def test_greedy_answers_equal_those_of_transformers_and_stop_where_asked():
    decoder = models.save_decoder(
        "llm", "mistral", sliding_window=9, vocab_size=len(models.built_in())
    )
    tokenizer = models.built_in()
    expected = []
    for prompt in PROMPTS:
        ids = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        new = decoder.generate(**ids, max_new_tokens=12, eos_token_id=tokenizer.eos_token_id)[
            0, ids.input_ids.shape[1] :
        ]
        expected.append(tokenizer.decode(new).removesuffix(tokenizer.eos_token).strip())
    assert answers() == expected
    stop = expected[0][3:5]
    assert answers(f"--stop={stop}", "--batch-size=1")[0] == expected[0].partition(stop)[0].rstrip()


def test_sampled_answers_depend_on_the_seed_alone():
    models.save_decoder("llm")
    first = answers("--temperature=1")
    assert (
        first
        == answers("--temperature=1", "--batch-size=2")
        != answers("--temperature=1", "--seed=1")
    )
