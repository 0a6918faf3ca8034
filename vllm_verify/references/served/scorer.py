# SPDX-License-Identifier: Apache-2.0
"""Has a reference score tokens, in the dialect that it speaks."""

from asyncio import to_thread
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from vllm_verify.references import is_whole
from vllm_verify.references.served import replies
from vllm_verify.references.served.connection import Connection, Unusable, decode
from vllm_verify.references.served.prompt_rows import without_prompt_rows
from vllm_verify.references.served.replies import Choice, Generated, Reply
from vllm_verify.references.served.tokenizer import Tokenizer
from vllm_verify.scores.lists import LARGEST_VOCABULARY
from vllm_verify.wire.logprobs import ID_PREFIX, LogprobTable
from vllm_verify.wire.routes import Route

_BYTES_AN_ENTRY = 1024
# The rows of a shorter prompt are not worth the trouble of leaving them out.
LONG_PROMPT = 512
_VLLM_TOKENS_ROUTE = "/inference/v1/generate"


class Method(StrEnum):
    """How a server is asked for the logprobs of a prompt."""

    PROMPT_LOGPROBS = "`prompt_logprobs`"
    GENERATE = "/generate"
    """SGLang's own route. Its `echo` names tokens by texts that it decodes singly."""
    ENTRIES = "`echo` with `top_logprobs`"
    ECHO = "`echo`"


@dataclass(frozen=True)
class Dialect:
    method: Method
    takes_ids: bool = True
    takes_extras: bool = True
    """It lets vLLM's own fields pass."""
    start: int | None = None
    """The token that it puts before a text, which is then not sent."""
    width: int = 1
    takes_batches: bool = False

    def __str__(self) -> str:
        return f"{self.method} on a prompt of {'ids' if self.takes_ids else 'text'}"

    @property
    def fields(self) -> dict[str, Any]:
        """For /v1/completions."""
        if self.method is Method.PROMPT_LOGPROBS:
            return {"prompt_logprobs": self.width}
        if self.method is Method.ENTRIES:
            return {"echo": True, "logprobs": True, "top_logprobs": self.width}
        extras = {"return_tokens_as_token_ids": True} if self.takes_extras else {}
        return {"echo": True, "logprobs": self.width, **extras}


_READERS_OF_IDS = {
    Method.PROMPT_LOGPROBS: replies.read_prompt_logprobs,
    Method.ENTRIES: replies.read_entries,
}


class ScoredPrompt(NamedTuple):
    tokens: list[int]
    start: int = 1
    """The first that is scored."""

    @property
    def needed(self) -> int:
        """The tokens that are scored, and the one before them."""
        return len(self.tokens) - self.start + 1

    def last(self, count: int, whole: list[int] | None) -> "ScoredPrompt":
        """For a reply that has only so many rows, and says that it ran `whole`."""
        replies.check_ids(whole or [], self.tokens)
        skipped = max(len(self.tokens) - count, 0)
        return ScoredPrompt(self.tokens[skipped:], self.start - skipped)


