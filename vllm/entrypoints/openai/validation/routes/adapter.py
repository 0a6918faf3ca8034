# SPDX-License-Identifier: Apache-2.0
"""What the adapters of all routes have in common."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, TypeVar

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.validation.profile import Profile
from vllm.entrypoints.openai.validation.rendered import Rendered, resolve
from vllm.entrypoints.openai.validation.routes.commitment import (
    commit_request,
    has_remote_media,
)
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.utils.api_utils import get_max_tokens
from vllm.exceptions import GracefulHTTPError
from vllm.inputs import EngineInput
from vllm.lora.request import LoRARequest
from vllm.renderers.inputs.preprocess import (
    extract_prompt_components,
    extract_prompt_len,
)
from vllm.sampling_params import SamplingParams
from vllm.v1.deterministic.executing.admission import (
    check_inference_id,
    check_logprobs_mode,
    check_ranges,
    check_some_token_is_allowed,
    refuse_conflicts,
    require_flag,
)
from vllm_verify.wire.routes import MAX_CHOICES, Route

T = TypeVar("T")

_TEMPLATE_OPTIONS = "chat_template", "chat_template_kwargs", "reasoning_effort"
_TRUNCATION_OPTIONS = "truncate_prompt_tokens", "truncation_side", "add_special_tokens"


class RouteAdapter(ABC):
    """`handler` is upstream's, and `request` is always of the route's own class."""

    route: Route
    request_class: Any
    parser_class: Any = None

    def __init__(
        self,
        handler: Any,
        profile: Callable[[], Awaitable[Profile]],
        tool_strict_level: str | None = None,
    ) -> None:
        """`profile` is the server's, which is the same on every route."""
        self.handler, self.profile = handler, profile
        self.tool_strict_level = tool_strict_level
        self.context: int = handler.model_config.max_model_len

    @abstractmethod
    async def render(self, request: Any, model: str | None = None) -> Rendered:
        """Raises what the route would answer with, for a request that it refuses.
        `model` is this server's name for the one that the request names."""

    def conflicts(self, request: Any) -> dict[str, object]:
        """By name, whatever would leave the answer without a fixed input or draw."""
        return {}

    def read_request(self, fields: Any) -> Any:
        """It may be slow, so call it off the loop."""
        request = self.request_class.model_validate(fields)
        refuse_conflicts("inference_id", self.conflicts(request))
        return request

    async def admit(self, request: Any, wants_logprobs: bool) -> ErrorResponse | None:
        """Commit to a request that is about to be served, or refuse it. The engine
        refuses most of this too, but by then a stream has said 200."""
        config = self.handler.engine_client.vllm_config
        check_logprobs_mode(request.logprobs_mode, wants_logprobs, config)
        if request.inference_id is not None:
            require_flag("inference_id")
            is_many = (vars(request).get("n") or 1) > MAX_CHOICES
            conflicts = self.conflicts(request) | {f"`n` above {MAX_CHOICES}": is_many}
            refuse_conflicts("inference_id", conflicts)
        if request.profile and request.profile != (own := await self.profile()).sha256:
            refusal = self.handler.create_error_response(
                own.not_pinned, "ConflictError", HTTPStatus.CONFLICT, param="profile"
            )
            return refusal.model_copy(update={"profile": own.model_dump()})
        if request.inference_id is not None:
            check_inference_id(request.seed, request.inference_id)
            check_ranges(request)
            request._commitment = commit_request(request, self.route)
            if request.stream and vars(request).get("allowed_token_ids"):
                rendered = await self.render(request.model_copy(deep=True))
                check_some_token_is_allowed(rendered.resolved_params, config)
        return None

    def label_header(self, header: dict[str, Any], request: Any) -> dict[str, Any]:
        """Add what the route knows and the engine does not."""
        setup = header["setup"] | (request._commitment or {})
        if tool_parser := self.parser_class and self.parser_class.tool_parser_cls:
            setup["tool_parser"] = tool_parser.__name__
            if request.tools and self.tool_strict_level:
                setup["tool_strict_level"] = self.tool_strict_level
        return {**header, "model": request.model or header["model"], "setup": setup}

    async def find_model(
        self, request: Any, model: str | None, **options: bool
    ) -> LoRARequest | None:
        """The first step of `render`. It returns the adapter, if the name is one's."""
        request._commitment = commit_request(request, self.route)
        served = request.model_copy(update={"model": model or request.model})
        or_raise(await self.handler._check_model(served))
        return self.handler._maybe_get_adapters(served, **options)

    def sampling_params(
        self,
        request: Any,
        engine_input: EngineInput,
        max_tokens: int | None,
        truncate_prompt_tokens: int | None,
    ) -> SamplingParams:
        """For one choice, with no draw of its own."""
        handler = self.handler
        limit = get_max_tokens(
            self.context,
            max_tokens,
            extract_prompt_len(handler.model_config, engine_input),
            handler.default_sampling_params,
            handler.override_max_tokens,
            truncate_prompt_tokens=truncate_prompt_tokens,
        )
        params = request.to_sampling_params(limit, handler.default_sampling_params)
        params.inference_id, params.n = None, 1
        return params

    async def common_fields(
        self,
        request: Any,
        engine_input: EngineInput,
        params: SamplingParams,
        lora: LoRARequest | None,
    ) -> dict[str, Any]:
        """Of a RenderedOnRoute."""
        engine = self.handler.engine_client
        return {
            "engine": engine,
            "engine_input": engine_input,
            "lora": lora,
            "params": params,
            "resolved": await resolve(engine, engine_input, params, lora),
            "is_streamed": bool(request.stream),
            "has_parser": self.parser_class is not None,
            "has_remote_media": has_remote_media(request),
            "cuts_special_tokens": all(map(vars(request).get, _TRUNCATION_OPTIONS)),
            "profile": self.profile,
            "adapter": self,
            "request": request,
        }


@dataclass(frozen=True, kw_only=True)
class RenderedOnRoute(Rendered):
    adapter: RouteAdapter

    def tool_fields(self) -> dict[str, Any]:
        return self.request.model_dump(include={"tools", "tool_choice"})

    async def templated(self, chat: dict[str, Any]) -> list[int] | None:
        handler, request = self.adapter.handler, self.request
        renderer = handler.online_renderer
        options = {name: getattr(request, name, None) for name in _TEMPLATE_OPTIONS}
        try:
            other = ChatCompletionRequest.model_validate(options | chat)
            rendered = await renderer.render_chat(other, skip_mm_cache=True)
        except Exception:  # A template may raise anything, at what an executor wrote.
            return None
        if isinstance(rendered, ErrorResponse):
            return None
        _, (engine_input,) = rendered
        return extract_prompt_components(handler.model_config, engine_input).token_ids

    def header(self) -> dict[str, Any]:
        return self.adapter.label_header(super().header(), self.request)


def or_raise(result: T | ErrorResponse) -> T:
    if isinstance(result, ErrorResponse):
        raise GracefulHTTPError(result.error.message, HTTPStatus(result.error.code))
    return result
