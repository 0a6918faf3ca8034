# SPDX-License-Identifier: Apache-2.0
"""The toy vLLM with long prompts, `n` and outages, and a real auditor before it."""

import asyncio
import json
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import requests
from aiohttp import web

from tests.support.auditor import EVERY_ANSWER, Auditor, eventually
from tests.support.stand_ins import serving
from tests.support.toy_vllm import MODEL, Json, ToyVllm, _prompt_logprobs

_PERIOD, _WORD, _WIDTH, _LONG = 4096, 9000, 20, 2000


@cache
def _rows_of_the_word() -> list[str]:
    """By position. To make 50,000 anew would take longer than to read them."""
    rows = list(_prompt_logprobs([_WORD] * (_PERIOD + 1), _WIDTH))
    return [json.dumps(row, separators=(",", ":")) for row in (rows[-1], *rows[1:-1])]


def _rows(tokens: list[int], skipped: int = 0) -> str:
    rows = ["null"] * (skipped + 1)
    for place in range(skipped + 1, len(tokens)):
        text = _rows_of_the_word()[place % _PERIOD]
        if tokens[place] != _WORD:
            own = (row := json.loads(text)).pop(str(_WORD))
            text = json.dumps({str(tokens[place]): own} | row, separators=(",", ":"))
        rows.append(text)
    return f"[{','.join(rows)}]"


@dataclass
class _Request:
    body: Json

    async def json(self) -> Json:
        return self.body


@dataclass
class ToyReference(ToyVllm):
    has_scale_out: bool = False
    trouble: Callable[[int], int | str | None] = lambda tokens: None
    """For a request to score that many tokens: a status, or `hang`."""
    edit: Callable[[list[Json]], Any] = lambda choices: None
    asked: list[int] = field(default_factory=list)
    """The tokens of each request to score."""
    bytes_sent: int = 0

    def app(self) -> web.Application:
        app = super().app()
        if self.has_scale_out:
            app.router.add_post("/inference/v1/generate", self._generate)
        return app

    def _counted(self, text: str) -> web.Response:
        self.bytes_sent += len(text)
        return web.json_response(text=text)

    async def _score(self, http: web.Request) -> web.Response:
        prompts = (await http.json())["prompt"]
        prompts = prompts if isinstance(prompts[0], list) else [prompts]
        self.asked.append(count := sum(map(len, prompts)))
        if (trouble := self.trouble(count)) == "hang":
            await asyncio.Event().wait()
        if trouble:
            return web.Response(status=int(trouble))
        if count < _LONG:
            return self._counted((await super()._score(http)).text or "")
        choices = (
            f'{{"index":{index},"prompt_logprobs":{_rows(tokens)}}}'
            for index, tokens in enumerate(prompts)
        )
        return self._counted(f'{{"choices":[{",".join(choices)}]}}')

    async def _generate(self, http: web.Request) -> web.Response:
        tokens = (body := await http.json())["token_ids"]
        rows = _rows(tokens, body["sampling_params"]["prompt_logprob_start"])
        ids = json.dumps(tokens, separators=(",", ":"))
        return self._counted(f'{{"prompt_logprobs":{rows},"prompt_token_ids":{ids}}}')

    async def _chat(self, http: web.Request) -> web.Response:
        body, replies = await http.json(), []
        for index in range(body.get("n", 1)):
            own: Any = _Request(body | {"seed": body.get("seed", 0) + index})
            replies.append(json.loads((await super()._chat(own)).text or ""))
        choices = [each["choices"][0] | {"index": n} for n, each in enumerate(replies)]
        usage = replies[0]["usage"]
        usage["completion_tokens"] *= len(choices)
        usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]
        reply = replies[0] | {"choices": choices}
        self.edit(choices)
        return web.json_response(reply)


@dataclass
class Audited:
    server: ToyReference
    auditor: Auditor
    url: str

    def ask(self, words: int, tokens: int = 32, **fields: Any) -> None:
        content = uuid.uuid4().hex + f" w{_WORD:05}" * words
        request: Json = {
            "model": MODEL,
            "messages": [{"role": "user", "content": content}],
        }
        request |= {"temperature": 0.7, "max_tokens": tokens, **fields}
        url = f"{self.auditor.url}/acme/v1/chat/completions"
        requests.post(url, json=request, timeout=600).raise_for_status()

    def settled(self) -> Json:
        """The provider, once no answer waits."""
        eventually(lambda: not self.auditor.provider("acme")["pending"])
        return self.auditor.provider("acme")

    @property
    def spending(self) -> Json:
        return self.auditor.get("/api/providers").json()["references"][0]

    def tokens_for(self, words: int, **fields: Any) -> int:
        """What one answer takes of the budget."""
        before = self.spending["tokens"]
        self.ask(words, **fields)
        self.settled()
        return self.spending["tokens"] - before


@contextmanager
def audited(
    folder: Path, server: ToyReference, settings: str = ""
) -> Iterator[Audited]:
    """It has judged one answer, and so knows the reference and its noise."""
    with serving(server.app()) as url:
        config = f'[[references]]\nurl = "{url}"\n{settings}'
        (folder / "audit.toml").write_text(config)
        options = "--provider", f"acme={url}/v1", "--config", "audit.toml"
        with Auditor(folder, "serve", *options, *EVERY_ANSWER) as auditor:
            (own := Audited(server, auditor, url)).tokens_for(10)
            yield own
