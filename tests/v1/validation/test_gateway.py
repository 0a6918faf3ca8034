# SPDX-License-Identifier: Apache-2.0
"""Honest answers through the real LiteLLM proxy and the real openai client."""

import json

import openai
import pytest

from tests.support.answers import CALL, HONEST, ask, outcome
from tests.support.front_ends import FORCED_CALL
from tests.support.gateway import litellm_proxy
from tests.support.servers import CHAT
from tests.v1.validation.go_command import go_verify

pytestmark = pytest.mark.slow

UNCHANGED = {
    "plain": {"temperature": 0.7, "top_k": 20},
    "a stop string": {
        "stop": ["two th"],
        "structured_outputs": {"choice": ["one two three"]},
    },
    "no text": {"logit_bias": {"1": 100}},
    "token ids and logprobs": {"return_token_ids": True, "logprobs": True},
    "a tool call": {
        "tools": [{"type": "function", "function": {"name": "weather"}}],
        "structured_outputs": {"choice": [CALL]},
        "max_tokens": 96,
    },
}


@pytest.fixture
def validator(front_ends):
    return front_ends.parsing("hermes")


@pytest.fixture(scope="module", params=["hosted_vllm", "openai"])
def proxy(request, _front_ends):
    with litellm_proxy(request.param, _front_ends.parsing("hermes")) as started:
        yield started


def through(proxy, request):
    reply = proxy.post(CHAT, request)
    reply.raise_for_status()
    reply.encoding = "utf-8"
    return {"events": reply.text.splitlines()} if request["stream"] else reply.json()


@pytest.mark.parametrize(
    "streaming",
    [
        {"stream": False},
        {"stream": True},
        {"stream": True, "stream_options": {"include_usage": True}},
    ],
    ids=["whole", "stream", "stream with usage"],
)
@pytest.mark.parametrize("name", UNCHANGED)
def test_an_answer_is_honest(proxy, validator, name, streaming):
    request = ask(model=validator.model, **UNCHANGED[name], **streaming)
    response = through(proxy, request)
    result = validator.validate(request, response)
    assert outcome(result) == HONEST, (result["detail"], response)
    body = json.dumps({"request": request, "response": response}).encode()
    assert outcome(go_verify(body)) == HONEST


@pytest.mark.parametrize("stream", [False, True])
def test_an_edited_and_relabelled_call_is_not_blamed(proxy, validator, stream):
    request = ask(model=validator.model, **FORCED_CALL, stream=stream)
    result = validator.validate(request, through(proxy, request))
    assert result["fault"] in (None, "unknown"), result["detail"]
    assert result["distance"] is not None, result["detail"]


def test_the_stream_helper(proxy, validator):
    request = ask(model=validator.model, **UNCHANGED["a stop string"])
    for server in validator, proxy:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.key)
        with client.chat.completions.stream(
            model=validator.model,
            messages=request["messages"],
            stream_options={"include_usage": True},
            extra_body=request,
        ) as stream:
            chunks = [e.chunk.to_dict(mode="json") for e in stream if e.type == "chunk"]
            joined = stream.get_final_completion().model_dump(mode="json")
        assert outcome(validator.validate(request, chunks)) == HONEST
        result = validator.validate(request, joined)
        assert result["fault"] in (None, "unknown"), result["detail"]
        assert result["verdict"] == "honest" or "Save the chunks" in result["detail"]
