# SPDX-License-Identifier: Apache-2.0
"""A reference's own /tokenize and /detokenize."""

import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import pairwise
from typing import Any, Self

import msgspec
import numpy as np

from vllm_verify.client import Cause
from vllm_verify.references import is_whole
from vllm_verify.references.served.connection import (
    Connection,
    ReferenceFailed,
    Refused,
    Unusable,
)
from vllm_verify.references.served.replies import TokenId
from vllm_verify.references.served.tokenizer import Tokenizer
from vllm_verify.scores.lists import LARGEST_VOCABULARY
from vllm_verify.verdicts import BadRequest, CheckFailed, Reason
from vllm_verify.wire.shapes import Json

SAMPLE = "Zoë's 2 cafés:\n\tthey open at 9:45, and close_early()."
_MARK = "Xyzzy"
_TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _MARK}]
_SPECIAL = re.compile(r"<\S+>|\[\S+\]")
_USUAL_SPECIALS = "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"
# In gpt-oss's format, the token that closes an earlier answer also closes a thought.
_HARMONY_HEADER, _HARMONY_ENDS = "<|channel|>final<|message|>", "<|return|><|call|>"
_AT_ONCE = 2048
_LONGEST_PIECE = 256


class _Tokens(msgspec.Struct):
    tokens: list[TokenId]
    max_model_len: int | None = None


class _Text(msgspec.Struct):
    prompt: str = ""
    text: str = ""
    """SGLang's name for it."""


class RemoteTokenizer(Tokenizer):
    """Many tokens go in one call, with a special token between them. No tokenizer
    joins that with its neighbours, so each comes back by itself."""

    def __init__(self, connection: Connection, model: str) -> None:
        self._connection, self._model = connection, model
        self._separator: tuple[int, str] | None = None
        self._texts: dict[int, str] = {}
        self._ids: dict[bytes, int] = {}
        self._noticed: set[int] = set()
        self._signature: Any = None

    @classmethod
    async def find(cls, connection: Connection, model: str) -> Self | None:
        own = cls(connection, model)
        try:
            first = await own._tokenize({"prompt": SAMPLE})
            if not await own.decode(first.tokens):
                return None
        except Unusable:
            return None
        own.context = max(first.max_model_len or 0, 0) or None  # SGLang may say -1.
        own._signature = await own._sign()
        await own._study_template()
        return own

    async def check(self) -> None:
        try:
            if await self._sign() != self._signature:
                raise ReferenceFailed("has changed its tokenizer or its chat template.")
        except ReferenceFailed:
            self._texts, self._ids = {}, {}
            raise

    async def prompt(self, fields: Json) -> list[int]:
        try:
            return (await self._tokenize(fields)).tokens
        except Refused as refusal:
            if refusal.cause is not Cause.REFUSED:
                raise
            await self.check()  # It may refuse everything.
            if refusal.is_for_length:
                raise CheckFailed(Reason.LIMIT_EXCEEDED, refusal.detail) from None
            raise BadRequest(refusal.detail) from None

    async def encode(self, text: str) -> list[int]:
        if not text:
            return []
        return await self.prompt({"prompt": text, "add_special_tokens": False})

    async def decode(self, tokens: Sequence[int]) -> str:
        known = [int(token) for token in tokens if 0 <= token < LARGEST_VOCABULARY]
        if not known:
            return ""
        body = {"model": self._model, "tokens": known, "skip_special_tokens": False}
        try:
            reply = await self._connection.call("/detokenize", body, _Text)
        except Refused as refusal:
            if "vocabulary" in refusal.said:  # To wait would not help.
                raise refusal.of_one_answer() from None
            raise
        return reply.prompt or reply.text

    async def texts(self, tokens: Sequence[int]) -> list[str]:
        texts = await self._learn(tokens)
        return [texts.get(token, "") for token in tokens]

    async def ids_of(self, pieces: Sequence[bytes]) -> list[int]:
        wanted = {p for p in set(pieces) - self._ids.keys() if len(p) <= _LONGEST_PIECE}
        texts = filter(is_whole, (piece.decode(errors="replace") for piece in wanted))
        # A token counts only once /detokenize has given the same text back.
        for batch in self._batches(texts):
            await self._learn(await self._encode_each(batch))
        if wanted - self._ids.keys():  # Not every token is what its own text gives.
            noticed, self._noticed = self._noticed, set()
            await self._learn(noticed)
        return [self._ids.get(piece, -1) for piece in pieces]

    def notice(self, ids: np.ndarray) -> None:
        self._noticed.update(np.unique(ids).tolist())

    async def _tokenize(self, fields: Json) -> _Tokens:
        body = {**fields, "model": self._model}
        return await self._connection.call("/tokenize", body, _Tokens)

    async def _learn(self, tokens: Iterable[int]) -> dict[int, str]:
        texts, ids = self._texts, self._ids
        new = (t for t in set(tokens) - texts.keys() if 0 <= t < LARGEST_VOCABULARY)
        for batch in self._batches(new):
            for token, text in zip(batch, await self._decode_each(batch), strict=True):
                texts[token] = text
                if is_whole(text) and ids.setdefault(text.encode(), token) != token:
                    ids[text.encode()] = -1
        return texts

    def _batches(self, items: Iterable[Any]) -> Iterator[list[Any]]:
        listed, size = list(items), _AT_ONCE if self._separator else 1
        return (listed[start : start + size] for start in range(0, len(listed), size))

    async def _encode_each(self, texts: list[str]) -> list[int]:
        """The tokens of those that are one token."""
        token, text = self._separator or (-1, "")
        tokens = [token, *await self.encode(text.join(texts)), token]
        ends = (place for place, each in enumerate(tokens) if each == token)
        return [tokens[end - 1] for start, end in pairwise(ends) if end == start + 2]

    async def _decode_each(self, tokens: list[int]) -> list[str]:
        if self._separator is None:
            return [await self.decode([token]) for token in tokens]
        separator, text = self._separator
        others = [token for token in tokens if token != separator]
        whole = await self.decode([t for token in others for t in (separator, token)])
        _, *texts = whole.split(text)
        if len(texts) != len(others):
            raise Unusable("gave /detokenize a text that is not that of the tokens.")
        found = dict(zip(others, texts, strict=True))
        return [found.get(token, text) for token in tokens]

    async def _chat_text(self) -> str:
        """Empty for a model with no chat template."""
        try:
            fields = {"messages": _TURNS, "add_generation_prompt": False}
            return await self.decode((await self._tokenize(fields)).tokens)
        except Refused:
            return ""

    async def _sign(self) -> Any:
        sample = await self._tokenize({"prompt": SAMPLE, "add_special_tokens": False})
        if (await self.decode(sample.tokens)).strip() != SAMPLE:
            raise Unusable("does not /detokenize what it has tokenized.")
        chat = await self._chat_text()
        return sample.tokens, "" if str(datetime.now(UTC).year) in chat else chat

    async def _study_template(self) -> None:
        chat = await self._chat_text()
        self.reads_clock = str(datetime.now(UTC).year) in chat
        self.renders_chats = bool(chat)
        closing = await self.encode(chat.partition(_MARK)[2].strip())
        if closing and _SPECIAL.fullmatch(text := await self.decode(closing[:1])):
            self.end_ids, self._separator = frozenset(closing[:1]), (closing[0], text)
            if _HARMONY_HEADER + _MARK in chat:
                self.end_ids = frozenset(await self.encode(_HARMONY_ENDS))
            return
        for text in _USUAL_SPECIALS:
            if len(tokens := await self.encode(text)) == 1:
                self._separator = tokens[0], text
                return
