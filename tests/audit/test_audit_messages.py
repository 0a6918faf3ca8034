# SPDX-License-Identifier: Apache-2.0
"""Anthropic's real client through the gateway, and agents' answers as text alone."""

import json
from contextlib import ExitStack

import anthropic
import pytest
from aiohttp import web

from tests.support.answers import CALL, EOS, THINK, TOOL_USE, ask
from tests.support.auditor import EVERY_ANSWER, Auditor, eventually
from tests.support.messages import ANSWER, REQUEST, as_stream, events_of
from tests.support.servers import API_KEY
from tests.support.stand_ins import serving
from tests.v1.validation.test_bare_answers import as_text, with_tokens
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm_verify.wire.chat_requests.messages import messages_as_chat

HELLO = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}
OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Wait"}}


def client_of(auditor, name="acme", key="apps-key", is_bearer=False):
    """Older releases send their key as `x-api-key`, and this one as a bearer's."""
    older = {"X-Api-Key": key, "Authorization": anthropic.omit}
    return anthropic.Anthropic(
        base_url=f"{auditor.url}/{name}",
        api_key=key,
        default_headers={} if is_bearer else older,
        max_retries=0,
    )


def streamed(client, **request):
    with client.messages.stream(**request) as stream:
        return stream.get_final_message()


@pytest.fixture
def provider(tmp_path):
    """It gives a gateway with these variables, and the provider's requests."""
    seen = []

    async def answer(http):
        seen.append((http.headers, body := await http.read()))
        request = json.loads(body)
        if request["model"] == "busy":
            events = [*events_of(ANSWER)[:2], OVERLOADED]
        elif request.get("stream"):
            events = events_of(ANSWER)
        else:
            return web.json_response(ANSWER | {"input_tokens": 1})
        return web.Response(text=as_stream(events), content_type="text/event-stream")

    app = web.Application()
    app.router.add_post("/v1/{route:.*}", answer)
    with serving(app) as url, ExitStack() as stack:

        def start(**env):
            own = f'[providers.own]\nurl = "{url}/v1"\napi_key_env = "OWN_KEY"'
            (tmp_path / "a.toml").write_text(own)
            options = "--provider", f"acme={url}/v1", "--config", "a.toml"
            options += *EVERY_ANSWER, "--validator", url, "--concurrency", "0"
            env |= {"OWN_KEY": "providers-key"}
            auditor = Auditor(tmp_path, "serve", *options, env=env)
            return stack.enter_context(auditor), seen

        yield start


def test_requests_pass_as_they_are_and_all_are_counted(provider):
    auditor, seen = provider()
    client = client_of(auditor)
    for message in client.messages.create(**REQUEST), streamed(client, **REQUEST):
        assert message.content[2].input == {"city": "Ås"}
    headers, body = seen[0]
    assert json.loads(body) == REQUEST and headers["anthropic-version"]
    assert headers["x-api-key"] == "apps-key"

    with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
        streamed(client, **HELLO | {"model": "busy"})
    search = {"type": "web_search_20250305", "name": "web_search"}
    client.messages.create(**HELLO, tools=[search])
    client.messages.count_tokens(model="m", messages=HELLO["messages"])
    for route in "embeddings", "chat/completions/batch", "messages/", "audio/speech":
        client.post(f"/v1/{route}", body=HELLO, cast_to=object)
    skipped = {"provider_error": 1, "no_fixed_input": 1, "other_route": 3}
    eventually(lambda: auditor.provider("acme")["skipped"] == skipped, 20)
    assert auditor.provider("acme")["pending"] == 2


