# SPDX-License-Identifier: Apache-2.0
"""The trusted half of a validation: the caller's options and the request as sent."""

import hashlib
import math
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidationError,
    create_model,
)

from vllm_verify.samplers import SAMPLERS
from vllm_verify.verdicts import BadRequest, Draw
from vllm_verify.wire.canonical import hash_value
from vllm_verify.wire.document import MAX_NUMBER_LENGTH, decode_metered
from vllm_verify.wire.routes import MAX_CHOICES, Route
from vllm_verify.wire.spelling import refuse_misspelt

REPLAY = "replay"
DISTANCE = "distance"

# vLLM raises a smaller positive temperature to this.
MIN_TEMPERATURE = 0.01

PROFILE_PATTERN = "^[0-9a-f]{64}$"

_MOST_SUSPECTS = 16
PROMPT_FIELDS = "messages", "prompt", "input"
_ASSISTANT = frozenset(("assistant",))
_LAX_NUMBER: TypeAdapter[float] = TypeAdapter(int | float)

Model = TypeVar("Model", bound=BaseModel)

# name -> (value when off, lowest, highest)
SAMPLING_FIELDS: dict[str, tuple[float, float, float]] = {
    "temperature": (1, 0, 2),
    "top_k": (0, -1, 2**63),
    "top_p": (1, 5e-324, 1),
    "min_p": (0, 0, 1),
    "repetition_penalty": (1, 5e-324, 1e308),
    "presence_penalty": (0, -2, 2),
    "frequency_penalty": (0, -2, 2),
}


@dataclass(frozen=True)
class SentRequest:
    inference_id: str
    """Empty if there is none, which only the contract's draw forbids."""
    seed: int
    base_seed: str
    """Equal for any two answers that may share their random numbers."""
    model: str | None
    sampling: dict[str, float]
    """The SAMPLING_FIELDS that the request set, with vLLM's clamps applied."""
    max_tokens: int | None
    profile: str | None = None
    """The hash that the request or the caller pinned."""
    is_streamed: bool = False
    roles: frozenset[str] = _ASSISTANT
    """Those that the answer's message may have."""
    sha256: str = ""
    """Of the whole request, where no artifact commits to it."""
    n: int = 1
    choice: int = 0
    """Which of the `n` this stands for. `base_seed` is that choice's."""

    def of_choice(self, index: int, draw: Draw = Draw.CONTRACT) -> "SentRequest":
        if self.base_seed != _stock_noise_key(self.seed):
            key = hash_value([self.base_seed, index]) if index else self.base_seed
            return replace(self, choice=index, base_seed=key)
        seed = self.seed + index  # As stock vLLM has it.
        return replace(self, choice=index, seed=seed, base_seed=_stock_noise_key(seed))


@dataclass(frozen=True)
class Job:
    request: SentRequest
    response: Any
    stages: frozenset[str] = frozenset((REPLAY, DISTANCE))
    signature: str | None = None
    public_key: str | None = None
    per_position: bool = False
    owns_response: bool = False
    """Nobody else holds the response, so it may be emptied once it has been read."""
    draw: Draw = Draw.CONTRACT
    model: str | None = None
    """The validator's name for the model, if that is not the request's."""
    route: Route = Route.CHAT
    sampler: str | None = None
    """The caller's promise that the executor draws this way, as the request asks."""
    falls_back: bool = False
    """Whether an answer that does not follow the seed is judged under `any`."""
    reference: Any = None
    """The validator's recorded replay of the same tokens. It is trusted."""
    policy: Any = None
    """The caller's choice, in place of the validator's own. See policies/chosen.py."""
    suspects: dict[str, Any] = field(default_factory=dict)
    """By name, such a replay on each model that the executor may have run instead."""
    sent: dict[str, Any] = field(default_factory=dict)
    """The request, as it was sent."""
    records: bool = False
    """Whether the result gets a `recording`."""
    is_replay_alone: bool = False
    """Whether the response was made from the tokens that its replay was asked for."""
    is_signed: bool = False
    """Also for one of several choices, which has no `signature` of its own."""

    @property
    def is_pinned(self) -> bool:
        return self.request.profile is not None

    @property
    def is_unedited(self) -> bool:
        """Whether the response is known to be as the executor sent it."""
        return self.is_signed or self.is_pinned

    # Only the fork reads artifacts. Its ContractJob has its own of these.
    @staticmethod
    def decode(data: bytes) -> Any:
        return decode_metered(data)

    @staticmethod
    def read(body: Any) -> "Job":
        return read_job(body)

    def artifact_preimage(self) -> bytes:
        raise BadRequest("The draw `contract` needs a validator that runs the fork.")

    def precision_bits(self) -> int | None:
        """What the executor says that it computes with."""
        return None


