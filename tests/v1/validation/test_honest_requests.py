# SPDX-License-Identifier: Apache-2.0
"""Everything that shapes logits or text ends `honest`, on the real engine."""

import json
import uuid

import pytest
from transformers import AutoTokenizer

from tests.support.answers import (
    CALL,
    EOS,
    FORCED_TOOL_USE,
    SCHEMA,
    THINK,
    TOOL_USE,
    artifact_of,
    ask,
    check_honest,
    message_of,
    tokens_of,
    usage_of,
)
from tests.support.servers import SMALL_MODEL

UNFINISHED = [
    {"role": "user", "content": "Name a colour."},
    {"role": "assistant", "content": "My favourite is"},
]

SHAPING = {
    "no filter": {},
    "top_p": {"top_p": 0.8},
    "min_p": {"min_p": 0.1},
    "large top_k": {"top_k": 500, "temperature": 2},
    "top_k above the vocabulary": {"top_k": 10**6},
    "top_k 1": {"top_k": 1},
    "numbers as strings": {"temperature": "0.7", "top_k": "5"},
    "penalties": {"repetition_penalty": 1.3, "frequency_penalty": 1},
    "logit_bias": {"logit_bias": {"260": 5, "1653": -100}},
    "allowed ids": {"allowed_token_ids": [260, 335, 1653], "top_k": 20},
    "one allowed id": {"allowed_token_ids": [260]},
    "bad words": {"bad_words": ["Once upon", "fox", "the"], "temperature": 0.2},
    "min_tokens": {"min_tokens": 6, "logit_bias": {str(EOS): 100}},
    "stop ids": {"stop_token_ids": [260], "logit_bias": {"260": 100}},
    "ignore_eos": {"ignore_eos": True, "logit_bias": {str(EOS): 100}},
    "special tokens kept": {"skip_special_tokens": False, "logit_bias": {"1": 100}},
    "repetition detection": {
        "allowed_token_ids": [260],
        "repetition_detection": {"max_pattern_size": 1, "min_count": 4},
    },
    "json schema": {"structured_outputs": {"json": SCHEMA}, "max_tokens": 24},
    "choice": {"structured_outputs": {"choice": ["cat", "dog"]}, "min_tokens": 5},
    "truncated prompt": {"truncate_prompt_tokens": 10},
    "continue_final_message": {
        "messages": UNFINISHED,
        "continue_final_message": True,
        "add_generation_prompt": False,
        "echo": True,
    },
}


def both_ways(server, request):
    """The unstreamed response, after checking that a stream has the same tokens."""
    whole, chunks = check_honest(server, [request, {**request, "stream": True}])
    assert tokens_of(whole) == tokens_of(chunks)
    assert artifact_of(whole).keys() == artifact_of(chunks).keys()
    return whole, chunks


@pytest.fixture(scope="module")
def shaped(server):
    requests = [ask(**fields) for fields in SHAPING.values()]
    requests += [{**request, "stream": True} for request in requests]
    answered = list(zip(requests, server.chat_all(requests), strict=True))
    return {name: answered[i :: len(SHAPING)] for i, name in enumerate(SHAPING)}


@pytest.mark.parametrize("name", SHAPING)
def test_shaping(server, shaped, name):
    check_honest(server, *zip(*shaped[name], strict=True))


def test_shaping_took_effect(shaped):
    whole = {name: pairs[0][1] for name, pairs in shaped.items()}
    assert tokens_of(whole["min_tokens"]).index(EOS) == 6
    assert tokens_of(whole["stop ids"]) == [260]
    assert set(tokens_of(whole["allowed ids"])) <= {260, 335, 1653}
    assert whole["repetition detection"]["choices"][0]["finish_reason"] == "repetition"
    assert json.loads(message_of(whole["json schema"])["content"])["city"]
    assert message_of(whole["continue_final_message"])["content"].startswith("My fav")


def test_a_short_answer_stays_short(server):
    request = ask("Is water wet? Say yes or no.", max_tokens=200, top_k=5)
    request["logit_bias"] = {str(EOS): 8}
    (response,) = check_honest(server, [request])
    assert response["choices"][0]["finish_reason"] == "stop"
    assert len(tokens_of(response)) < 20


