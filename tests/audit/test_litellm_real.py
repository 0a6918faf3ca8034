# SPDX-License-Identifier: Apache-2.0
"""The real LiteLLM proxy feeds the auditor: live by our callback, and by its log."""

import json
import os
import re
import signal
import subprocess

import pytest
from aiohttp import web

from tests.support.auditor import COMMAND, Auditor, eventually
from tests.support.gateway import litellm_proxy
from tests.support.servers import CHAT
from tests.support.stand_ins import serving

pytestmark = pytest.mark.slow

TOPICS = "tides", "bread", "glass", "rain", "bees", "salt", "chess", "iron"
AUDIT_KEY = "the-key-of-the-auditor"


def neighbours(server, log):
    """A provider whose streams have no `usage`, and a store for LiteLLM's own log."""

    async def chat(http):
        request = await http.json()
        request.pop("stream_options", None)
        reply = server.post(CHAT, request)
        kind = reply.headers["Content-Type"].partition(";")[0]
        return web.Response(body=reply.content, content_type=kind)

    async def store(http):
        with log.open("a") as file:
            file.writelines(json.dumps(line) + "\n" for line in await http.json())
        return web.Response()

    app = web.Application()
    app.add_routes([web.post(CHAT, chat), web.post("/log", store)])
    return serving(app)


def ask(proxy, model, topic, **fields):
    messages = [{"role": "user", "content": f"Tell me about {topic}."}]
    request = {"model": model, "messages": messages, "temperature": 0, "max_tokens": 24}
    return proxy.post(CHAT, request | fields, timeout=300)


def test_it_feeds_the_auditor_both_ways(server, tmp_path):
    judging = "--reference", f"{server.url}/v1"
    env = {"VLLM_AUDIT_REFERENCE_KEY": server.key, "VLLM_AUDIT_KEY": AUDIT_KEY}
    serving_options = "serve", "--db", "sqlite:///live.db", "--sample-rate", "1"
    (log := tmp_path / "litellm.jsonl").touch()
    with (
        neighbours(server, log) as url,
        Auditor(tmp_path, *serving_options, *judging, env=env) as auditor,
    ):
        bases = {"hosted_vllm": server.url, "openai": url}
        names = [base.removeprefix("http://") for base in bases.values()]
        models = [
            {
                "model_name": kind,
                "litellm_params": {"model": f"{kind}/{server.model}"}
                | {"api_base": f"{base}/v1", "api_key": server.key},
            }
            for kind, base in bases.items()
        ]
        store = {
            "callback_type": "generic_api",
            "endpoint": f"{url}/log",
            "headers": {"X-Test": "1"},
        }
        cache = {"cache": True, "cache_params": {"type": "local"}}
        settings = {
            "model_list": models,
            "litellm_settings": {"callbacks": ["litellm_callback.auditor", "store"]}
            | cache,
            "callback_settings": {"store": store},
        }
        own = {"VLLM_AUDIT_URL": auditor.url, "VLLM_AUDIT_KEY": AUDIT_KEY}
        with litellm_proxy("openai", server, settings, own) as proxy:
            for number, topic in enumerate(TOPICS):
                for kind in bases:
                    assert ask(proxy, kind, topic, stream=bool(number % 2)).ok
            # LiteLLM's own log leaves this field out.
            for kind in bases:
                assert ask(proxy, kind, "wool", repetition_penalty=2).ok
            assert ask(proxy, "hosted_vllm", TOPICS[0], stream=False).ok  # Cached.
            assert ask(proxy, "hosted_vllm", "tin", stream=True, n=2, temperature=1).ok
            assert not ask(proxy, "hosted_vllm", "lead", max_tokens=10**6).ok
            eventually(lambda: "about lead" in log.read_text(), 30)
            for name in names:
                found = auditor.checked(name, len(TOPICS) + 1)
                assert found["honest"] == len(TOPICS) + 1 and not found["findings"], (
                    found
                )
            assert auditor.provider(names[0])["skipped"] == {"not_in_log": 1}

            auditor.process.send_signal(signal.SIGSTOP)
            try:
                assert ask(proxy, "hosted_vllm", "a hung auditor", max_tokens=1).ok
            finally:
                auditor.process.kill()
            assert ask(proxy, "hosted_vllm", "a dead auditor", max_tokens=1).ok

    lines = log.read_text().splitlines()
    plain = [
        line for line in lines if not re.search("about (wool|a hung|a dead)", line)
    ]
    (tmp_path / "plain.jsonl").write_text("\n".join(plain))
    command = *COMMAND, "import", "plain.jsonl", *judging
    done = subprocess.run(
        command,
        cwd=tmp_path,
        env=env | dict(os.environ),
        capture_output=True,
        text=True,
    )
    assert done.stdout.count(f"{len(TOPICS)} honest, 0 fraud, 0 inconclusive") == 2
    assert "Found" not in done.stdout and "prompt_differs" not in done.stdout
