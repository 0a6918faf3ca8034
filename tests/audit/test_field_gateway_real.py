# SPDX-License-Identifier: Apache-2.0
"""Odd providers, made of the real engine, before the real validator."""

import json
import re

import openai
import pytest
from aiohttp import ClientSession, web

from tests.audit.asking import post
from tests.support.auditor import EVERY_ANSWER, Auditor
from tests.support.stand_ins import serving

ALIAS = "acme/llama"
ASKED = {"model": ALIAS, "max_tokens": 8, "temperature": 1}
EDITS = {
    "router": lambda text: text,
    "stock": lambda text: text,
    "deep": lambda text: text.replace("{", '{"x":' + "[" * 130 + "]" * 130 + ",", 1),
    "surrogate": lambda text: text.replace('"content":"', '"content":"\\ud800', 1),
    "nan": lambda text: text.replace("{", '{"x":[NaN,-Infinity],', 1),
    "error": lambda text: text.replace("{", '{"error":{"code":1},', 1),
}


@pytest.fixture(scope="module")
def auditor(_front_ends, tmp_path_factory):
    from tests.support.servers import become_a_server

    with pytest.MonkeyPatch.context() as patch:
        become_a_server(patch)
        server, renamed = _front_ends(), _front_ends("--served-model-name", ALIAS)

    async def route(http):
        """It gives the engine its own name for the model, and edits the answer."""
        name, request = http.match_info["name"], await http.json()
        request["model"] = server.model
        request.pop("profile", None)
        if name == "stock":
            del request["inference_id"]
        url = f"{server.url}/v1/{http.match_info['route']}"
        async with ClientSession(headers=server.headers) as session:
            reply = await session.post(url, json=request)
            text = EDITS[name](await reply.text())
        return web.Response(text=text, content_type=reply.content_type)

    app, folder = web.Application(), tmp_path_factory.mktemp("audit")
    app.router.add_post("/{name}/v1/{route:.*}", route)
    with serving(app) as url:
        bases = {name: f"{url}/{name}" for name in EDITS} | {"renamed": renamed.url}
        (folder / "a.toml").write_text(
            "".join(
                f'[providers.{name}]\nurl = "{base}/v1"\napi_key_env = "VLLM_API_KEY"\n'
                f'models = {{ "{ALIAS}" = "{server.model}" }}\n'
                for name, base in bases.items()
            )
        )
        options = "--config", "a.toml", "--validator", server.url, *EVERY_ANSWER
        env = {"VLLM_API_KEY": server.key}
        with Auditor(folder, "serve", *options, env=env) as started:
            yield started


@pytest.mark.parametrize("name", ["renamed", "router", "stock"])
def test_a_model_with_another_name_counts(front_ends, auditor, name):
    client = openai.OpenAI(base_url=f"{auditor.url}/{name}/v1", api_key="none")
    for stream in False, True:
        messages = [{"role": "user", "content": "Hi"}]
        for reply in (
            client.chat.completions.create(messages=messages, stream=stream, **ASKED),
            client.completions.create(prompt="Hi", stream=stream, **ASKED),
        ):
            parts = list(reply) if stream else [reply]
            assert not any(c.logprobs for part in parts for c in part.choices)
    found = auditor.checked(name, 4)
    assert (found["honest"], found["reasons"]) == (4, {})

    listing = auditor.get(f"/answers?provider={name}&verdict=honest").text
    paths = set(re.findall(r"/answers/\w+", listing))
    saved = [auditor.get(f"{path}.json").json() for path in paths]
    draw = "vllm" if name == "stock" else "contract"
    assert [body["draw"] for body in saved] == [draw] * 4
    for body in saved:
        assert front_ends().validate(**body)["distance"]["counts"]


@pytest.mark.parametrize("name", ["deep", "surrogate", "nan", "error"])
def test_an_odd_answer_is_judged_or_held_against_the_provider(
    front_ends, auditor, name
):
    for stream in False, True:
        reply = post(auditor, name=name, stream=stream, **ASKED)
        assert reply.ok and "artifact" not in reply.text
    found = auditor.checked(name, 2)
    assert (found["honest"], found["skipped"]) == (0, {}), json.dumps(found)
    assert found["reasons"].keys() <= {
        *("malformed_response", "response_rewritten", "text_mismatch", "text_ambiguous")
    }