def _lax_number(value: Any) -> Any:
    """The chat route takes `true`, " .7" and "1_000" for numbers."""
    if isinstance(value, str) and len(value) <= MAX_NUMBER_LENGTH:
        with suppress(ValidationError):
            # Pydantic's own rules for underscores are too irregular for Go to follow.
            return _LAX_NUMBER.validate_python(value.replace("_", ""))
    return int(value) if isinstance(value, bool) else value


def _lax_integer(value: Any) -> int:
    number = _lax_number(value)
    if (integer := as_integer(number)) is None or math.isnan(as_binary64(number)):
        raise ValueError  # The field's description says what it must be.
    return integer


_Integer = Annotated[int, BeforeValidator(_lax_integer)]
_Profile = Annotated[
    str | None,
    Field(pattern=PROFILE_PATTERN, description="64 lower-case hexadecimal digits"),
]


class _BodyOptions(BaseModel, strict=True):
    stages: list[Literal["replay", "distance"]] | None = Field(None, min_length=1)
    signature: str | None = None
    public_key: str | None = None
    draw: Draw | None = Field(None, strict=False)
    sampler: str | None = None
    fallback: Literal["any"] | None = None
    profile: _Profile = None
    model: str | None = None
    per_position: bool | None = None
    record: bool | None = None


_OPTIONS = *_BodyOptions.model_fields, "policy", "reference", "suspects"


class _RequestOptions(BaseModel, strict=True):
    inference_id: str | None = Field(None, min_length=1)
    seed: _Integer | None = Field(
        None, ge=-(2**63), lt=2**63, description="a signed 64-bit integer"
    )
    n: _Integer | None = Field(
        None, ge=1, le=MAX_CHOICES, description=f"from 1 to {MAX_CHOICES}"
    )
    max_tokens: _Integer | None = Field(None, ge=1, description="a positive integer")
    model: str | None = None
    profile: _Profile = None


def _sampling_field(name: str) -> Any:
    _, lowest, highest = SAMPLING_FIELDS[name]
    read = _lax_integer if name == "top_k" else _lax_number
    kind = Annotated[
        float, Field(strict=True, ge=lowest, le=highest), BeforeValidator(read)
    ]
    noun = "an integer" if name == "top_k" else "a number"
    return kind | None, Field(None, description=f"{noun} from {lowest} to {highest}")


_SamplingOptions = create_model(
    "_SamplingOptions", **{name: _sampling_field(name) for name in SAMPLING_FIELDS}
)


def read_fields(model: type[Model], fields: dict[str, Any]) -> Model:
    """Or raise a BadRequest that names the first field that is wrong. A field's
    `description`, if it has one, says what it must be."""
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        name, rule = str(problem["loc"][0]), re.sub(r"^\w+ should ", "", problem["msg"])
        if description := model.model_fields[name].description:
            rule = f"be {description}"
        raise BadRequest(f"`{name}` must {rule}.") from None


def read_job(body: Any, route: Route | None = None) -> Job:
    """Read a decoded request body of the endpoint, or raise BadRequest."""
    if not isinstance(body, dict) or "response" not in body:
        raise BadRequest("The body must be an object with `request` and `response`.")
    refuse_misspelt(body, ("request", "response", *_OPTIONS))
    options, reference = read_fields(_BodyOptions, body), body.get("reference")
    if (options.signature is None) != (options.public_key is None):
        raise BadRequest("`signature` and `public_key` must be given together.")
    if (sampler := options.sampler) not in (None, *SAMPLERS):
        raise BadRequest(f"`sampler` must be one of {', '.join(SAMPLERS)}.")
    is_stock = sampler or reference is not None
    draw = options.draw or (Draw.VLLM if is_stock else Draw.CONTRACT)
    if sampler and draw != Draw.VLLM:
        raise BadRequest("`sampler` is for the draw `vllm`.")
    if draw == Draw.CONTRACT and reference is not None:
        raise BadRequest("`reference` is for the draws `vllm` and `any`.")
    route = route or Route.of(body.get("request"), body["response"])
    if draw == Draw.CONTRACT and route is Route.MESSAGES:
        raise BadRequest(f"An answer of {route} has no artifact. Set `draw` to `any`.")
    request = read_request(body.get("request"), draw, route)
    if profile := options.profile:
        if request.profile not in (None, profile):
            raise BadRequest("`profile` is not the one that the request pins.")
        request = replace(request, profile=profile)
    return Job(
        request,
        body["response"],
        frozenset(options.stages or (REPLAY, DISTANCE)),
        options.signature,
        options.public_key,
        bool(options.per_position),
        draw=draw,
        model=options.model or None,
        route=route,
        sampler=sampler,
        falls_back=options.fallback is not None,
        reference=reference,
        policy=body.get("policy"),
        suspects=_suspects(body, draw),
        sent=body["request"],
        records=bool(options.record),
        is_signed=options.signature is not None,
    )


