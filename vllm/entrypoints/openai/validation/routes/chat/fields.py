# SPDX-License-Identifier: Apache-2.0
"""`enforced_tokens`, which only chat requests have."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field

from vllm.v1.sample.deterministic_utils import MAX_ENTRIES
from vllm_verify.wire.logprobs import ID_PREFIX


def _as_digits(value: Any) -> Any:
    return str(value).removeprefix(ID_PREFIX) if type(value) in (int, str) else value


TokenId = Annotated[
    str, Field(pattern=r"^(0|[1-9][0-9]{0,9})$"), BeforeValidator(_as_digits)
]


class EnforcedToken(BaseModel):
    token: TokenId
    top_tokens: list[TokenId] | None = Field(
        default=None,
        max_length=MAX_ENTRIES,
        description="More ids to report in `top_logprobs`, after the top ones. "
        "VLLM_GONKA_WIRE=1 ignores them.",
    )
    logprobs: dict[str, str | float] | None = Field(
        default=None, description="The executor's logprobs, to validate."
    )


class EnforcedTokens(BaseModel):
    tokens: list[EnforcedToken] = Field(min_length=1)
    contract_version: str | None = None
