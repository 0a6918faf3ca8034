# SPDX-License-Identifier: Apache-2.0
"""Providers that are a real server, with its requests and whole answers edited."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import openai
from aiohttp import ClientSession, ClientTimeout, web

from tests.support.auditor import EVERY_ANSWER, Auditor
from tests.support.servers import API_KEY, Server
from tests.support.stand_ins import serving

Json = dict[str, Any]
# Without these, the fork answers as stock vLLM does.
_THE_FORKS = "inference_id", "profile"
NO_EVIDENCE = dict.fromkeys(("seed", "logprobs", "top_logprobs", "return_token_ids"))


class Habit(NamedTuple):
    server: Server
    overrides: Mapping[str, Any] = {}
    """For each request. None takes a field out."""
    edit: Callable[[Json], Any] = lambda response: None
    rewrite: Callable[[Json], Json] = dict
    """Of each request."""


@contextmanager
def watching(
    folder: Path, habits: Mapping[str, Habit], *options: str
) -> Iterator[Auditor]:
    """A gateway that checks every answer of each."""

    async def relay(http: web.Request) -> web.Response:
        server, overrides, edit, rewrite = habits[http.match_info["name"]]
        fields = rewrite(await http.json()) | {"model": server.model, **overrides}
        request = {
            n: v for n, v in fields.items() if v is not None and n not in _THE_FORKS
        }
        url = f"{server.url}/v1/{http.match_info['route']}"
        async with ClientSession(
            headers=server.headers, timeout=ClientTimeout()
        ) as own:
            reply = await own.post(url, json=request)
            response = await reply.json()
        if reply.ok:
            edit(response)
        return web.json_response(response, status=reply.status)

    app = web.Application()
    app.router.add_post("/{name}/v1/{route:.*}", relay)
    with serving(app) as url:
        providers = (f"--provider={name}={url}/{name}/v1" for name in habits)
        args = "serve", *EVERY_ANSWER, *providers, *options
        with Auditor(
            folder,
            *args,
            env={"VLLM_API_KEY": API_KEY, "VLLM_AUDIT_REFERENCE_KEY": API_KEY},
        ) as auditor:
            yield auditor


def chat(
    auditor: Auditor, name: str, model: str, prompts: list[str], **fields: Any
) -> Json:
    """Send them at once with the openai client. Returns the checked provider."""
    client = openai.OpenAI(
        base_url=f"{auditor.url}/{name}/v1", api_key=API_KEY, timeout=3600
    )
    before = auditor.provider(name)

    def send(prompt: str) -> None:
        messages: Any = [{"role": "user", "content": prompt}]
        client.chat.completions.create(model=model, messages=messages, **fields)

    with ThreadPoolExecutor(len(prompts)) as pool:
        list(pool.map(send, prompts))
    checked = sum(before[verdict] for verdict in ("honest", "fraud", "inconclusive"))
    return auditor.checked(name, checked + len(prompts))
