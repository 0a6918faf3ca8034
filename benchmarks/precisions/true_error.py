# SPDX-License-Identifier: Apache-2.0
"""A provider's error, from its own logprobs, with none of the judge's code."""

from collections.abc import Iterator

from benchmarks.precisions.engines import SOLD
from benchmarks.precisions.prompts import prompts
from tests.support.servers import Json, Server

_NUM_ANSWERS, _LENGTH, _NUM_LISTED = 24, 40, 20


def gap_errors(provider: Server, reference: Server) -> Iterator[float]:
    """In the gap between the reference's two likeliest logits, at each position."""
    requests: list[Json] = [
        {"model": SOLD, "messages": [{"role": "user", "content": prompt}]}
        | {"temperature": 0.7, "seed": seed, "max_tokens": _LENGTH}
        | {"logprobs": True, "top_logprobs": _NUM_LISTED}
        | {"return_tokens_as_token_ids": True}
        for seed, prompt in enumerate(prompts()[-_NUM_ANSWERS:])
    ]
    for request, answer in zip(requests, provider.chat_all(requests), strict=True):
        positions = answer["choices"][0]["logprobs"]["content"]
        tokens = [_id(position) for position in positions]
        rows = prefill(reference, request["messages"], tokens, 2)
        for position, row in zip(positions, rows, strict=True):
            listed = {_id(each): each["logprob"] for each in position["top_logprobs"]}
            first, second = sorted(row, key=row.__getitem__, reverse=True)[:2]
            # Far enough down to be unlisted is rare, and leaving it out errs low.
            if first in listed and second in listed:
                yield listed[first] - listed[second] - (row[first] - row[second])


def prefill(
    server: Server, messages: list[Json], tokens: list[int], count: int
) -> list[dict[int, float]]:
    """vLLM's logprobs of each token of an answer, and of the likeliest in its place."""
    prompt = server.post("/tokenize", {"messages": messages}).json()["tokens"]
    request = {"prompt": prompt + tokens, "max_tokens": 1, "prompt_logprobs": count}
    (choice,) = server.post("/v1/completions", request).json()["choices"]
    return [
        {int(token): entry["logprob"] for token, entry in row.items()}
        for row in choice["prompt_logprobs"][len(prompt) :]
    ]


def _id(entry: Json) -> int:
    """llama.cpp has a field for it, and vLLM writes it in place of the text."""
    return int(entry["id"] if "id" in entry else entry["token"].split(":")[1])
