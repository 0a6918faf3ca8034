# SPDX-License-Identifier: Apache-2.0
"""The few prompts that a provider may have run in place of the request's."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from vllm_verify.references import Rendering
from vllm_verify.wire import thinking
from vllm_verify.wire.chat_requests import request_as_chat
from vllm_verify.wire.request import Job
from vllm_verify.wire.shapes import Json
from vllm_verify.wire.unknown_fields import TEMPLATE_OPTIONS

DROPPED, IGNORED = "prompt_dropped", "setting_ignored"
_SYSTEM_ROLES = "system", "developer"
_CHAT_FIELDS = "messages", "tools", "continue_final_message", *TEMPLATE_OPTIONS
_NO_QUESTION = "Tell me about something."
# A cut through a word changes the tokens at its edge.
_EDGE_TOKENS = 2
_LEAST_ROUND_LENGTH = 256


class OtherPrompt(NamedTuple):
    tokens: list[int]
    kind: str | None
    """Of the finding. None if it is only another way to follow the request."""
    cause: str = ""


@dataclass
class OtherPrompts:
    job: Job
    rendering: Rendering
    length: int | None
    """The provider's count, where that is not the reference's."""
    shown: list[int] | None
    """The provider's own prompt, where it gives one."""

    async def likeliest(self, most: int) -> list[OtherPrompt]:
        """Those that agree with what the provider says of its prompt."""
        found: list[OtherPrompt] = []
        async for other in self._all():
            tokens = other.tokens
            is_known = tokens in (self._prompt, *(each.tokens for each in found))
            agrees = self.length in (None, len(tokens)) and self.shown in (None, tokens)
            if tokens and agrees and not is_known:
                found.append(other)
            if len(found) == (1 if self.shown else most):
                break
        return found

    async def without_question(self) -> list[int]:
        turns = [{"role": "user", "content": _NO_QUESTION}]
        return await self._templated(self._chat | {"messages": turns, "tools": None})

    async def _all(self) -> AsyncIterator[OtherPrompt]:
        if self._turns:
            for chat, kind, cause in self._with_other_thinking():
                yield OtherPrompt(await self._templated(chat), kind, cause)
            for chat, part in self._with_less():
                yield OtherPrompt(
                    await self._templated(chat), DROPPED, f"It drops {part}."
                )
            yield await self._with_last_turns([], "It drops the oldest turns.")
            if system := [turn for turn in self._turns if _is_system(turn)]:
                cause = "It drops the oldest turns, but not the system turn."
                yield await self._with_last_turns(system, cause)
        async for tokens, where in self._cuts():
            yield OtherPrompt(tokens, DROPPED, f"It cuts the prompt {where}.")

    def _with_other_thinking(self) -> Iterator[tuple[Json, str | None, str]]:
        chat = self._chat
        if switch := thinking.switch_in(self.job.sent):
            yield thinking.with_switch_taken(chat), None, ""
            cause = f"It ignores `{switch.field}`."
            yield thinking.without_switch(chat), IGNORED, cause
            yield thinking.with_thinking(chat, not switch.is_on), IGNORED, cause
        else:
            for is_on, word in (False, "off"), (True, "on"):
                cause = f"It turns thinking {word}, unlike the model's template."
                yield thinking.with_thinking(chat, is_on), IGNORED, cause

    def _with_less(self) -> Iterator[tuple[Json, str]]:
        chat, turns = self._chat, self._turns
        if (rest := [turn for turn in turns if not _is_system(turn)]) != turns:
            yield chat | {"messages": rest}, "the system turn"
        if (plain := list(map(_without_reasoning, turns))) != turns:
            yield chat | {"messages": plain}, "earlier reasoning"
        if chat.get("tools"):
            yield chat | {"tools": None}, "the tools"

    async def _with_last_turns(self, first: list[Json], cause: str) -> OtherPrompt:
        """As many as the provider's count allows, or else from the last question."""
        turns, tokens = self._turns, list[int]()
        starts = [n for n, turn in enumerate(turns) if n and not _is_system(turn)]
        if self.length is None:
            starts = [n for n in starts if turns[n].get("role") == "user"][-1:]
        while starts:  # A binary search.
            middle = len(starts) // 2
            chat = self._chat | {"messages": first + turns[starts[middle] :]}
            tokens = await self._templated(chat)
            if self.length in (None, len(tokens)):
                break
            is_long = len(tokens) > (self.length or 0)
            starts = starts[middle + 1 :] if is_long else starts[:middle]
        return OtherPrompt(tokens, DROPPED, cause)

    async def _cuts(self) -> AsyncIterator[tuple[list[int], str]]:
        prompt = self._prompt
        if self.length is None:  # A context is most often a power of two.
            if (
                kept := 2 ** ((len(prompt) - 1).bit_length() - 1)
            ) >= _LEAST_ROUND_LENGTH:
                yield prompt[-kept:], "from the front"
            return
        if (missing := len(prompt) - self.length) <= _EDGE_TOKENS:
            return
        first, last = await self._ends_of_text()
        starts = {
            0: "from the front",
            first: "from the front",
            self.length // 2: "in the middle",
            last - missing: "from the end",
        }
        if self.shown:
            head, tail = shared_ends(prompt, self.shown)
            if head + tail >= self.length - _EDGE_TOKENS:
                yield self.shown, starts[min(starts, key=lambda at: abs(at - head))]
        for start, where in starts.items():
            if 0 <= start <= self.length:
                yield prompt[:start] + prompt[start + missing :], where

    async def _ends_of_text(self) -> tuple[int, int]:
        """Where the first turn after the system's begins, and the last one ends."""
        turns = [t if _is_system(t) else t | {"content": "§"} for t in self._turns]
        other = await self._templated(self._chat | {"messages": turns}) if turns else []
        head, tail = shared_ends(self._prompt, other)
        return head, len(self._prompt) - tail

    async def _templated(self, chat: Json) -> list[int]:
        """Empty if the template refuses it."""
        if not chat.get("messages"):
            return []
        fields = {name: chat.get(name) for name in _CHAT_FIELDS}
        given = {n: v for n, v in fields.items() if v or n in TEMPLATE_OPTIONS}
        return await self.rendering.templated(given) or []

    @cached_property
    def _chat(self) -> Json:
        return request_as_chat(self.job.route, self.job.sent)

    @property
    def _turns(self) -> list[Json]:
        return self._chat.get("messages") or []

    @property
    def _prompt(self) -> list[int]:
        return self.rendering.prompt or []


def shared_ends(one: list[int], other: list[int]) -> tuple[int, int]:
    """How many tokens they share at the start, and how many more at the end."""
    head = len(commonprefix([one, other]))  # type: ignore[list-item]
    ends: Any = [tokens[head:][::-1] for tokens in (one, other)]
    return head, len(commonprefix(ends))


def _is_system(turn: Json) -> bool:
    return turn.get("role") in _SYSTEM_ROLES


def _without_reasoning(turn: Json) -> Json:
    return {n: value for n, value in turn.items() if not n.startswith("reasoning")}
