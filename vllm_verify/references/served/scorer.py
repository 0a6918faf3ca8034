# SPDX-License-Identifier: Apache-2.0
"""Has a reference score tokens, in the dialect that it speaks."""

from asyncio import to_thread
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from vllm_verify.references import is_whole
from vllm_verify.references.served import replies
from vllm_verify.references.served.connection import Connection, Unusable, decode
from vllm_verify.references.served.replies import Choice, Generated, Read, Reply
from vllm_verify.references.served.tokenizer import Tokenizer
from vllm_verify.scores.lists import LARGEST_VOCABULARY
from vllm_verify.wire.logprobs import ID_PREFIX, LogprobTable
from vllm_verify.wire.routes import Route

_BYTES_AN_ENTRY = 1024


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


class Scorer:
    def __init__(
        self, connection: Connection, model: str, tokenizer: Tokenizer, dialect: Dialect
    ) -> None:
        self._connection, self._model = connection, model
        self.tokenizer, self.dialect = tokenizer, dialect
        self._identities: dict[str, Any] = {}

    @property
    def identity(self) -> Any:
        """What the last reply of each route said of its model."""
        return dict(self._identities)

    async def score(
        self, *passages: ScoredPrompt, temperature: float = 1
    ) -> list[LogprobTable]:
        """In one request where it can be, so that one replica scores them all. A row
        has the likeliest tokens, in order and with none left out between them."""
        if len(passages) > 1 and not self.dialect.takes_batches:
            return [(await self.score(p, temperature=temperature))[0] for p in passages]
        options = {"temperature": temperature, "top_p": 1}
        if self.dialect.method is Method.GENERATE:
            return await self._generate(passages, options)
        options |= self.dialect.fields
        reply = await self._complete([passage.tokens for passage in passages], options)
        pairs = zip(reply.choices, passages, strict=True)
        scored = [await self._read(choice, passage) for choice, passage in pairs]
        # Only now, because reading names the cause better. A server may hide a token.
        sent = sum(len(passage.tokens) for passage in passages)
        if reply.usage and reply.usage.prompt_tokens not in (None, 0, sent):
            billed = reply.usage.prompt_tokens
            raise Unusable(f"counted {billed:,} tokens where {sent:,} were sent.")
        return scored

    async def next_text(self, tokens: list[int]) -> str:
        """That of the token which it generates at temperature 0."""
        reply = await self._complete([tokens], {"temperature": 0})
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

    async def _complete(self, batch: list[list[int]], options: dict[str, Any]) -> Reply:
        dialect, prompts = self.dialect, list[Any](batch)
        if not dialect.takes_ids:
            skipped = dialect.start is not None
            prompts = [await self.tokenizer.decode(each[skipped:]) for each in batch]
            options |= {"add_special_tokens": False} if dialect.takes_extras else {}
        prompt = prompts if len(prompts) > 1 else prompts[0]
        body = {"model": self._model, "prompt": prompt, "max_tokens": 1, **options}
        content = await self._buy(Route.COMPLETIONS, body, batch)
        reply = await to_thread(replies.read_reply, content, len(batch))
        self._identities[Route.COMPLETIONS] = reply.model, reply.system_fingerprint
        return reply

    async def _generate(
        self, passages: Sequence[ScoredPrompt], sampling: dict[str, Any]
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
        content = await self._buy(Method.GENERATE, body, batch)
        results = await to_thread(decode, content, list[Generated], Method.GENERATE)
        if len(results) != len(passages):
            raise Unusable("did not give one result for each prompt.")
        self._identities[Method.GENERATE] = results[0].meta_info.weight_version
        return [
            _by_id(await to_thread(replies.read_generated, result, *passage, width))
            for result, passage in zip(results, passages, strict=True)
        ]

    async def _buy(self, path: str, body: Any, batch: list[list[int]]) -> bytes:
        count = sum(map(len, batch))
        most_bytes = 2**16 + count * (self.dialect.width + 2) * _BYTES_AN_ENTRY
        return await self._connection.buy(path, body, count, most_bytes)

    async def _read(self, choice: Choice, passage: ScoredPrompt) -> LogprobTable:
        (tokens, start), width = passage, self.dialect.width
        if reader := _READERS_OF_IDS.get(self.dialect.method):
            return _by_id(await to_thread(reader, choice, *passage, width))
        if (echo := choice.logprobs) is None:
            raise Unusable("gave no `logprobs` for `echo`.")
        names = echo.tokens
        read = await to_thread(replies.read_echo, echo, len(tokens), start, width)
        if all(name.startswith(ID_PREFIX) for name in names):
            _check_echo(names, [f"{ID_PREFIX}{token}" for token in tokens])
            return _with_ids(read, list(map(_id_in, read.names)))

        if echo.token_ids:
            replies.check_ids(echo.token_ids, tokens)
        texts = await self.tokenizer.texts(tokens)
        # A server may drop the space that starts a text.
        names = [texts[0] if names[0] == texts[0].lstrip() else names[0], *names[1:]]
        _check_echo(names, [t if is_whole(t) else None for t in texts])
        ids = await self.tokenizer.ids_of([name.encode() for name in read.names])
        # It may show a part of a character joined to the parts before it.
        read.rows.ids[[not is_whole(text) for text in texts[start - 1 : -1]]] = -1
        return _with_ids(read, ids)


def _check_echo(names: list[str], expected: Sequence[str | None]) -> None:
    for place, (name, own) in enumerate(zip(names, expected, strict=False)):
        if own is not None and name != own:
            raise replies.other_token(place)


def _id_in(name: str) -> int:
    digits = name.removeprefix(ID_PREFIX)
    is_id = name != digits and digits.isascii() and digits.isdigit() and len(digits) < 9
    return int(digits) if is_id else -1


def _by_id(read: Read) -> LogprobTable:
    return _with_ids(read, read.names)


def _with_ids(read: Read, ids: list[int]) -> LogprobTable:
    """It leaves an entry with no id to the tail, and so all less likely ones too."""
    if not all(-1 <= token < LARGEST_VOCABULARY for token in ids):
        raise Unusable("lists a token that no model has.")
    places, logprobs, token = read.rows
    listed = np.array([*ids, -1])[places]
    is_kept = np.logical_and.accumulate(listed >= 0, axis=1)
    return LogprobTable(
        np.where(is_kept, listed, -1), np.where(is_kept, logprobs, -np.inf), token
    )
