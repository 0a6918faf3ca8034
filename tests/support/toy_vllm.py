# SPDX-License-Identifier: Apache-2.0
"""Stock vLLM's routes over a toy model, whose logits depend only on the position."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from aiohttp import web

from vllm_verify.samplers import V2, noises
from vllm_verify.scores.gaps import log_sum

Json = dict[str, Any]
MODEL, _VOCAB_SIZE, _PERIOD, _CANDIDATES = "toy", 49_152, 4096, 64
_END, _HONEST_NOISE = 256, 0.03
_TEXTS = [*map(chr, range(_END)), "<|end|>"]
_TEXTS += [f" w{token:05}" for token in range(len(_TEXTS), _VOCAB_SIZE)]
_IDS = {text: token for token, text in enumerate(_TEXTS)}

_random = np.random.default_rng(0)
_WORDS = np.array(
    [_END + 1 + _random.choice(8000, _CANDIDATES, False) for _ in range(_PERIOD)]
)
_LOGITS = np.sort(_random.exponential(size=_WORDS.shape))[:, ::-1]
_LOGITS *= 1 + 2.5 * _random.random((_PERIOD, 1))


def _rows(start: int, count: int, noise: float = 0) -> tuple[np.ndarray, np.ndarray]:
    """The ids and the logprobs at these positions."""
    places = np.arange(start, start + count) % _PERIOD
    logits = _LOGITS[places] + _random.normal(0, noise, (count, _CANDIDATES))
    return _WORDS[places], (logits - log_sum(logits)[:, None]).astype(np.float32)


def _encode(body: Json) -> list[int]:
    turns = (f"{m['role']}: {m['content']}<|end|>" for m in body.get("messages", ()))
    text = body.get("prompt") or "".join(turns)
    if "messages" in body and body.get("add_generation_prompt", True):
        text += "assistant:"
    pieces = re.findall(r"<\|end\|>| w\d{5}|.", text, re.DOTALL)
    return [_IDS.get(piece, ord("?")) for piece in pieces]


def _decode(tokens: list[int]) -> str:
    return "".join(_TEXTS[token] for token in tokens)


def _entry(token: int, logprob: float) -> Json:
    text = _TEXTS[token]
    return {"token": text, "logprob": logprob, "bytes": list(text.encode())}


def _prompt_logprobs(tokens: list[int], width: int) -> Iterator[Json | None]:
    yield None
    ids, logprobs = (column.tolist() for column in _rows(1, len(tokens) - 1))
    for token, *row in zip(tokens[1:], ids, logprobs, strict=True):
        known = dict(zip(*row, strict=True))
        yield {
            each: {
                "logprob": known.get(each, -20.0),
                "rank": rank,
                "decoded_token": _TEXTS[each],
            }
            for rank, each in enumerate(dict.fromkeys([*row[0][:width], token]), 1)
        }


@dataclass
class ToyVllm:
    """It serves as a provider and as a reference."""

    sent: list[str] = field(default_factory=list)
    """Each JSON document of its replies."""

    def app(self) -> web.Application:
        app = web.Application(client_max_size=2**28)
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_post("/detokenize", self._detokenize)
        app.router.add_post("/v1/completions", self._score)
        app.router.add_post("/v1/chat/completions", self._chat)
        return app

    def _dump(self, document: Json) -> str:
        self.sent.append(json.dumps(document, separators=(",", ":")))
        return self.sent[-1]

    def _reply(self, **document: Any) -> web.Response:
        return web.json_response(text=self._dump(document))

    async def _models(self, _: web.Request) -> web.Response:
        return self._reply(data=[{"id": MODEL, "max_model_len": 131_072}])

    async def _tokenize(self, http: web.Request) -> web.Response:
        return self._reply(tokens=_encode(await http.json()))

    async def _detokenize(self, http: web.Request) -> web.Response:
        return self._reply(prompt=_decode((await http.json())["tokens"]))

    async def _score(self, http: web.Request) -> web.Response:
        body, choices = await http.json(), []
        prompts, width = body["prompt"], body.get("prompt_logprobs")
        for index, tokens in enumerate(
            prompts if isinstance(prompts[0], list) else [prompts]
        ):
            text = _TEXTS[_rows(len(tokens), 1)[0][0, 0]]
            rows = width and list(_prompt_logprobs(tokens, width))
            choices.append({"index": index, "text": text, "prompt_logprobs": rows})
        return self._reply(choices=choices)

    async def _chat(self, http: web.Request) -> web.Response:
        body = await http.json()
        prompt, count = _encode(body), body["max_tokens"]
        ids, logprobs = _rows(len(prompt), count, _HONEST_NOISE)
        (noise,) = noises(V2, body.get("seed", 0), len(prompt), ids, _VOCAB_SIZE)
        picks = (logprobs + body.get("temperature", 1) * noise).argmax(1).tolist()
        tokens, positions = [], []
        for pick, *row in zip(picks, ids.tolist(), logprobs.tolist(), strict=True):
            entries = list(zip(*row, strict=True))
            top = [_entry(*entry) for entry in entries[: body.get("top_logprobs", 0)]]
            tokens.append(entries[pick][0])
            positions.append(_entry(*entries[pick]) | {"top_logprobs": top})

        def choice(span: slice, part: str) -> Json:
            own = {"index": 0, part: {"content": _decode(tokens[span])}}
            if body.get("logprobs"):
                own["logprobs"] = {"content": positions[span]}
            if body.get("return_token_ids"):
                own["token_ids"] = tokens[span]
            return own | {"finish_reason": "length" if span.stop == count else None}

        head = {"id": "chatcmpl-" + "0" * 32, "created": 1, "model": MODEL}
        usage = {"prompt_tokens": len(prompt), "completion_tokens": count}
        usage["total_tokens"] = len(prompt) + count
        if not body.get("stream"):
            choices = [choice(slice(count), "message")]
            return self._reply(**head, choices=choices, usage=usage)
        chunks = [{"choices": [choice(slice(n, n + 1), "delta")]} for n in range(count)]
        chunks.append({"choices": [], "usage": usage})  # type: ignore[dict-item]
        events = [*(self._dump(head | chunk) for chunk in chunks), "[DONE]"]
        text = "".join(f"data: {event}\n\n" for event in events)
        return web.Response(text=text, content_type="text/event-stream")
