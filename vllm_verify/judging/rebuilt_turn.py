# SPDX-License-Identifier: Apache-2.0
"""Writes an answer again as the model may have, with what its parsers took out. The
chat template knows how: it writes earlier answers into a prompt in just that way."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from os.path import commonprefix

from vllm_verify.judging import harmony
from vllm_verify.judging.layout import find_spans, parsed_arguments
from vllm_verify.references import Rendering, Vocabulary
from vllm_verify.wire.chat_requests.parts import tool_call
from vllm_verify.wire.message import Message
from vllm_verify.wire.shapes import Json

# These stand in for the texts, which a template would trim or take apart.
_REASONING, _CONTENT = "XyzzyReasoning", "XyzzyContent"
_QUESTION = {"role": "user", "content": "Hi"}
# Mistral's templates take only an id of nine letters and digits. Kimi's write a call's
# id in place of its name, and count all calls of the chat.
_CALL_ID, _NAMING_ID = "call{index:05}", "functions.{name}:{number}"
_THINKING = "<think>", "</think>"
_PIECE = re.compile(r"<[^<>]*>|\w+|\S")
# What a template's own indentation has left before a tag, or before a text.
_INDENT = re.compile(r"(?:\A|(?<=>))\n*+ \s*+(?=<|Xyzzy)")
# How much a prompt may have of an answer's start, or a turn after its end token.
_LONGEST_MARKUP = 64


@dataclass
class RebuiltTurn:
    message: Message
    rendering: Rendering
    vocabulary: Vocabulary
    is_cut: bool
    """By the token limit."""
    earlier_calls: int = 0

    async def spellings(self) -> list[str]:
        """The likeliest first. None, if there is no markup or it is not known."""
        message = self.message
        if self.rendering.prompt_end == harmony.NEXT_TURN:
            return list(harmony.spellings(message))
        if not (message.reasoning or message.tool_calls):
            return []
        if (frame := await self._frame()) is None:
            if message.tool_calls:
                return []
            frame = _CONTENT * bool(message.content)
        frames = await self._with_thought(frame)
        frames = [_INDENT.sub("", each) for each in frames] + frames
        texts = (
            self._filled(respelt, is_tight)
            for each, is_tight in product(frames, (False, True))
            for respelt in self._respelt(each)
        )
        return list(dict.fromkeys(texts))

    async def _frame(self, call_id: str = _CALL_ID) -> str | None:
        """What follows the prompt, up to the end token."""
        content, reasoning, calls = self.message
        if (fields := self._chat(call_id)) is None:
            return None
        asking = {"messages": [_QUESTION], "add_generation_prompt": True}
        prompt = await self.rendering.templated(fields | asking)
        if not prompt or not (whole := await self.rendering.templated(fields)):
            return None
        texts = [await self.vocabulary.decode(tokens) for tokens in (prompt, whole)]
        unshared, frame = _after_what_is_shared(*texts)
        if len(unshared) > _LONGEST_MARKUP:
            return None
        if not calls:
            last = _CONTENT if content else _REASONING
            return "".join(frame.partition(last)[:2]) if last in frame else None
        ends = await self.vocabulary.texts(sorted(self.rendering.end_ids))
        for end in filter(None, ends):
            if end in frame[-_LONGEST_MARKUP:]:
                frame = frame.rpartition(end)[0]
        if not (spans := find_spans(frame, Message("", "", calls))):
            has_id = call_id == _CALL_ID and _CALL_ID.format(index=0) in frame
            return await self._frame(_NAMING_ID) if has_id else None
        frame = frame[: spans[-1].end] if self.is_cut else frame.rstrip()
        if content and _CONTENT not in frame:  # Some templates have no room for both.
            return None if _REASONING in frame else _CONTENT + frame
        return frame

    def _chat(self, call_id: str) -> Json | None:
        """A short one will do, since a turn looks the same after any."""
        content, reasoning, calls = self.message
        turn: Json = {"role": "assistant", "content": _CONTENT * bool(content)}
        fields = {"messages": [_QUESTION, turn], "add_generation_prompt": False}
        if reasoning:
            turn["reasoning"] = _REASONING
        for index, (name, arguments) in enumerate(calls):
            if (parsed := parsed_arguments(arguments)) is None:
                return None
            number = self.earlier_calls + index
            own_id = call_id.format(name=name, index=index, number=number)
            call = tool_call(own_id, name, json.dumps(parsed))
            turn.setdefault("tool_calls", []).append(call)
        if calls:
            fields["tools"] = list(map(_stand_in, dict.fromkeys(c.name for c in calls)))
        return fields

    async def _with_thought(self, frame: str) -> list[str]:
        """Many templates drop an earlier answer's reasoning, or leave an empty one."""
        rendering, vocabulary = self.rendering, self.vocabulary
        opening, closing = markers = rendering.reasoning_markers or _THINKING
        empty = r"\A\s*(?:{})?\s*{}\s*".format(*map(re.escape, markers))
        bare = re.sub(empty, "", frame)
        if not self.message.reasoning:
            return [bare, frame]
        if _REASONING not in frame:
            is_known = rendering.reasoning_markers is not None
            if not (is_known or len(await vocabulary.encode(closing)) == 1):
                return [_REASONING + bare]
            frame = f"{opening}\n{_REASONING}" + (bare and f"\n{closing}\n\n{bare}")
        # Some parsers need no opening, and take the answer's start for reasoning.
        unopened = frame[frame.index(_REASONING) :]
        is_open = await opens_a_thought(rendering, vocabulary)
        return [unopened] if is_open else [frame, unopened]

    def _respelt(self, frame: str) -> Iterator[str]:
        """With arguments in JSON as the template has them, as delivered, and tight."""
        yield frame
        delivered = tight = frame
        for _, arguments in self.message.tool_calls:
            parsed = parsed_arguments(arguments)
            usual = json.dumps(parsed, ensure_ascii=False)
            delivered = delivered.replace(usual, arguments.strip() or usual)
            own = json.dumps(parsed, ensure_ascii=False, separators=(",", ":"))
            tight = tight.replace(usual, own)
        yield from (delivered, tight)

    def _filled(self, frame: str, is_tight: bool) -> str:
        """Some parsers trim a text. If it has blanks at an edge, they are the model's.
        Otherwise the template's may be, or with `is_tight` there were none."""
        content, reasoning, _ = self.message
        done = ""
        for mark, text in (_REASONING, reasoning), (_CONTENT, content):
            if text:
                before, _, frame = frame.partition(mark)
                done += before.rstrip() if is_tight or text[0].isspace() else before
                done += text
                frame = frame.lstrip() if is_tight or text[-1].isspace() else frame
        return done + frame


async def opens_a_thought(rendering: Rendering, vocabulary: Vocabulary) -> bool:
    """Whether the prompt does, so that the answer begins with its reasoning."""
    opening, _ = rendering.reasoning_markers or _THINKING
    ending = await vocabulary.decode((rendering.prompt or [])[-8:])
    return bool(opening) and ending.rstrip().endswith(opening)


def _after_what_is_shared(asked: str, whole: str) -> tuple[str, str]:
    """By whole tags and words. A template may indent the two in other ways."""
    ends = 0, 0
    for own, other in zip(_PIECE.finditer(asked), _PIECE.finditer(whole), strict=False):
        if own[0] != other[0]:
            break
        ends = own.end(), other.end()
    asked, whole = asked[ends[0] :], whole[ends[1] :]
    blanks = commonprefix([asked.removesuffix(asked.lstrip()), whole])
    return asked.removeprefix(blanks), whole.removeprefix(blanks)


def _stand_in(name: str) -> Json:
    parameters = {"type": "object", "properties": {}}
    function = {"name": name, "description": "", "parameters": parameters}
    return {"type": "function", "function": function}