def test_keys_stay_with_their_owners_and_errors_take_the_client_s_shape(provider):
    auditor, seen = provider(VLLM_AUDIT_KEY="gateways-key")
    for name in "acme", "own":
        client_of(auditor, name, "gateways-key").messages.create(**HELLO)
    client_of(auditor, "own", "gateways-key", is_bearer=True).messages.create(**HELLO)
    assert not any("gateways-key" in str(headers) for headers, _ in seen)
    assert seen[1][0].getall("x-api-key") == ["providers-key"]
    assert seen[1][0]["Authorization"] == "Bearer providers-key"

    for client, kind, error_class in (
        (client_of(auditor), "authentication_error", anthropic.AuthenticationError),
        (
            client_of(auditor, "x", "gateways-key"),
            "not_found_error",
            anthropic.NotFoundError,
        ),
    ):
        with pytest.raises(error_class, match="vllm-audit: ") as raised:
            client.messages.create(**HELLO)
        body = raised.value.body
        assert (body["type"], body["error"]["type"]) == ("error", kind)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"system": "Be brief.", "thinking": {"type": "disabled"}, "top_k": 3},
        {"tool_choice": {"type": "any"}, "output_config": {"effort": "low"}},
        {"tool_choice": {"type": "tool", "name": "weather"}},
        {"messages": [*REQUEST["messages"], {"role": "system", "content": "Hurry."}]},
    ],
    ids=range(5),
)
def test_a_request_becomes_the_chat_that_vllm_makes_of_it(fields):
    ours = messages_as_chat(REQUEST | fields)
    request = AnthropicMessagesRequest.model_validate(
        json.loads(json.dumps(REQUEST | fields))
    )
    theirs = AnthropicServingMessages.to_chat_completion_request(request)
    names = {*ours, "reasoning_effort", "thinking_token_budget"}
    # As text, since a template writes a schema's keys in their order.
    ours, theirs = (
        chat.model_dump_json(include=names)
        for chat in (type(theirs).model_validate(ours), theirs)
    )
    assert ours == theirs


@pytest.mark.parametrize(
    "judge", [pytest.param("--validator", marks=pytest.mark.slow), "--reference"]
)
def test_a_real_engine_s_answers_are_honest_as_text(parser_server, tmp_path, judge):
    server = parser_server
    keys = dict.fromkeys(("VLLM_API_KEY", "VLLM_AUDIT_REFERENCE_KEY"), API_KEY)
    address = server.url + "/v1" * (judge == "--reference")
    options = "--provider", f"acme={server.url}/v1", judge, address, *EVERY_ANSWER
    request = {
        "model": server.model,
        "system": [{"type": "text", "text": "You are a poet."}],
        "messages": [{"role": "user", "content": "Why is the sky blue?"}],
        "max_tokens": 16,
        "thinking": {"type": "adaptive"},
        "extra_body": {"temperature": 0} | THINK,
    }
    with Auditor(tmp_path, "serve", *options, env=keys) as auditor:
        client = client_of(auditor, key=API_KEY, is_bearer=True)
        answers = client.messages.create(**request), streamed(client, **request)
        assert [answer.content[0].type for answer in answers] == ["thinking"] * 2
        found = auditor.checked("acme", len(answers))
    assert (found["honest"], found["reasons"]) == (len(answers), {})


def test_the_fork_rebuilds_what_its_real_parsers_took_out(parser_server):
    request = ask(**TOOL_USE, inference_id=None) | {"thinking_token_budget": None}
    written = f"It may rain.</think>Let me see.\n{CALL}"
    tokens = parser_server.post("/tokenize", {"prompt": written}).json()["tokens"]
    response = with_tokens(parser_server, request, [*tokens, EOS])
    message = response["choices"][0]["message"]
    assert message["reasoning"] == "It may rain." and message["tool_calls"]
    options = {"draw": "any", "per_position": True}
    result = parser_server.validate(request, as_text(response), **options)
    positions = result["distance"]["positions"]
    assert "".join(positions["text"]) == written and not result.get("findings")
    left_out = zip(positions["text"], positions["rarity"], strict=True)
    assert {"</think>", "city"} <= {text for text, u in left_out if u is None}
