# SPDX-License-Identifier: Apache-2.0
"""The fields that the fork adds to chat requests and responses."""

from typing import Annotated, Any, Protocol

from pydantic import BaseModel, BeforeValidator, Field, WithJsonSchema

from vllm.sampling_params import SamplingParams
from vllm.v1.sample.deterministic_utils import MAX_ENTRIES
from vllm.validation.wire.request import PROFILE_PATTERN


def omitted_if_none() -> Any:
    """A response field that leaves stock responses as they are."""
    return Field(default=None, exclude_if=lambda value: value is None)


_STRING = {"type": "string"}
_STRINGS = {"type": "object", "additionalProperties": _STRING}

# A plain dict at run time: a model per position would cost more than the draw.
ArtifactJson = Annotated[
    dict[str, Any],
    WithJsonSchema(
        {
            "title": "Artifact",
            "description": "A stream sends the header once, first.",
            "type": "object",
            "required": ["positions"],
            "properties": {
                "contract_version": _STRING,
                "seed_domain": _STRING,
                "inference_id": _STRING,
                "seed": _STRING,
                "model": _STRING,
                "prompt_sha256": _STRING,
                "sampling": {
                    "type": "object",
                    "additionalProperties": {"type": ["string", "integer", "null"]},
                },
                "setup": _STRINGS,
                "positions": {
                    "type": "array",
                    "items": {
                        "type": "object",
                        "required": ["token", "logprobs"],
                        "properties": {"token": _STRING, "logprobs": _STRINGS},
                    },
                },
                "steps": {
                    "description": "In a chunk that carries several of the engine's "
                    "steps, how many positions each one gave.",
                    "type": "array",
                    "items": {"type": "integer"},
                },
                "prompt_tokens": {
                    "description": "In a stream's last piece, in case `usage` is lost.",
                    "type": "integer",
                },
            },
        }
    ),
]

ProfileHash = Annotated[str, Field(pattern=PROFILE_PATTERN)]

TokenId = Annotated[
    str,
    Field(pattern=r"^(0|[1-9][0-9]{0,9})$"),
    BeforeValidator(lambda value: str(value) if type(value) is int else value),
]


class EnforcedToken(BaseModel):
    token: TokenId
    top_tokens: list[TokenId] | None = Field(
        default=None,
        max_length=MAX_ENTRIES,
        description="The ids to report in `top_logprobs`, in place of the top ones.",
    )
    logprobs: dict[str, str | float] | None = Field(
        default=None, description="The executor's logprobs, to validate."
    )


class EnforcedTokens(BaseModel):
    tokens: list[EnforcedToken] = Field(min_length=1)
    contract_version: str | None = None


class _HasChatFields(Protocol):
    """Upstream's request imports this module, so it cannot be named here."""

    seed: int | None
    inference_id: str | None
    _param_overrides: dict[str, Any] | None
    _positions_as_json: bool


def apply_chat_fields(
    request: _HasChatFields, params: SamplingParams
) -> SamplingParams:
    if request._param_overrides:
        for name, value in request._param_overrides.items():
            setattr(params, name, value)
    elif request.inference_id is not None:
        # The seed again, because stock vLLM has turned -1 into None.
        params.inference_id, params.seed = request.inference_id, request.seed
        params._positions_as_json = request._positions_as_json
    return params
