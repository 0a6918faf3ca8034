# SPDX-License-Identifier: Apache-2.0
"""POST /validate under each route, and GET /v1/validation/profile."""

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.datastructures import State

from vllm.entrypoints.openai.validation.profile import Profile
from vllm.entrypoints.openai.validation.routes.adapter import RouteAdapter
from vllm.entrypoints.openai.validation.routes.endpoint import serve_validation
from vllm.entrypoints.openai.validation.routes.messages import MessagesAdapter
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.utils.api_utils import validate_json_request
from vllm_verify.policies.built_in import BUILT_IN
from vllm_verify.result import ValidationResponse
from vllm_verify.samplers import SAMPLERS
from vllm_verify.verdicts import Draw
from vllm_verify.wire.request import DISTANCE, PROFILE_PATTERN, REPLAY
from vllm_verify.wire.routes import Route
from vllm_verify.wire.shapes import Json

router = APIRouter()


def _schema(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}


def _add_validate_route(
    route: Route, noun: str, prefix: str, has_schemas: bool = False
) -> None:
    """`prefix` begins the name of the request's schema, and of any for responses."""
    whole = _schema(f"{prefix}Response") if has_schemas else {"type": "object"}
    chunk = _schema(f"{prefix}StreamResponse") if has_schemas else whole
    # Declared by hand: FastAPI would parse the body on the event loop, with no limits,
    # and would answer a bad `response` with an error instead of a verdict.
    body = {
        "title": "ValidationRequest",
        "type": "object",
        "required": ["request", "response"],
        "properties": {
            "request": _schema(f"{prefix}Request"),
            "response": {"anyOf": [whole, {"type": "array", "items": chunk}]},
            "stages": {
                "type": "array",
                "minItems": 1,
                "items": {"type": "string", "enum": [REPLAY, DISTANCE]},
            },
            "draw": {"type": "string", "enum": list(Draw)},
            "sampler": {"type": "string", "enum": list(SAMPLERS)},
            "fallback": {"type": "string", "enum": [Draw.ANY]},
            "reference": {"description": "A recorded replay of the same tokens."},
            "suspects": {"description": "By name, each suspect's recorded replay."},
            "policy": {"anyOf": [{"enum": list(BUILT_IN)}, {"type": "object"}]},
            "model": {"type": "string"},
            "signature": {"type": "string"},
            "public_key": {"type": "string"},
            "profile": {"type": "string", "pattern": PROFILE_PATTERN},
            "per_position": {"type": "boolean"},
            "record": {"type": "boolean"},
        },
    }
    content = {"application/json": {"schema": body}}

    @router.post(
        f"{route}/validate",
        name=f"validate_{noun}",
        dependencies=[Depends(validate_json_request)],
        response_model=ValidationResponse,
        responses={
            code: {"model": ErrorResponse} for code in (400, 404, 408, 413, 503)
        },
        openapi_extra={"requestBody": {"required": True, "content": content}},
    )
    async def validate(raw_request: Request) -> Response:
        """Check that an executor ran the model and drew its tokens honestly."""
        state = raw_request.app.state
        validator = state.openai_serving_chat.validator
        return await serve_validation(validator, _adapter(route, state), raw_request)


def _adapter(route: Route, state: State) -> RouteAdapter:
    chat = state.openai_serving_chat.adapter
    if route is Route.MESSAGES:
        return MessagesAdapter(state.anthropic_serving_messages, chat)
    if route is Route.RESPONSES:
        return state.openai_serving_responses.adapter
    return chat if route is Route.CHAT else state.openai_serving_completion.adapter


_add_validate_route(Route.CHAT, "chat_completion", "ChatCompletion", has_schemas=True)
_add_validate_route(Route.COMPLETIONS, "completion", "Completion", has_schemas=True)
_add_validate_route(Route.RESPONSES, "response", "Responses")
_add_validate_route(Route.MESSAGES, "message", "AnthropicMessages")


@router.get("/v1/validation/profile")
async def show_profile(raw_request: Request) -> Profile:
    """What fixes this server's tokens and text. A request can pin its `sha256`."""
    return await raw_request.app.state.openai_serving_chat.adapter.profile()


def attach_router(app: FastAPI) -> None:
    app.include_router(router)
