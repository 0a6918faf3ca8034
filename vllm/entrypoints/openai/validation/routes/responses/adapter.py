# SPDX-License-Identifier: Apache-2.0
"""The responses route, for the validator."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from typing import Any

import vllm.envs as envs
from vllm.entrypoints.openai.responses.context import SimpleContext
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.openai.validation.rendered import Detokenized
from vllm.entrypoints.openai.validation.routes.adapter import (
    RenderedOnRoute,
    RouteAdapter,
    or_raise,
)
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.parser.abstract_parser import Parser
from vllm_verify.wire.fields import FieldScan
from vllm_verify.wire.message import Message
from vllm_verify.wire.reshaping.responses import message_of
from vllm_verify.wire.routes import Route

_NOT_FIXED = "the request does not hold all of the model's input"


class ResponsesAdapter(RouteAdapter):
    route, request_class = Route.RESPONSES, ResponsesRequest

    @property
    def parser_class(self) -> Any:
        return self.handler.parser

    def conflicts(self, request: ResponsesRequest) -> dict[str, object]:
        items = request.input if isinstance(request.input, list) else ()
        is_stored = (
            request.previous_response_id
            or (request.model_extra or {}).get("conversation")
            or any(
                isinstance(i, dict) and i.get("type") == "item_reference" for i in items
            )
        )
        return {
            f"a stored conversation: {_NOT_FIXED}": is_stored,
            f"built-in tools, or any but functions: {_NOT_FIXED}": any(
                tool.type != "function" for tool in request.tools or ()
            ),
            "`background`": request.background,
            "a Harmony model, except on the chat route": self.handler.use_harmony,
            "the experimental parser": envs.VLLM_USE_EXPERIMENTAL_PARSER_CONTEXT,
        }

    async def render(
        self, request: ResponsesRequest, model: str | None = None
    ) -> "RenderedResponse":
        handler, lora = self.handler, await self.find_model(request, model)
        request.include = None  # The parsers get no logprobs here.
        engine_input = or_raise(
            await handler.online_renderer.render_responses(
                request, tool_server=handler.tool_server, skip_mm_cache=True
            )
        ).engine_input
        truncate = None if request.truncation == "disabled" else -1
        params = self.sampling_params(
            request, engine_input, request.max_output_tokens, truncate
        )
        parser, grammar = self.new_parser(request), params.structured_outputs
        reasoning = parser and parser.reasoning_parser
        if reasoning and grammar and grammar.all_non_structural_tag_constraints_none():
            tag = reasoning.prepare_structured_tag(
                grammar.structural_tag, handler.tool_server
            )
            params.structured_outputs = replace(grammar, structural_tag=tag)
        return RenderedResponse(
            **await self.common_fields(request, engine_input, params, lora),
            uses_tools=bool(request.tools),
            hides_reasoning=not request.include_reasoning,
        )

    def new_parser(self, request: ResponsesRequest) -> Parser | None:
        handler = self.handler
        kwargs = handler.online_renderer.effective_chat_template_kwargs(request)
        tokenizer = handler.renderer.get_tokenizer()
        return handler._make_response_parser(request, tokenizer, kwargs)


@dataclass(frozen=True, kw_only=True)
class RenderedResponse(RenderedOnRoute):
    adapter: ResponsesAdapter
    request: ResponsesRequest

    def generate_kwargs(self) -> dict[str, Any]:
        kwargs: dict[str, Any] = {
            "reasoning_ended": self.request._grammar_from_parser or None
        }
        if (parser := self._parser()) and parser.reasoning_parser is not None:
            renderer = self.adapter.handler.online_renderer
            template = renderer.effective_chat_template_kwargs(self.request)
            kwargs["reasoning_parser_kwargs"] = {"chat_template_kwargs": template}
        return kwargs

    def parse_whole(self, detokenized: Detokenized) -> Message:
        (step,) = detokenized.in_steps((len(detokenized.tokens),))
        tokenizer = self.engine.renderer.get_tokenizer()
        return _as_message(
            self.adapter.handler._make_response_output_items(
                self.request, _as_output(*step), tokenizer, self._parser()
            )
        )

    def parse_stream(self, detokenized: Detokenized, sizes: tuple[int, ...]) -> Message:
        context: Any = SimpleContext(response_parser=self._parser())

        async def steps() -> AsyncIterator[SimpleContext]:
            for step in detokenized.in_steps(sizes):
                context.last_output = RequestOutput(
                    "", None, self.prompt_token_ids, None, [_as_output(*step)], False
                )
                yield context

        async def run() -> None:
            unused = (None,) * 4
            async for _ in self.adapter.handler._process_simple_streaming_events(
                self.request,
                self.params,
                steps(),
                context,
                *unused,
                lambda event: event,
            ):
                pass

        asyncio.run(run())  # This is a worker thread, which has no loop.
        return _as_message(context.streamed_output_items or [])

    def _parser(self) -> Parser | None:
        if parser := self.adapter.new_parser(self.request):
            parser.set_prompt_token_ids(self.prompt_token_ids)
        return parser


def _as_output(text: str, tokens: list[int], reason: str | None) -> CompletionOutput:
    return CompletionOutput(0, text, tokens, None, None, finish_reason=reason)


def _as_message(items: list[Any]) -> Message:
    return message_of([item.model_dump() for item in items], FieldScan())
