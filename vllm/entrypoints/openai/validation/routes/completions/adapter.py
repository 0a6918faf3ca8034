# SPDX-License-Identifier: Apache-2.0
"""The completions route, for the validator."""

from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.validation.routes.adapter import (
    RenderedOnRoute,
    RouteAdapter,
    or_raise,
)
from vllm.renderers.inputs.preprocess import extract_prompt_components
from vllm_verify.wire.routes import Route


class CompletionAdapter(RouteAdapter):
    route, request_class = Route.COMPLETIONS, CompletionRequest

    def conflicts(self, request: CompletionRequest) -> dict[str, object]:
        prompt = request.prompt
        is_batch = isinstance(prompt, list) and prompt and type(prompt[0]) is not int
        return {
            "beam search": request.use_beam_search,
            "several prompts": is_batch and len(prompt or ()) > 1,
            "prompt embeddings": request.prompt_embeds is not None,
            "`max_tokens` of 0": request.max_tokens == 0,
        }

    async def render(
        self, request: CompletionRequest, model: str | None = None
    ) -> RenderedOnRoute:
        lora, renderer = (
            await self.find_model(request, model),
            self.handler.online_renderer,
        )
        (engine_input,) = or_raise(
            await renderer.render_completion(request, skip_mm_cache=True)
        )
        params = self.sampling_params(
            request, engine_input, request.max_tokens, request.truncate_prompt_tokens
        )
        prompt = extract_prompt_components(self.handler.model_config, engine_input)
        echoes = request.echo and not request.return_token_ids
        return RenderedOnRoute(
            **await self.common_fields(request, engine_input, params, lora),
            echo=(prompt.text or "") if echoes else "",
        )
