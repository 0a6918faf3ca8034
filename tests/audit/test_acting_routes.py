# SPDX-License-Identifier: Apache-2.0
"""`fallback` and `block`, through a real gateway."""

import json
from contextlib import contextmanager

import openai
import pytest
import requests
from aiohttp import web

from tests.audit.asking import FRAUD, post
from tests.audit.troubled import command, prompt_of, troubled
from tests.support.auditor import EVERY_ANSWER, Auditor, eventually
from tests.support.stand_ins import StandIn, serving
from vllm_audit.commands import main
from vllm_audit.config.fallbacks import destination
from vllm_audit.config.settings import Provider

SETTINGS = {
    "acme": 'fallback = "next"\napi_key_env = "ACME"\nmodels = {"a/x" = "x"}',
    "next": 'fallback = "own"\napi_key_env = "NEXT"\nmodels = {"n/x" = "x"}',
    "own": 'fallback = "acme"\nblock = true',
}
ENV = {"ACME": "acme-secret", "NEXT": "next-secret"}
APPS_SECRETS = {
    "headers": {
        "Authorization": "Bearer app-secret",
        **dict.fromkeys(("x-api-key", "api-key", "OpenAI-Project"), "app-secret"),
        "Cookie": "session=app-secret",
    },
    "params": {"key": "app-secret"},
}


@contextmanager
def providers(folder):
    """Yields the options for a gateway, and all that each provider has received."""
    received = {name: [] for name in SETTINGS}

    async def handle(http):
        own = {"url": str(http.url), "headers": dict(http.headers)}
        received[http.match_info["name"]].append(own | {"body": await http.json()})
        reply = await StandIn().answer(http)
        if not reply.prepared:
            reply.set_cookie("from", http.match_info["name"])
        return reply

    app = web.Application()
    app.router.add_post("/{name}/v1/{route:.*}", handle)
    proof = FRAUD | {"reason": "replay_mismatch", "object": "validation"}
    with serving(app) as url, troubled() as validator:
        validator.fails = lambda body: (
            web.json_response(proof) if prompt_of(body) == "cheat" else None
        )
        (folder / "a.toml").write_text(
            "\n".join(
                f'[providers.{name}]\nurl = "{url}/{name}/v1"\n{settings}'
                for name, settings in SETTINGS.items()
            )
        )
        yield ("--config", "a.toml", "--validator", validator.url), received


def answerer(auditor, **fields):
    reply = post(auditor, model="a/x", options=APPS_SECRETS, **fields)
    return reply.headers.get("X-Vllm-Audit-Provider")


def convict(auditor, name, then):
    post(auditor, "cheat", name)
    eventually(lambda: answerer(auditor) == then, 30)


def test_requests_go_down_the_chain_and_are_then_refused(db_url, tmp_path):
    with providers(tmp_path) as (options, received):
        serve = "serve", *options, "--db", db_url, *EVERY_ANSWER
        with Auditor(tmp_path, *serve, env=ENV) as auditor:
            assert answerer(auditor) == "acme"
            shown = auditor.provider("acme")
            assert (shown["fallback"], shown["block"]) == ("next", False)
            assert (shown["sent_to"], shown["history"]) == ("acme", [])

            convict(auditor, "acme", then="next")
            assert (
                answerer(
                    auditor,
                    extra_headers={"Own": "app-secret"},
                    api_key="app-secret",
                    stream=True,
                )
                == "next"
            )
            last = received["next"][-1]
            assert last["body"]["model"] == "n/x" and "seed" in last["body"]
            assert last["headers"]["Authorization"] == "Bearer next-secret"
            assert "Path=/next/v1" in post(auditor).headers["Set-Cookie"]
            assert auditor.checked("next", 3)["fraud"] == 0  # It is audited as itself.
            assert "Its requests go to <bdi>next" in auditor.get("/").text

            convict(auditor, "next", then="own")
            assert received["own"][-1]["body"]["model"] == "x"
            assert "Authorization" not in received["own"][-1]["headers"]
            convict(auditor, "own", then=None)
            eventually(lambda: auditor.provider("acme")["blocked"], 30)
            shown = auditor.provider("acme")
            assert shown["is_blocked"] and shown["diverted"] and not shown["skipped"]

            auditor.kill()
            auditor.start()  # Not even its first request gets through.
            before = sum(map(len, received.values()))
            client = openai.OpenAI(base_url=f"{auditor.url}/acme/v1", api_key="key")
            with pytest.raises(openai.PermissionDeniedError, match="acme is blocked"):
                client.chat.completions.create(model="a/x", messages=[])
            assert requests.get(f"{auditor.url}/own/v1/models").status_code == 403
            assert sum(map(len, received.values())) == before

            dismiss = "dismiss", "--provider", "acme", "--note", "Fixed", "--db", db_url
            assert command(tmp_path, *dismiss).returncode == 0
            eventually(lambda: answerer(auditor) == "acme", 30)

    assert "secret" not in json.dumps(received["own"])
    assert "secret" not in json.dumps(received["next"]).replace("next-secret", "")
    assert "next-secret" not in json.dumps(received["acme"])


def test_a_probe_asks_the_provider_itself(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in ENV.items():
        monkeypatch.setenv(name, value)
    with providers(tmp_path) as (options, received):
        request = {"messages": [{"role": "user", "content": "cheat"}]}
        (tmp_path / "acme.json").write_text(
            json.dumps(dict(request=request, response={}))
        )
        assert main(["import", "acme.json", *options]) == 1
        probe = "probe", "--provider", "acme", "--model", "a/x", "--budget", "1"
        assert main([*probe, *options]) == 1
    assert [len(each) for each in received.values()] == [1, 0, 0]


@pytest.mark.parametrize(
    ("chain", "frauds", "expected"),
    [
        ({"a": {}}, "a", "a"),
        ({"a": {"block": True}}, "", "a"),
        ({"a": {"block": True}}, "a", None),
        ({"a": {"fallback": "b", "block": True}, "b": {}}, "a", "b"),
        ({"a": {"fallback": "b", "block": True}, "b": {}}, "ab", None),
        ({"a": {"fallback": "b"}, "b": {"fallback": "a"}}, "ab", "a"),
    ],
)
def test_where_requests_go(chain, frauds, expected):
    known = {
        name: Provider(url="http://127.0.0.1", **own) for name, own in chain.items()
    }
    assert destination(known, "a", frauds.__contains__) == expected


@pytest.mark.parametrize("name", ["acme", "nobody"])
def test_a_fallback_must_be_another_provider(name, tmp_path, capsys):
    settings = f'[providers.acme]\nurl = "http://127.0.0.1"\nfallback = "{name}"'
    (path := tmp_path / "a.toml").write_text(settings)
    assert main(["serve", "--config", str(path)]) == 2
    assert "`providers.acme.fallback` is wrong" in capsys.readouterr().err


def test_a_long_request_to_a_wrong_path_is_not_found(watch):
    url = f"{watch().url}/v1/chat/completions"
    for _ in range(5):
        assert requests.post(url, data=b" " * 2**23, timeout=60).status_code == 404
