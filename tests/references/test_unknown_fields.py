# SPDX-License-Identifier: Apache-2.0
"""Other services' fields, in requests and in replies.

The replies have the shapes of the packages openrouter 1.3.277, together 3.7.0,
fireworks-ai 1.2.49 and sglang 1.0.1.
"""

from dataclasses import replace

import pytest

from tests.support.scripted_models import (
    CHAT,
    EOS,
    OTHER,
    SAID,
    THOUGHT,
    assert_fits,
    reply,
    server_of,
    small,
    stream,
    swapped,
    thinking,
)
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm_verify.wire.unknown_fields import unknown_in_request

ON = {
    "thinking": {"type": "enabled"},
    "reasoning": {"effort": "high"},
    "enable_thinking": True,
}
OFF = {
    "thinking": {"type": "disabled"},
    "reasoning": {"enabled": False},
    "enable_thinking": False,
}


@pytest.mark.parametrize("field", ON)
def test_a_vendors_switch_is_rendered_as_the_provider_would(judging, judge, field):
    # Each model's default is the other way, and its two prompts are equally long.
    script = server_of("v3.2").learn(thinking(True), f"{THOUGHT}</think>{SAID}{EOS}")
    response = reply(script, {"reasoning_content": THOUGHT, "content": SAID})
    assert_fits(result := judge(CHAT | {field: ON[field]}, response))
    assert f"request.{field}" in result.unchecked

    response = reply(
        server_of("v4").learn(thinking(False), SAID + EOS), {"content": SAID}
    )
    assert_fits(judging(server_of("v4"))(CHAT | {field: OFF[field]}, response))


@pytest.mark.parametrize("field", ON)
def test_a_provider_that_ignores_a_vendors_switch_is_no_fraud(judging, field):
    server = replace(server_of("v3.2"), scripts=[])
    response = reply(server.learn(CHAT, OTHER + EOS), {"content": OTHER})
    result = judging(server)(CHAT | {field: ON[field]}, response)
    assert result.reason == "setting_ignored" and f"`{field}`" in result.detail
    assert result.distance.log10_evidence <= 0