@pytest.mark.parametrize("include", [False, True])
def test_a_stop_string_inside_a_token(server, include):
    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    words = [tokenizer.decode(token) for token in tokens_of(server.chat(ask()))]
    stop = max(words[2:], key=len)[2:-1]
    whole, _ = both_ways(server, ask(stop=[stop], include_stop_str_in_output=include))
    assert whole["choices"][0]["stop_reason"] == stop
    assert message_of(whole)["content"].endswith(stop) == include


def test_ids_that_decode_alike_are_both_listed(tiny_server):
    fragments = AutoTokenizer.from_pretrained(SMALL_MODEL).encode("🦊")
    assert len(set(fragments)) > 1
    whole, _ = both_ways(tiny_server, ask(allowed_token_ids=fragments, top_k=20))
    assert artifact_of(whole)["positions"][0]["logprobs"].keys() == {
        *map(str, fragments)
    }


@pytest.mark.parametrize("fields", [{}, {"structured_outputs": {"regex": "[a-z ]+"}}])
def test_an_answer_that_fills_the_context(tiny_server, fields):
    request = ask("a " * 490, max_tokens=None, ignore_eos=True, **fields)
    (response,) = check_honest(tiny_server, [request])
    assert response["usage"]["total_tokens"] == 512


def test_defaults_from_generation_config(parser_server):
    whole, _ = both_ways(parser_server, ask())
    sampling = artifact_of(whole)["sampling"]
    assert (sampling["temperature"], sampling["top_k"]) == ("0.6", 20)
    assert sampling["repetition_penalty"] == "1.05"


def test_the_budget_ends_inside_reasoning(parser_server):
    whole, _ = both_ways(parser_server, ask(**THINK, max_tokens=8, ignore_eos=True))
    assert message_of(whole)["content"] is None
    assert message_of(whole)["reasoning"]


@pytest.mark.parametrize("include", [True, False])
def test_a_thinking_budget(parser_server, include):
    request = ask(**THINK, thinking_token_budget=5, include_reasoning=include)
    whole, chunks = both_ways(parser_server, {**request, "ignore_eos": True})
    assert message_of(whole)["content"]
    assert bool(message_of(whole)["reasoning"]) == include
    # Hidden tokens wait for a chunk with text, which a gateway will not drop.
    first = next(c["choices"][0] for c in chunks if "artifact" in c["choices"][0])
    assert (len(first["artifact"]["positions"]) < 5) == include


@pytest.mark.parametrize(
    "fields",
    [
        {**TOOL_USE, "tool_choice": "auto", "structured_outputs": {"choice": [CALL]}},
        {**FORCED_TOOL_USE, "tool_choice": "required"},
        {
            **FORCED_TOOL_USE,
            "tool_choice": {"type": "function", "function": {"name": "weather"}},
        },
    ],
    ids=["auto", "required", "named"],
)
def test_tool_calls(parser_server, fields):
    whole, _ = both_ways(parser_server, ask(**fields))
    assert message_of(whole)["tool_calls"][0]["function"]["name"] == "weather"


def test_a_conversation_is_not_prefilled_again_at_each_turn(tiny_server):
    """The salt keeps the validator from the executor's blocks, as on another node."""

    def hits_in_validating(messages):
        request = ask(messages=messages, max_tokens=4)
        response = tiny_server.chat(request)
        before = tiny_server.metric("vllm:prefix_cache_hits_total")
        check_honest(tiny_server, [{**request, "cache_salt": salt}], [response])
        return tiny_server.metric("vllm:prefix_cache_hits_total") - before, response

    salt, first = uuid.uuid4().hex, [{"role": "user", "content": "b " * 275}]
    hits, response = hits_in_validating(first)
    assert hits == 0
    reply = {"role": "assistant", "content": message_of(response)["content"]}
    hits, _ = hits_in_validating([*first, reply, {"role": "user", "content": "Why?"}])
    assert 256 <= hits <= usage_of(response)["total_tokens"]
