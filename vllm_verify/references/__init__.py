# SPDX-License-Identifier: Apache-2.0
"""A reference is whatever gives the real model's logprobs along an answer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from vllm_verify.scores.lists import LARGEST_VOCABULARY, Lists
from vllm_verify.verdicts import CheckFailed
from vllm_verify.wire.choices import Answer
from vllm_verify.wire.request import Job

BROKEN = "\ufffd"


def is_whole(text: str) -> bool:
    """A part of a character is shown as nothing, or as a broken one."""
    return bool(text) and BROKEN not in text


class Vocabulary(ABC):
    """The real model's tokenizer. A reference's failure raises CheckFailed."""

    @abstractmethod
    async def encode(self, text: str) -> list[int]:
        """With no start token added."""

    @abstractmethod
    async def decode(self, tokens: Sequence[int]) -> str:
        """With special tokens spelt out."""

    @abstractmethod
    async def texts(self, tokens: Sequence[int]) -> list[str]:
        """Of each token by itself. A part of a character may be empty, or broken."""

    @abstractmethod
    async def ids_of(self, pieces: Sequence[bytes]) -> list[int]:
        """The token that is just those bytes, or -1."""


@dataclass(kw_only=True)
class Rendering(ABC):
    """One request, as a reference would run it."""

    prompt: list[int] | None = None
    """None if the reference cannot say, as a recorded replay may not."""
    prompt_length: int | None = None
    vocabulary: Vocabulary | None = None
    vocab_size: int = LARGEST_VOCABULARY
    context: int | None = None
    """The most tokens that the prompt and the answer may have."""
    defaults: Mapping[str, float] = field(default_factory=dict)
    """The model's own sampling values, for those that a request leaves out."""
    end_ids: frozenset[int] = frozenset()
    """The tokens that end an answer. Empty if they are not known."""
    model_names: Sequence[str] = ()
    """Its own, where a request need not name its model."""
    reads_clock: bool = False
    """Whether the chat template may put today's date in the prompt."""
    profile: str | None = None
    """The hash that a caller may pin. Only the fork has one."""
    keeps_pins: bool = True
    """Whether an executor with that profile must draw as stock vLLM does."""
    has_remote_media: bool = False
    cuts_special_tokens: bool = False
    """Whether a truncation could reach the tokens that the tokenizer adds."""
    echo: str = ""
    """What the route puts before the answer's own text."""
    prompt_end: str = ""
    """The text of its last two tokens, which shows how an answer begins."""
    reasoning_markers: tuple[str, str] | None = None
    """What a parser takes out around the reasoning."""
    other_readings: Sequence["Rendering"] = ()
    """What else the reference's lists may mean. An answer need fit only one."""
    scores_other_prompts: bool = False
    """Whether the result of `with_prompt` can `score`."""
    noise_nats: float = 0
    """How far the reference is from itself, if that has been measured."""

    def with_prompt(self, prompt: list[int]) -> Self:
        """The same request, had the provider run those tokens."""
        return replace(self, prompt=prompt, prompt_length=len(prompt))

    async def check_delivery(
        self, answer: Answer, tokens: list[int]
    ) -> list[CheckFailed] | None:
        """By the executor's own stop rules and parsers, if the reference has them."""
        return None

    async def templated(self, chat: dict[str, Any]) -> list[int] | None:
        """The tokens of other `messages`, with their `tools` and their
        `add_generation_prompt`, under this request's template and its options. None if
        there is no template, or it refuses them."""
        return None

    @abstractmethod
    async def score(self, tokens: list[int], listed: np.ndarray) -> Lists:
        """The lists along an answer. `listed` is [n, any] more ids whose logprobs
        are of use, padded with -1. A reference need not give those. It gives
        fewer rows if it can score only the answer's start."""


class Reference(ABC):
    @abstractmethod
    async def render(self, job: Job, request: dict[str, Any]) -> Rendering:
        """`request` is the job's, as it was sent. The caller's mistake raises
        BadRequest, and the reference's own failure CheckFailed of fault `validator`."""
