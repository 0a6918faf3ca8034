# SPDX-License-Identifier: Apache-2.0
"""A reference's own greedy answer, with the likeliest tokens at each position."""

import math
import re
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, model_validator

from vllm_verify.references.served.connection import Unusable
from vllm_verify.verdicts import BadRequest, CheckFailed
from vllm_verify.wire.bare import BareAnswer, read_bare_answer
from vllm_verify.wire.logprobs import LOGPROB_FLOOR, MAX_TOP_LOGPROBS, Logprobs
from vllm_verify.wire.message import HIDDEN_REASONING, Message

MAX_TOKENS = 256
# Rounding can take a list's probabilities a little past 1.
_MOST_MASS = 1.05
_THOUGHT = re.compile(r"\s*<think>(.*?)(?:</think>(.*))?", re.DOTALL)

_Logprob = Annotated[float, Field(allow_inf_nan=False, le=0.01)]
Listing = list[tuple[str, _Logprob]]
"""The text and the logprob of each token, the likeliest first."""


class GreedyAnswer(BaseModel):
    """A part of a character is written as U+FFFD."""

    reasoning: str = ""
    content: str
    hides_reasoning: bool = False
    prompt_tokens: int | None = Field(None, ge=0)
    completion_tokens: int | None = Field(None, ge=0)
    tokens: list[str] = Field(max_length=2 * MAX_TOKENS)
    top_logprobs: list[Annotated[Listing, Field(max_length=MAX_TOP_LOGPROBS)]]

    @model_validator(mode="after")
    def _has_a_list_for_each_token(self) -> Self:
        if len(self.tokens) != len(self.top_logprobs):
            raise ValueError("it must have a list for each token")
        return self

    @classmethod
    def of_reply(cls, reply: Any) -> Self:
        """Or it raises Unusable, with what is wrong with the reference."""
        try:
            answer = read_bare_answer(_with_one_list(reply))
        except (BadRequest, CheckFailed) as error:
            raise Unusable(f"gave a chat reply that is unreadable: {error}") from None
        tokens, lists = lists_of(answer.logprobs)
        if not any(len(entries) > 1 for entries in lists):
            raise Unusable(
                "gives no `top_logprobs` on its chat route, or none beside the token "
                "that it picks."
            )
        for entries in lists:
            if sum(math.exp(min(value, 1)) for _, value in entries) > _MOST_MASS:
                raise Unusable("lists probabilities that add up to more than 1.")
        reasoning, content = parts_of(answer.message)
        return cls(
            reasoning=reasoning,
            content=content,
            hides_reasoning=hides_reasoning(answer),
            prompt_tokens=answer.usage and answer.usage.prompt_tokens,
            completion_tokens=answer.usage and answer.usage.completion_tokens,
            tokens=tokens[:MAX_TOKENS],
            top_logprobs=[
                [(text, round(min(value, 0), 4)) for text, value in entries]
                for entries in lists[:MAX_TOKENS]
            ],
        )


def parts_of(message: Message) -> tuple[str, str]:
    """Its reasoning and its content. A server with no parser leaves both in one."""
    reasoning, content = message.reasoning, message.content
    if not reasoning and (found := _THOUGHT.fullmatch(content)):
        reasoning, content = found[1], found[2] or ""
    reasoning, content = (
        text.encode(errors="replace").decode().lstrip() for text in (reasoning, content)
    )
    return reasoning, content


def hides_reasoning(answer: BareAnswer) -> bool:
    is_counted = answer.reasoning_tokens > 2 and not parts_of(answer.message)[0]
    return is_counted or HIDDEN_REASONING in answer.extras.unchecked


def lists_of(logprobs: Logprobs) -> tuple[list[str], list[Listing]]:
    """Less the entries that a filter has cut. Token ids give none."""
    if logprobs.has_ids:
        return [], []
    entries = zip(map(_text, logprobs.top_tokens), logprobs.top_logprobs, strict=True)
    lists = []
    for count in logprobs.counts:
        own = (next(entries) for _ in range(count))
        kept = [entry for entry in own if entry[1] > LOGPROB_FLOOR]
        lists.append(sorted(kept, key=lambda entry: -entry[1]))
    return list(map(_text, logprobs.tokens)), lists


def _text(token: Any) -> str:
    return token.decode(errors="replace")


def _with_one_list(reply: Any) -> Any:
    """DeepSeek lists the tokens of the reasoning apart."""
    match reply:
        case {"choices": [{"logprobs": {"reasoning_content": [*first]} as own}]}:
            own["content"] = first + (own.get("content") or [])
    return reply
