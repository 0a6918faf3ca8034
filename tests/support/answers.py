# SPDX-License-Identifier: Apache-2.0
"""Making and checking answers on a real server."""

import random

import torch

from tests.support.traffic import chat_request, random_sampling

HONEST = "honest", None, None
EOS = 2
VOCAB_SIZE = 49152
# Bounds the float32 noise between a prefill and a decode, in nats. A CPU's is about
# a hundredth of its bound; an H100 has shown 0.0025.
FLOAT_NOISE = 1e-2 if torch.cuda.is_available() else 1e-3

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "parameters": SCHEMA}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
THINK = {"chat_template_kwargs": {"think": True}}
TOOL_USE = {
    **THINK,
    "thinking_token_budget": 1,
    "tools": [{"type": "function", "function": WEATHER}],
    "max_tokens": 64,
}
# So small a model needs the schema enforced, and a push towards </tool_call>.
FORCED_TOOL_USE = {
    **TOOL_USE,
    "tools": [{"type": "function", "function": {**WEATHER, "strict": True}}],
    "logit_bias": {"6": 40},
    "temperature": 0.1,
    "parallel_tool_calls": False,
}


def ask(content="Write a long story about a fox.", **fields):
    return {
        "messages": [{"role": "user", "content": content}],
        "inference_id": "test-1",
        "seed": 7,
        "max_tokens": 12,
        **fields,
    }


def mixed_requests(seed, count, length):
    rng = random.Random(seed)
    return [
        chat_request(rng, **random_sampling(rng), max_tokens=length, ignore_eos=True)
        for _ in range(count)
    ]


def artifact_of(response):
    if not isinstance(response, list):
        return response["choices"][0]["artifact"]
    choices = [choice for chunk in response for choice in chunk.get("choices") or ()]
    pieces = [choice["artifact"] for choice in choices if "artifact" in choice]
    header = {k: v for k, v in pieces[0].items() if k not in ("steps", "prompt_tokens")}
    return {**header, "positions": [p for x in pieces for p in x["positions"]]}


def tokens_of(response):
    return [int(position["token"]) for position in artifact_of(response)["positions"]]


def usage_of(response):
    return (response[-1] if isinstance(response, list) else response)["usage"]


def message_of(response):
    return response["choices"][0]["message"]


def swap_token(position):
    others = set(position["logprobs"]) - {position["token"], "tail"}
    position["token"] = min(others)


def outcome(result):
    return result["verdict"], result["reason"], result["fault"]


def fraud(reason):
    return "fraud", reason, "executor"


def inconclusive(reason, fault):
    return "inconclusive", reason, fault


def profile_of(server):
    return server.send("GET", "/v1/validation/profile").json()["sha256"]


def check_honest(server, requests, responses=None):
    """Every answer is honest at every position, and within float noise of the
    validator's own processing. Returns the responses."""
    responses = responses or server.chat_all(requests)
    results = server.validate_all(requests, responses, per_position=True)
    for request, response, result in zip(requests, responses, results, strict=True):
        assert outcome(result) == HONEST, (request, result["detail"])
        assert result["text_checked"]
        count = usage_of(response)["completion_tokens"]
        assert len(tokens_of(response)) == count
        if artifact_of(response)["sampling"]["temperature"] != "0":
            assert result["replay"]["n_honest"] == count
        # The median, as noise can move a filter's edge, and the tail's value with it.
        errors = sorted(result["distance"]["positions"]["mae"])
        assert errors[count // 2] < FLOAT_NOISE, request
        assert result["distance"]["total_variation"] < 5 * FLOAT_NOISE, request
    return responses
