# SPDX-License-Identifier: Apache-2.0
"""A check of `logprobs_mode` that any server can be put through."""

import math

import pytest

from tests.support.answers import FLOAT_NOISE, ask

_TOP_K, _TEMPERATURE = 3, 0.5


def top_logprobs(response):
    positions = response["choices"][0]["logprobs"]["content"]
    return [{t["token"]: t["logprob"] for t in p["top_logprobs"]} for p in positions]


def check_mixed_modes(server):
    """Processed logprobs are the raw ones, cut, tempered and normalised, whether a
    token is drawn by stock vLLM, drawn by the contract or enforced."""
    request = ask("Hi", logprobs=True, top_logprobs=5, max_tokens=3, ignore_eos=True)
    request |= {"top_k": _TOP_K, "temperature": _TEMPERATURE, "return_token_ids": True}
    request |= {"return_tokens_as_token_ids": True}
    stock = request | {"inference_id": None}
    tokens = server.chat(stock)["choices"][0]["token_ids"]
    enforced = {"enforced_tokens": {"tokens": [{"token": token} for token in tokens]}}
    batch = [
        each | {"logprobs_mode": mode}
        for each in (stock, request, stock | enforced, request | enforced)
        for mode in ("raw_logprobs", "processed_logprobs")
    ]
    lists = list(map(top_logprobs, server.chat_all(batch)))
    for raws, processeds in zip(lists[::2], lists[1::2], strict=True):
        for raw, processed in zip(raws, processeds, strict=True):
            kept = sorted(raw, key=raw.get)[-_TOP_K:]
            total = math.log(sum(math.exp(raw[t] / _TEMPERATURE) for t in kept))
            expected = {t: raw[t] / _TEMPERATURE - total for t in kept}
            finite = {t: value for t, value in processed.items() if value > -9999}
            assert finite == pytest.approx(expected, abs=4 * FLOAT_NOISE)
    for decoded, prefilled in zip(
        lists[0] + lists[1], lists[4] + lists[5], strict=True
    ):
        assert prefilled == pytest.approx(decoded, abs=4 * FLOAT_NOISE)
