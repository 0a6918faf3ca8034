# SPDX-License-Identifier: Apache-2.0
"""What the validator needs from a route. Only routes/ knows which one it serves."""

import copy
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, replace
from enum import Enum
from itertools import accumulate, pairwise
from types import NoneType
from typing import Any, NamedTuple, Self

import msgspec

import vllm.envs as envs
from vllm.engine.protocol import EngineClient
from vllm.entrypoints.openai.validation.profile import Profile
from vllm.inputs import EngineInput
from vllm.lora.request import LoRARequest
from vllm.sampling_params import SamplingParams
from vllm.v1.deterministic.executing.header import artifact_header
from vllm.v1.engine import EngineCoreRequest
from vllm_verify.wire.message import Message

_IMMUTABLE = NoneType, int, float, str, Enum, frozenset


class Detokenized(NamedTuple):
    """An answer's tokens, after the detokenizer and the stop rules."""

    tokens: list[int]
    """Up to the one that ends the answer."""
    texts: list[str]
    """The text that each of them releases."""
    stop_reason: str | None
    """Why the answer ends there, or None if nothing but a length limit would."""

    def in_steps(
        self, sizes: tuple[int, ...]
    ) -> Iterator[tuple[str, list[int], str | None]]:
        """The text, tokens and finish reason of each step, as the engine gives them."""
        for start, end in pairwise(accumulate(filter(None, sizes), initial=0)):
            reason = (self.stop_reason or "length") if end == len(self.tokens) else None
            yield "".join(self.texts[start:end]), self.tokens[start:end], reason


class ParserTimedOut(Exception):
    def __init__(self, left: Message) -> None:
        self.left = left
        """What the parser left when it gave up."""


@dataclass(frozen=True, kw_only=True)
class Rendered:
    """A request as this server would run it, and how its route would deliver it."""

    request: Any
    """The route's own request object, or the SamplingParams that were given offline."""
    profile: Callable[[], Awaitable[Profile]]
    """This server's."""
    engine: EngineClient
    engine_input: EngineInput
    lora: LoRARequest | None
    params: SamplingParams
    """As the route hands them to the engine."""
    resolved: EngineCoreRequest
    """As the engine runs it: with end-of-sequence ids and a grammar backend."""
    is_streamed: bool = False
    has_parser: bool = False
    role: str = "assistant"
    echo: str = ""
    """What the route puts before the answer's own text."""
    uses_tools: bool = False
    has_remote_media: bool = False
    hides_reasoning: bool = False
    cuts_special_tokens: bool = False
    """Whether a truncation could reach the tokens that the tokenizer adds."""

    @property
    def prompt_token_ids(self) -> list[int]:
        return self.resolved.prompt_token_ids or []

    @property
    def model_names(self) -> list[str]:
        """What another server of this model may call it, if a request does not."""
        config = self.engine.model_config
        return [str(config.served_model_name), config.model]

    @property
    def room(self) -> int:
        """How many tokens the context has left for an answer."""
        return self.engine.model_config.max_model_len - len(self.prompt_token_ids)

    @property
    def resolved_params(self) -> SamplingParams:
        assert self.resolved.sampling_params is not None
        return self.resolved.sampling_params

    async def with_sampling(self, values: dict[str, Any]) -> Self:
        """The same request with other sampling values."""
        params = SamplingParams(**msgspec.structs.asdict(self.params) | values)
        resolved = await resolve(self.engine, self.engine_input, params, self.lora)
        return replace(self, params=params, resolved=resolved)

    def header(self) -> dict[str, Any]:
        """The header that this server would put on its own answer."""
        params = copy.copy(self.resolved_params)
        params.inference_id, params.seed = self.request.inference_id, self.request.seed
        return artifact_header(params, self.prompt_token_ids, self.engine.vllm_config)

    def tool_fields(self) -> dict[str, Any]:
        """The request's `tools` and `tool_choice`, as JSON has them."""
        return {}

    async def templated(self, chat: dict[str, Any]) -> list[int] | None:
        """As the judge's `Rendering.templated`."""
        return None

    def generate_kwargs(self) -> dict[str, Any]:
        """The route's further arguments to `EngineClient.generate`."""
        return {}

    def messages(
        self, detokenized: Detokenized, chunk_sizes: tuple[int, ...] | None
    ) -> Iterator[Message]:
        """Each message that the route could deliver, the unstreamed one last.

        In place of that one, it may raise ParserTimedOut.
        """
        # A relay may have joined or split the chunks. No signature covers that.
        if self.is_streamed:
            for sizes in filter(None, (chunk_sizes, (1,) * len(detokenized.tokens))):
                yield self.parse_stream(detokenized, sizes)
        # Parsers swallow their timeouts. `regex` counts the whole process's CPU time.
        start = time.process_time()
        message = self.parse_whole(detokenized)
        seconds = time.process_time() - start
        is_slow = seconds >= envs.VLLM_TOOL_PARSE_REGEX_TIMEOUT_SECONDS
        if is_slow and self.has_parser and self.uses_tools and not message.tool_calls:
            raise ParserTimedOut(message)
        yield message

    def parse_whole(self, detokenized: Detokenized) -> Message:
        return Message("".join(detokenized.texts), "", ())

    def parse_stream(self, detokenized: Detokenized, sizes: tuple[int, ...]) -> Message:
        return self.parse_whole(detokenized)

    def finish_reason(self, stop_reason: str, message: Message) -> str:
        """What the route calls the engine's `stop_reason`."""
        return stop_reason

    def relabellings(self, stop_reason: str, message: Message) -> set[str]:
        """What a gateway may call it instead."""
        # LiteLLM says `stop` for any reason that OpenAI lacks, such as `repetition`.
        labels = set() if stop_reason == "length" else {"stop"}
        return labels | {"tool_calls"} if message.tool_calls else labels


def own_copy(params: SamplingParams) -> SamplingParams:
    """A quicker deep copy, since few fields can be changed in place."""
    clone = copy.copy(params)
    for name, value in msgspec.structs.asdict(params).items():
        if not isinstance(value, _IMMUTABLE):
            setattr(clone, name, copy.deepcopy(value))
    return clone


async def resolve(
    engine: EngineClient,
    engine_input: EngineInput,
    params: SamplingParams,
    lora: LoRARequest | None,
) -> EngineCoreRequest:
    return await engine.input_processor.process_inputs_async(
        "validation",
        engine_input,
        own_copy(params),
        supported_tasks=("generate",),
        lora_request=lora,
    )
