# SPDX-License-Identifier: Apache-2.0
"""A file of a chat reference's answers, which stands in for it."""

import asyncio
import json
from collections.abc import Iterable
from datetime import datetime
from typing import Literal, Self

from pydantic import BaseModel, Field, ValidationError, field_validator

from vllm_verify.references import Reference
from vllm_verify.references.chat import GreedyRendering, is_greedy_chat
from vllm_verify.references.chat.greedy_answer import GreedyAnswer
from vllm_verify.references.chat.live import ChatReference
from vllm_verify.references.chat.requests import question_of
from vllm_verify.references.served.listing import ModelNames, ServedModel
from vllm_verify.result import BaselinePlace
from vllm_verify.saved.text import Unreadable, open_text
from vllm_verify.verdicts import CheckFailed, Reason
from vllm_verify.wire.canonical import hash_value
from vllm_verify.wire.request import Job
from vllm_verify.wire.shapes import Json

FORMAT = 1
MAX_QUESTIONS = 2000
_MOST_CHARACTERS, _AT_ONCE = 2**27, 8

Prompt = tuple[Json, int]
"""A question, and the most tokens of its answer."""


class Question(BaseModel):
    request: Json
    """A chat request, less its model, its limit and how tokens are drawn."""
    answer: GreedyAnswer

    @field_validator("request")
    @classmethod
    def _has_messages(cls, request: Json) -> Json:
        if not isinstance(request.get("messages"), list):
            raise ValueError("it must have `messages`")
        return question_of(request)


async def ask_for_baseline(
    reference: ChatReference, prompts: Iterable[Prompt]
) -> tuple[list[Question], CheckFailed | None]:
    """What has been paid for is kept, beside the last failure."""
    questions: list[Question] = []
    failures: list[CheckFailed] = []
    left = iter(prompts)

    async def ask_each() -> None:
        for request, limit in left:
            try:
                answer = await reference.answer_to(request, limit)
                questions.append(Question(request=request, answer=answer))
            except CheckFailed as failure:
                failures.append(failure)
                if failure.reason is Reason.REFERENCE_FAILED:
                    return

    await asyncio.gather(*(ask_each() for _ in range(_AT_ONCE)))
    return questions, failures[-1] if failures else None


class Baseline(BaseModel):
    object: Literal["baseline"]
    format: Literal[1]
    model: str
    created_at: datetime
    noise_nats: float = Field(ge=0, le=10)
    questions: list[Question] = Field(min_length=1, max_length=MAX_QUESTIONS)
    """Those that tell most come first."""

    @classmethod
    def load(cls, path: str) -> Self:
        try:
            with open_text(path) as file:
                text = file.read(_MOST_CHARACTERS + 1)
            if len(text) > _MOST_CHARACTERS:
                raise Unreadable(f"It is over the limit of {_MOST_CHARACTERS:,} bytes.")
            match fields := json.loads(text):
                case {"object": "baseline", "format": int(own)} if own > FORMAT:
                    raise Unreadable(f"It has format {own}, of a newer vllm-audit.")
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"])) or "its content"
            problem = f"`{place}` is wrong: {first['msg']}."
        except (ValueError, RecursionError) as error:
            problem = f"It is not JSON, or is cut short: {error}."
        except Unreadable as error:
            problem = str(error)
        raise Unreadable(f"{path} cannot be used as a baseline. {problem}")


class BaselineReference(Reference):
    def __init__(self, baseline: Baseline, names: ModelNames) -> None:
        self.baseline, self._names = baseline, names
        self._model = ServedModel(baseline.model)
        self.model = names.in_requests(self._model)
        keys = [hash_value(question.request) for question in baseline.questions]
        self._indexes = {key: index for index, key in enumerate(keys)}
        self.id = hash_value(keys)[:16]

    async def render(self, job: Job, request: Json) -> GreedyRendering:
        self._names.check(job, self._model)
        questions, index = self.baseline.questions, None
        if is_greedy_chat(job):
            index = self._indexes.get(hash_value(question_of(request, job.route)))
        place = BaselinePlace(id=self.id, size=len(self._indexes), index=index)
        answer = None if index is None else questions[index].answer
        return GreedyRendering(answer, self.baseline.noise_nats, place)

    def unasked(self, asked: set[int]) -> list[Question]:
        own = sorted(set(self._indexes.values()) - asked)
        return [self.baseline.questions[index] for index in own]
