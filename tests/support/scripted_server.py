# SPDX-License-Identifier: Apache-2.0
"""A reference in another service's shapes, whose model knows some answers by heart.

After any other context it all but rules those tokens out, so a prompt or a token that
differs is evidence. The shapes are those of the packages sglang 1.0.1, together 3.7.0
and fireworks-ai 1.2.49.
"""

import zlib
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from aiohttp import ClientSession, web
from aiohttp.test_utils import TestServer

from vllm_verify.client import Client
from vllm_verify.references.served.connection import Connection

Json = dict[str, Any]
Row = dict[int, float]
MODEL = "scripted"
_UNLISTED = -16.0


async def _gateway_error(_: web.Request) -> web.Response:
    return web.Response(status=502)


@dataclass
class ScriptedServer:
    tokenizer: Any
    """With Hugging Face's `encode` and `decode`."""
    render: Callable[[Json], list[int]]
    kind: str = "vllm"
    routes: tuple[str, ...] = ("tokenize", "detokenize", "v1/completions")
    scripts: list[tuple[list[int], list[int]]] = field(default_factory=list)
    """Prompts, each with its answer."""
    rows_sent: int = 0
    edit: Callable[[Json], Any] = lambda request: None

    def learn(self, fields: Json, written: str) -> tuple[list[int], list[int]]:
        prompt = self.render(fields)
        # After a line's end, as in a prompt.
        lead = self.tokenizer.encode("a\n", add_special_tokens=False)
        tokens = self.tokenizer.encode(f"a\n{written}", add_special_tokens=False)
        self.scripts.append((prompt, tokens[len(lead) :]))
        return self.scripts[-1]

    @asynccontextmanager
    async def connected(self, base: str = "/v1") -> AsyncIterator[Connection]:
        app = web.Application()
        app.router.add_get(f"{base}/models", self._reply)
        for route in self.routes:
            app.router.add_post(f"/{route}".replace("/v1", base), self._reply)
        if "generate" not in self.routes:
            app.router.add_post("/generate", _gateway_error)
        async with TestServer(app) as server, ClientSession() as http:
            yield Connection(Client(http, str(server.make_url(base)), {}))

    async def _reply(self, http: web.Request) -> web.Response:
        name = "chat" if "/chat/" in http.path else http.path.rpartition("/")[2]
        request = await http.json() if http.can_read_body else {}
        self.edit(request)
        try:
            return web.json_response(getattr(self, f"_{name}")(request))
        except Exception as error:
            problem = {"message": str(error)}
            body = problem if self.kind == "sglang" else {"error": problem}
            return web.json_response(body, status=400)

    @cached_property
    def _words(self) -> list[int]:
        texts = {token: self._text([token]).strip() for token in range(1000, 1200)}
        return [*{text: t for t, text in texts.items() if text.isalpha()}.values()]

    def _row(self, context: list[int], width: int) -> Row:
        first = zlib.crc32(str(context).encode()) % (len(self._words) - 20)
        listed = self._words[first : first + 20]
        for prompt, answer in self.scripts:
            whole, count = prompt + answer, len(context)
            if len(prompt) <= count < len(whole) and whole[:count] == context:
                listed = list(dict.fromkeys([whole[count], *listed]))
        logprobs = [-0.02, *(-8 - rank / 4 for rank in range(19))]
        return dict(zip(listed[:width], logprobs, strict=False))

    def _along(
        self, tokens: list[int], width: int, start: int = 0
    ) -> list[tuple[int, Any, Any]]:
        """Each token with its logprob and its list. The first has neither."""
        scored: list[tuple[int, Any, Any]] = [(tokens[0], None, None)]
        for place, token in enumerate(tokens[1:], 1):
            own = self._row(tokens[:place], 20).get(token, _UNLISTED)
            scored.append((token, own, self._row(tokens[:place], width)))
        self.rows_sent += len(scored[start:])
        return scored[start:]

    def _text(self, tokens: list[int], skips: bool = False) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=skips)

    def _models(self, _: Json) -> Json:
        return {"data": [{"id": MODEL}]}

    def _tokenize(self, body: Json) -> Json:
        if "messages" in body:
            return {"tokens": self.render(body)}
        adds = body.get("add_special_tokens", True)
        tokens = self.tokenizer.encode(body["prompt"], add_special_tokens=adds)
        return {
            "tokens": tokens,
            "max_model_len": -1 if self.kind == "sglang" else 8192,
        }

    def _detokenize(self, body: Json) -> Json:
        if self.kind != "sglang":
            return {"prompt": self._text(body["tokens"])}
        if max(body["tokens"]) >= len(self.tokenizer):
            raise ValueError("Invalid input: a token id is out of vocabulary")
        return {
            "text": self._text(body["tokens"], body.get("skip_special_tokens", True))
        }

    def _chat(self, body: Json) -> Json:
        return {"choices": [{"message": {"content": "Hi"}, "finish_reason": "length"}]}

    def _generate(self, body: Json) -> list[Json]:
        results = []
        batch, starts = body["input_ids"], body["logprob_start_len"]
        for tokens, start in zip(batch, starts or [0] * len(batch), strict=True):
            scored = self._along(tokens, body["top_logprobs_num"], start)
            scored[0] = tokens[start], None, None
            info = {
                "input_token_logprobs": [[own, t, None] for t, own, _ in scored],
                "input_top_logprobs": [
                    row and [[value, t, None] for t, value in row.items()]
                    for *_, row in scored
                ],
            }
            results.append({"text": "", "meta_info": info})
            if body.get("return_prompt_token_ids"):
                results[-1]["prompt_token_ids"] = tokens
        return results

    def _completions(self, body: Json) -> Json:
        if self.kind == "together":
            tokens = self.tokenizer.encode(body["prompt"] + "")
            own = self._echo(self._along(tokens, 1)) | {"top_logprobs": {}}
            choice = {"text": "", "logprobs": {"tokens": ["a"], "token_logprobs": [-1]}}
            return {"choices": [choice], "prompt": [{"text": "", "logprobs": own}]}
        prompts = body["prompt"]
        batch = prompts if isinstance(prompts[0], list) else [prompts]
        choices = (self._choice(body, tokens) for tokens in batch)
        return {"choices": [own | {"index": n} for n, own in enumerate(choices)]}

    def _choice(self, body: Json, tokens: list[int]) -> Json:
        choice: Json = {"text": self._text([*self._row(tokens, 1)])}
        if self.kind == "vllm" and (width := body.get("prompt_logprobs")):
            choice["prompt_logprobs"] = [
                row and {t: {"logprob": v} for t, v in (row | {token: own}).items()}
                for token, own, row in self._along(tokens, width)
            ]
        elif self.kind == "fireworks" and body.get("logprobs") is True:
            if (width := body["top_logprobs"]) > 5:
                raise ValueError("`top_logprobs` may be at most 5.")
            start = max(len(tokens) - body.get("echo_last", len(tokens)), 0)
            if body.get("return_token_ids"):
                choice["prompt_token_ids"] = tokens
            content = [
                self._entry(token, own or 0)
                | {"top_logprobs": row and [self._entry(*e) for e in row.items()]}
                for token, own, row in self._along(tokens, width, start)
            ]
            choice["logprobs"] = {"content": content}
        elif body.get("echo"):
            choice["logprobs"] = self._echo(self._along(tokens, body["logprobs"]))
        return choice

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self._text([token]), "token_id": token, "logprob": logprob}

    def _echo(self, scored: list[tuple[int, Any, Any]]) -> Json:
        """As SGLang does, it decodes singly, and keeps the last entry of a text."""
        return {
            "tokens": [self._text([token]) for token, *_ in scored],
            "token_logprobs": [own for _, own, _ in scored],
            "top_logprobs": [
                row and {self._text([t]): value for t, value in row.items()}
                for *_, row in scored
            ],
        }
