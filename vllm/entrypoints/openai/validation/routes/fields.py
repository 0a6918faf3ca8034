# SPDX-License-Identifier: Apache-2.0
"""The fields that the fork adds to the requests and responses of every route."""

import functools
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field, PrivateAttr, WithJsonSchema

from vllm.entrypoints.serve.engine.protocol import OpenAIBaseModel
from vllm.sampling_params import SamplingParams
from vllm.v1.deterministic.params import RequestLogprobsMode
from vllm_verify.wire.request import PROFILE_PATTERN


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


class VerifiableRequest(OpenAIBaseModel):
    inference_id: str | None = Field(
        default=None,
        description="Draw by the sampling contract, and return an `artifact`.",
    )
    profile: ProfileHash | None = Field(
        default=None, description="Answer only if the server has this profile."
    )
    logprobs_mode: RequestLogprobsMode | None = Field(
        default=None, description="In place of the server's --logprobs-mode."
    )
    _commitment: dict[str, str] | None = PrivateAttr(default=None)
    _positions_as_json: bool = PrivateAttr(default=False)


def with_verifiable_fields(
    to_sampling_params: Callable[..., SamplingParams],
) -> Callable[..., SamplingParams]:
    @functools.wraps(to_sampling_params)
    def extended(request: Any, *args: Any, **kwargs: Any) -> SamplingParams:
        params = to_sampling_params(request, *args, **kwargs)
        params.logprobs_mode = request.logprobs_mode
        if request.inference_id is not None:
            # The seed again, because stock vLLM has turned -1 into None.
            params.inference_id, params.seed = request.inference_id, request.seed
            params._positions_as_json = request._positions_as_json
        return params

    return extended