class Scorer:
    def __init__(
        self, connection: Connection, model: str, tokenizer: Tokenizer, dialect: Dialect
    ) -> None:
        self._connection, self._model = connection, model
        self.tokenizer, self.dialect = tokenizer, dialect
        self.identities: dict[str, Any] = {}
        """What the last reply of each route said of its model."""

    async def score(
        self, *passages: ScoredPrompt, temperature: float = 1, skips: bool = False
    ) -> list[LogprobTable]:
        """In one request where it can be, so that one replica scores them all. A row
        has the likeliest tokens, in order and with none left out between them.
        With `skips`, the server is asked to leave out the rows before each `start`."""
        method, options = self.dialect.method, {"temperature": temperature, "top_p": 1}
        is_by_tokens_route = skips and method is Method.PROMPT_LOGPROBS
        if len(passages) > 1 and (is_by_tokens_route or not self.dialect.takes_batches):
            score = partial(self.score, temperature=temperature)
            return [(await score(p, skips=skips and p.start > 1))[0] for p in passages]
        if is_by_tokens_route:
            return [await self._by_tokens_route(passages[0], options)]
        if method is Method.GENERATE:
            return await self._generate(passages, options, skips)
        options |= self.dialect.fields
        if skips:
            del options["echo"]
            last = max(passage.needed for passage in passages)
            options |= {"echo_last": last, "return_token_ids": True}
        reply = await self._complete(passages, options)
        scored = [
            await self._read(own, p.last(last, own.prompt_token_ids) if skips else p)
            for own, p in zip(reply.choices, passages, strict=True)
        ]
        # Only now, because reading names the cause better. A server may hide a token.
        sent = sum(len(passage.tokens) for passage in passages)
        if reply.usage and reply.usage.prompt_tokens not in (None, 0, sent):
            billed = reply.usage.prompt_tokens
            raise Unusable(f"counted {billed:,} tokens where {sent:,} were sent.")
        return scored

    async def next_text(self, tokens: list[int]) -> str:
        """That of the token which it generates at temperature 0."""
        reply = await self._complete([ScoredPrompt(tokens)], {"temperature": 0})
        return reply.choices[0].text or ""

    async def sendable(self, tokens: list[int]) -> int:
        """How many of them, from the start, can be sent as they are. A text can carry
        only the one way in which the tokenizer splits it."""
        if self.dialect.takes_ids:
            return len(tokens)
        if self.dialect.start not in (None, tokens[0]):
            return 0
        while tokens:
            again = await self.tokenizer.encode(await self.tokenizer.decode(tokens))
            if again == tokens:
                break
            pairs = enumerate(zip(tokens, again, strict=False))
            shared = next((at for at, (a, b) in pairs if a != b), len(again))
            tokens = tokens[: min(shared, len(tokens) - 1)]
        return len(tokens)

    async def _complete(
        self, passages: Sequence[ScoredPrompt], options: dict[str, Any]
    ) -> Reply:
        dialect, prompts = self.dialect, list[Any](each.tokens for each in passages)
        if not dialect.takes_ids:
            skipped = dialect.start is not None
            prompts = [await self.tokenizer.decode(each[skipped:]) for each in prompts]
            options |= {"add_special_tokens": False} if dialect.takes_extras else {}
        prompt = prompts if len(prompts) > 1 else prompts[0]
        body = {"model": self._model, "prompt": prompt, "max_tokens": 1, **options}
        content = await self._buy(Route.COMPLETIONS, body, passages)
        reply = await to_thread(replies.read_reply, content, len(passages))
        self.identities[Route.COMPLETIONS] = reply.model, reply.system_fingerprint
        return reply

    async def _by_tokens_route(
        self, passage: ScoredPrompt, sampling: dict[str, Any]
    ) -> LogprobTable:
        """vLLM has `prompt_logprob_start` only here, and this only with
        --enable-scale-out."""
        skipped = passage.start - 1
        sampling |= self.dialect.fields | {"max_tokens": 1, "detokenize": False}
        sampling |= {
            "prompt_logprob_start": skipped,
            "skip_reading_prefix_cache": False,
        }
        body = {
            "model": self._model,
            "token_ids": passage.tokens,
            "sampling_params": sampling,
            "return_token_ids": True,
        }
        content = await self._buy(_VLLM_TOKENS_ROUTE, body, [passage])
        reply = await to_thread(decode, content, Choice, _VLLM_TOKENS_ROUTE)
        reply.prompt_logprobs = rows = (reply.prompt_logprobs or [])[skipped:]
        # A release that ignores the start has no true rows for what it has cached.
        if not rows or bytes(rows[0]) != b"null":
            raise Unusable("ignores `prompt_logprob_start`.")
        own = passage.last(passage.needed, reply.prompt_token_ids)
        return await self._read(reply, own)

    async def _generate(
        self, passages: Sequence[ScoredPrompt], sampling: dict[str, Any], skips: bool
    ) -> list[LogprobTable]:
        if ":" in self._model:  # The route would score the model without it.
            raise Unusable("may take the end of the model's name for an adapter.")
        width, batch = self.dialect.width, [passage.tokens for passage in passages]
        body = {
            "model": self._model,
            "input_ids": batch,
            "sampling_params": sampling | {"max_new_tokens": 1},
            "return_logprob": True,
            "logprob_start_len": 0,
            "top_logprobs_num": width,
        }
        if skips:
            body["logprob_start_len"] = [passage.start - 1 for passage in passages]
            body["return_prompt_token_ids"] = True
        content = await self._buy(Method.GENERATE, body, passages)
        results = await to_thread(decode, content, list[Generated], Method.GENERATE)
        if len(results) != len(passages):
            raise Unusable("did not give one result for each prompt.")
        self.identities[Method.GENERATE] = results[0].meta_info.weight_version
        tables = []
        for result, own in zip(results, passages, strict=True):
            own = own.last(own.needed, result.prompt_token_ids) if skips else own
            tables.append(await to_thread(replies.read_generated, result, *own, width))
        return tables

    async def _buy(
        self, path: str, body: Any, passages: Sequence[ScoredPrompt]
    ) -> bytes:
        count = sum(len(passage.tokens) for passage in passages)
        most_bytes = 2**16 + count * (self.dialect.width + 2) * _BYTES_AN_ENTRY
        longest, through = max(passages, key=lambda passage: passage.start), None
        if longest.start > LONG_PROMPT and path == Route.COMPLETIONS:
            kept = 1 + max(passage.needed for passage in passages)  # It generates one.
            through = partial(without_prompt_rows, longest.tokens, kept)
        return await self._connection.buy(path, body, count, most_bytes, through)

    async def _read(self, choice: Choice, passage: ScoredPrompt) -> LogprobTable:
        (tokens, start), width = passage, self.dialect.width
        if reader := _READERS_OF_IDS.get(self.dialect.method):
            return await to_thread(reader, choice, *passage, width)
        if (echo := choice.logprobs) is None:
            raise Unusable("gave no `logprobs` for `echo`.")
        names, count = echo.tokens, len(tokens)
        rows, listed = await to_thread(replies.read_echo, echo, count, start, width)
        if all(name.startswith(ID_PREFIX) for name in names):
            _check_echo(names, [f"{ID_PREFIX}{token}" for token in tokens])
            return _with_ids(rows, list(map(_id_in, listed)))

        if echo.token_ids:
            replies.check_ids(echo.token_ids, tokens)
        texts = await self.tokenizer.texts(tokens)
        # A server may drop the space that starts a text.
        names = [texts[0] if names[0] == texts[0].lstrip() else names[0], *names[1:]]
        _check_echo(names, [t if is_whole(t) else None for t in texts])
        ids = await self.tokenizer.ids_of([name.encode() for name in listed])
        # It may show a part of a character joined to the parts before it.
        rows.ids[[not is_whole(text) for text in texts[start - 1 : -1]]] = -1
        return _with_ids(rows, ids)


def _check_echo(names: list[str], expected: Sequence[str | None]) -> None:
    for place, (name, own) in enumerate(zip(names, expected, strict=False)):
        if own is not None and name != own:
            raise replies.other_token(place)


def _id_in(name: str) -> int:
    digits = name.removeprefix(ID_PREFIX)
    is_id = name != digits and digits.isascii() and digits.isdigit() and len(digits) < 9
    return int(digits) if is_id else -1


def _with_ids(rows: LogprobTable, ids: list[int]) -> LogprobTable:
    """It leaves an entry with no id to the tail, and so all less likely ones too."""
    if not all(-1 <= token < LARGEST_VOCABULARY for token in ids):
        raise Unusable("lists a token that no model has.")
    places, logprobs, token = rows
    listed = np.array([*ids, -1])[places]
    is_kept = np.logical_and.accumulate(listed >= 0, axis=1)
    return LogprobTable(
        np.where(is_kept, listed, -1), np.where(is_kept, logprobs, -np.inf), token
    )