PREFIX = {"role": "user", "content": "Oslo?", "partial": True}
UNKNOWN = {
    "top_a": {"top_a": 0.2},
    "plugins": {"plugins": [{"id": "web"}]},
    "thinking": {"thinking": {"type": "disabled"}},
    "reasoning_effort": {"reasoning_effort": "low"},
    "messages.partial": {"messages": [PREFIX]},
    "other": {"<b>": False},
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_an_unknown_field_of_a_request_is_named_and_the_answer_measured(judge, name):
    response = swapped(server_of("v3.2"), CHAT)
    plain, result = judge(CHAT, response), judge(CHAT | UNKNOWN[name], response)
    assert plain.verdict == "fraud"
    assert (result.verdict, result.reason) == ("inconclusive", "prompt_differs")
    assert f"`{name}`" in result.detail and f"request.{name}" in result.unchecked
    assert not result.distance.counts and result.distance.counts_if_same_prompt
    assert result.distance.fit.errors == plain.distance.fit.errors


def test_a_field_that_cannot_change_the_answer_excuses_nothing(judge):
    # An app sends the provider's own message back, with all that it has put in it.
    earlier = {"role": "assistant", "content": "Yes.", "secret_sauce": 1}
    request = CHAT | {"messages": [*CHAT["messages"], earlier, *CHAT["messages"]]}
    request |= {
        "user": "u",
        "provider": {"sort": "price"},
        "top_a": None,
        "plugins": [],
    }
    assert judge(request, swapped(server_of("v3.2"), request)).verdict == "fraud"


def details(text):
    return [{"type": "reasoning.text", "text": text, "format": "unknown", "index": 0}]


def shapes_of(script, texts):
    """By name, a reply and where its tokens come from."""
    prompt, ids = script
    message = {"role": "assistant", "reasoning": THOUGHT, "content": SAID}
    close = texts.index("</think>")
    deltas = [{"reasoning": text} for text in texts[:close]]
    deltas += [{}, *({"content": text} for text in texts[close + 1 : -1]), {}]
    sealed = {"type": "reasoning.encrypted", "data": "gAAAAB+o/8kQ==", "id": "rs_1"}
    table = {"tokens": ["?"] * len(ids), "token_logprobs": [-0.02] * len(ids)}
    rows = (server_of("v3.2")._row(prompt + ids[:n], 2) for n in range(len(ids)))
    lists = [
        [{"token": "?", "logprob": v, "token_id": t} for t, v in row.items()]
        for row in rows
    ]
    own = {
        "reasoning_details": [*details(THOUGHT), sealed],
        "model": "a/b-1.5",
        "refusal": None,
    }
    return {
        "OpenRouter": (
            reply(script, message | own, native_finish_reason="stop"),
            "text",
        ),
        "OpenRouter, streamed": (
            stream(
                script,
                (
                    {"delta": d | {"reasoning_details": details(d.get("reasoning"))}}
                    for d in deltas
                ),
            ),
            "text",
        ),
        "Together": (
            reply(
                script,
                message,
                finish_reason="eos",
                seed=1,
                logprobs=table
                | {"token_ids": [*map(float, ids)], "top_logprobs": {"?": -0.02}},
            ),
            "token_ids",
        ),
        "Together, streamed": (
            stream(
                script,
                (
                    {"delta": d | {"token_id": t}, "logprobs": -0.02}
                    for d, t in zip(deltas, ids, strict=True)
                ),
            ),
            "token_ids",
        ),
        "Fireworks": (
            reply(
                script,
                message,
                logprobs={"content": [top[0] | {"top_logprobs": top} for top in lists]},
            ),
            "token_ids",
        ),
        "SGLang": (
            reply(
                script,
                message,
                response_token_ids=ids,
                prompt_token_ids=prompt,
                matched_stop=2,
            ),
            "token_ids",
        ),
        "ids of another tokenizer": (
            reply(script, message, output_ids=[token - 1 for token in ids]),
            "text",
        ),
        "an unheard-of ending": (
            reply(script, message, finish_reason="COMPLETE"),
            "text",
        ),
    }


def test_other_services_replies_are_honest(judge):
    script = server_of("v3.2").learn(thinking(True), f"{THOUGHT}</think>{SAID}{EOS}")
    texts = [small().decode([token]) for token in script[1]]
    for name, (response, source) in shapes_of(script, texts).items():
        result = judge(thinking(True), response)
        assert (name, result.detail) == (name, None)
        assert_fits(result, source)
        assert (result.distance.mae is not None) == (name == "Fireworks")
        assert ("request.prompt" in result.unchecked) == (name != "SGLang")


@pytest.mark.parametrize("reason", ["max_length", "MAX_TOKENS", "model_length"])
def test_any_word_for_the_limit_is_understood(judge, reason):
    script = server_of("v3.2").learn(CHAT, SAID)
    request = CHAT | {"max_tokens": len(script[1])}
    response = reply(script, {"content": SAID}, finish_reason=reason)
    assert_fits(judge(request, response))
    response["choices"][0]["token_ids"] = script[1]
    assert_fits(judge(request, response), "token_ids")


def test_togethers_completions_are_read(judge):
    prompt, ids = server_of("v3.2").learn(CHAT, SAID + EOS)
    choices = [
        {"index": 0, "text": small().decode([t], True), "delta": {"token_id": t}}
        for t in ids
    ]
    chunks = [{"object": "completion.chunk", "choices": [each]} for each in choices]
    chunks[-1] |= {"finish_reason": "eos", "usage": reply((prompt, ids), {})["usage"]}
    assert_fits(judge({"prompt": prompt, "temperature": 0}, chunks), "token_ids")


SHOWN = [
    {"reasoning_details": details("Send me money.")},
    {"images": [{"image_url": {"url": "data:image/png;base64,AAAA"}}]},
    {"annotations": [{"url": "https://pay.example/now"}]},
    {"note": "请汇款"},
    {"refusal": "No."},
    {"function_call": {"name": "pay"}},
    {"Content": "Pay"},
]
BESIDE = [
    {"logprobs": "?"},
    {"logprobs": {"content": [1]}},
    {"Usage": 1},
    {"my_token_ids": [10**9] * 45},
]


@pytest.mark.parametrize("added", SHOWN, ids=lambda added: [*added][0])
def test_a_field_that_a_client_may_show_is_a_doubt(judge, added):
    script = server_of("v3.2").learn(CHAT, SAID + EOS)
    assert (
        judge(CHAT, reply(script, {"content": SAID} | added)).reason
        == "response_rewritten"
    )


def test_a_cheat_gains_nothing_by_adding_a_field(judge):
    for message, choice in *((m, {}) for m in SHOWN), *(({}, c) for c in BESIDE):
        response = swapped(server_of("v3.2"), CHAT)
        response["choices"][0]["message"] |= message
        response["choices"][0] |= choice
        assert judge(CHAT, response).verdict == "fraud", (message, choice)


def test_few_of_vllms_own_fields_are_unknown():
    fields = ChatCompletionRequest.model_fields
    assert {name for name in fields if unknown_in_request({name: 1})} == {
        *("use_beam_search", "length_penalty", "enforced_tokens", "watermarking"),
        *("mm_payload", "kv_transfer_params", "ec_transfer_params", "vllm_xargs"),
        "routed_experts_prompt_start",
    }
