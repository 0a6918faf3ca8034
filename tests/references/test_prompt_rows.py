# SPDX-License-Identifier: Apache-2.0
"""Replies that lose the rows of their prompt, however they are cut into chunks."""

import asyncio
import json

import pytest

from vllm_verify.references.served.prompt_rows import without_prompt_rows

TOKENS = [*range(100, 112)]
TEXTS = '"prompt_logprobs":[', "}},{", "],", "猫\\", '"'
ROWS = [None] + [
    {str(token): {"logprob": -1.5, "decoded_token": TEXTS[token % 5]}, "7": {}}
    for token in TOKENS[1:]
]


def filtered(content, size):
    async def chunks():
        for start in range(0, len(content), size):
            yield content[start : start + size]

    async def read():
        return b"".join([c async for c in without_prompt_rows(TOKENS, 4, chunks())])

    return asyncio.run(read())


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("size", [1, 7, 300, 10**6])
def test_only_the_early_rows_of_a_long_array_change(size, indent):
    def reply(rows):
        short = {"text": TEXTS[0], "prompt_logprobs": ROWS[:4], "top_logprobs": []}
        return {"choices": [short, {"prompt_logprobs": rows}, short], "model": "é"}

    rows = [*ROWS[:3], {"7": {}}, {"token_id": 104, "top_logprobs": [1]}, *ROWS[5:]]
    emptied = [None, {"101": 0}, {"102": 0}, {}, {"token_id": 104}]
    emptied += [{"105": 0}, {"106": 0}, {"107": 0}]
    content = json.dumps(reply(rows), indent=indent, ensure_ascii=False).encode()
    assert json.loads(filtered(content, size)) == reply(emptied + ROWS[8:])


@pytest.mark.parametrize(
    "content",
    [b"<html>\xff", b'{"content":[{},{"a":', b'{"content":[{},?' + b"x" * 2**21],
    ids=["a page", "cut short", "broken"],
)
def test_what_is_not_json_passes_as_it_is(content):
    assert filtered(content, 2**16) == content