def _suspects(body: dict[str, Any], draw: Draw) -> dict[str, Any]:
    if (suspects := body.get("suspects")) is None:
        return {}
    if not (
        isinstance(suspects, dict)
        and len(suspects) <= _MOST_SUSPECTS
        and all(0 < len(name) <= 64 and name.isprintable() for name in suspects)
    ):
        raise BadRequest(
            f"`suspects` must map at most {_MOST_SUSPECTS} names, of 1 to 64 printable "
            "characters, to recorded replays."
        )
    if suspects and draw is Draw.CONTRACT:
        raise BadRequest("`suspects` is for the draws `vllm` and `any`.")
    return suspects


def read_request(
    request: Any, draw: Draw = Draw.CONTRACT, route: Route = Route.CHAT
) -> SentRequest:
    if not isinstance(request, dict):
        raise BadRequest("`request` must be the chat request as it was sent.")
    if request.get("inference_id") is None and draw is Draw.CONTRACT:
        raise BadRequest(
            "`request` has no `inference_id`, so the contract cannot check it. For an "
            "answer with no artifact, set `draw` to `vllm` or `any`."
        )
    n = None if route in (Route.RESPONSES, Route.MESSAGES) else request.get("n")
    limits = map(request.get, route.limit_fields)
    limit = next((limit for limit in limits if limit is not None), None)
    options = read_fields(_RequestOptions, request | {"n": n, "max_tokens": limit})
    sampling = read_fields(_SamplingOptions, request).model_dump(exclude_none=True)
    sent = SentRequest(
        options.inference_id or "",
        seed := options.seed or 0,
        hash_value([options.inference_id, str(seed)]),
        options.model or None,
        {name: clamped(name, value) for name, value in sampling.items()},
        options.max_tokens,
        options.profile,
        is_streamed=request.get("stream") is True,
        roles=_roles(request),
        n=options.n or 1,
    )
    if draw is Draw.CONTRACT:
        return sent

    is_greedy = sampling.get("temperature") == 0
    has_seed = options.seed not in (None, -1)  # vLLM takes -1 for none.
    if draw is Draw.VLLM and not (has_seed or is_greedy):
        raise BadRequest(
            "The draw `vllm` needs a `seed` in the request. Without one, use `any`."
        )
    if has_seed and not is_greedy:
        key = _stock_noise_key(seed)
    else:
        # By the request, because to drop equal answers would leave the rare ones.
        key = hash_value([request.get(name) for name in PROMPT_FIELDS])
    return replace(sent, base_seed=key, sha256=hash_value(request))


def _stock_noise_key(seed: int) -> str:
    """Stock noise depends on nothing else, so other prompts share it too."""
    return hashlib.sha256(f"stock noise {seed}".encode()).hexdigest()


def clamped(name: str, value: float) -> float:
    """What vLLM makes of one of the SAMPLING_FIELDS."""
    if name == "top_k":
        return max(int(value), 0)
    if name == "temperature" and 0 < value < MIN_TEMPERATURE:
        return MIN_TEMPERATURE
    return value


def as_integer(value: Any) -> int | None:
    """The integer that a JSON number stands for, however it was re-encoded."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if type(value) is int else None


def as_binary64(value: Any) -> float:
    """What is left of a JSON number after any re-encoding. NaN for anything else."""
    try:
        return float(value) if type(value) in (int, float) else math.nan
    except OverflowError:
        return math.nan


def _roles(request: dict[str, Any]) -> frozenset[str]:
    """Without a generation prompt, the answer goes on with the last message."""
    prompts, messages = request.get("add_generation_prompt"), request.get("messages")
    if prompts is None or prompts is True or not isinstance(messages, list):
        return _ASSISTANT
    last = messages[-1] if messages else None
    role = last.get("role") if isinstance(last, dict) else None
    return _ASSISTANT | {role} if isinstance(role, str) else _ASSISTANT
