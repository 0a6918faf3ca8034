# SPDX-License-Identifier: Apache-2.0
"""The trusted half of a validation: the caller's options and the request as sent."""

import hashlib
import math
import re
from dataclasses import dataclass, field, replace
from typing import Any

from vllm_verify.samplers import SAMPLERS
from vllm_verify.verdicts import BadRequest, Draw
from vllm_verify.wire.canonical import hash_value
from vllm_verify.wire.document import decode_metered
from vllm_verify.wire.routes import MAX_CHOICES, Route

REPLAY = "replay"
DISTANCE = "distance"

# vLLM raises a smaller positive temperature to this.
MIN_TEMPERATURE = 0.01

PROFILE_PATTERN = "^[0-9a-f]{64}$"

_MOST_SUSPECTS = 16
PROMPT_FIELDS = "messages", "prompt", "input"
_ASSISTANT = frozenset(("assistant",))

# The chat route takes " .7", "007" and "1_000" for numbers, and even "0-7" for -7.
_SPACES = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(
    map(chr, range(0x2000, 0x200B))
)
_PADDING = re.compile(r"\A\+?0+(?=-)")
_WHOLE_NUMBER = re.compile(r"([+-]?[0-9]+)(?:\.0+)?")
_NUMBER = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_MAX_NUMBER_LENGTH = 400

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

    @property
    def is_pinned(self) -> bool:
        return self.request.profile is not None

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


def read_job(body: Any, route: Route | None = None) -> Job:
    """Read a decoded request body of the endpoint, or raise BadRequest."""
    if not isinstance(body, dict) or "response" not in body:
        raise BadRequest("The body must be an object with `request` and `response`.")
    stages = body.get("stages")
    if stages is None:
        stages = [REPLAY, DISTANCE]
    if not (
        isinstance(stages, list)
        and stages
        and all(stage in (REPLAY, DISTANCE) for stage in stages)
    ):
        raise BadRequest("`stages` must list `replay`, `distance` or both.")
    signature = _optional(body, "signature", str)
    public_key = _optional(body, "public_key", str)
    if (signature is None) != (public_key is None):
        raise BadRequest("`signature` and `public_key` must be given together.")
    sampler, fallback = _optional(body, "sampler", str), body.get("fallback")
    if sampler not in (None, *SAMPLERS):
        raise BadRequest(f"`sampler` must be one of {', '.join(SAMPLERS)}.")
    if fallback not in (None, Draw.ANY):
        raise BadRequest("`fallback` must be `any`.")
    draw = body.get("draw")
    if draw is None:
        draw = (
            Draw.VLLM if sampler or body.get("reference") is not None else Draw.CONTRACT
        )
    if sampler and draw != Draw.VLLM:
        raise BadRequest("`sampler` is for the draw `vllm`.")
    if draw == Draw.CONTRACT and body.get("reference") is not None:
        raise BadRequest("`reference` is for the draws `vllm` and `any`.")
    if draw not in list(Draw):
        raise BadRequest("`draw` must be `contract`, `vllm` or `any`.")
    route = route or Route.of(body.get("request"), body["response"])
    if draw == Draw.CONTRACT and route is Route.MESSAGES:
        raise BadRequest(f"An answer of {route} has no artifact. Set `draw` to `any`.")
    request = read_request(body.get("request"), Draw(draw), route)
    if profile := _profile(body):
        if request.profile not in (None, profile):
            raise BadRequest("`profile` is not the one that the request pins.")
        request = replace(request, profile=profile)
    return Job(
        request,
        body["response"],
        frozenset(stages),
        signature,
        public_key,
        bool(_optional(body, "per_position", bool)),
        draw=Draw(draw),
        model=_optional(body, "model", str) or None,
        route=route,
        sampler=sampler,
        falls_back=fallback is not None,
        reference=body.get("reference"),
        policy=body.get("policy"),
        suspects=_suspects(body, Draw(draw)),
        sent=body["request"],
        records=bool(_optional(body, "record", bool)),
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
    inference_id = request.get("inference_id")
    if inference_id is None and draw is Draw.CONTRACT:
        raise BadRequest(
            "`request` has no `inference_id`, so the contract cannot check it. For an "
            "answer with no artifact, set `draw` to `vllm` or `any`."
        )
    seed = _integer(request, "seed") or 0
    if not -(2**63) <= seed < 2**63:
        raise BadRequest("seed must be a signed 64-bit integer.")
    if not isinstance(inference_id, str | None) or inference_id == "":
        raise BadRequest("inference_id must be 1 to 256 printable ASCII characters.")
    n = None if route in (Route.RESPONSES, Route.MESSAGES) else _integer(request, "n")
    if n is not None and not 1 <= n <= MAX_CHOICES:
        raise BadRequest(f"`n` must be from 1 to {MAX_CHOICES}.")

    sampling: dict[str, float] = {}
    for name, (_, lowest, highest) in SAMPLING_FIELDS.items():
        value = _integer(request, name) if name == "top_k" else _number(request, name)
        if value is None:
            continue
        value = as_binary64(value)
        if not lowest <= value <= highest:
            raise BadRequest(f"`{name}` is out of range.")
        sampling[name] = clamped(name, value)

    limits = (_integer(request, name) for name in route.limit_fields)
    max_tokens = next((limit for limit in limits if limit is not None), None)
    if max_tokens is not None and max_tokens < 1:
        raise BadRequest("`max_tokens` must be at least 1.")
    model = _optional(request, "model", str) or None
    sent = SentRequest(
        inference_id or "",
        seed,
        hash_value([inference_id, str(seed)]),
        model,
        sampling,
        max_tokens,
        _profile(request),
        is_streamed=request.get("stream") is True,
        roles=_roles(request),
        n=n or 1,
    )
    return sent if draw is Draw.CONTRACT else _without_contract(sent, request, draw)


def _without_contract(
    sent: SentRequest, fields: dict[str, Any], draw: Draw
) -> SentRequest:
    is_greedy = sent.sampling.get("temperature") == 0
    has_seed = _integer(fields, "seed") not in (None, -1)  # vLLM takes -1 for none.
    if draw is Draw.VLLM and not (has_seed or is_greedy):
        raise BadRequest(
            "The draw `vllm` needs a `seed` in the request. Without one, use `any`."
        )
    if has_seed and not is_greedy:
        key = _stock_noise_key(sent.seed)
    else:
        # By the request, because to drop equal answers would leave the rare ones.
        key = hash_value([fields.get(name) for name in PROMPT_FIELDS])
    return replace(sent, base_seed=key, sha256=hash_value(fields))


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


def _profile(fields: dict[str, Any]) -> str | None:
    profile = _optional(fields, "profile", str)
    if profile is not None and not re.fullmatch(PROFILE_PATTERN, profile):
        raise BadRequest("`profile` must be 64 lower-case hexadecimal digits.")
    return profile


def _roles(request: dict[str, Any]) -> frozenset[str]:
    """Without a generation prompt, the answer goes on with the last message."""
    prompts, messages = request.get("add_generation_prompt"), request.get("messages")
    if prompts is None or prompts is True or not isinstance(messages, list):
        return _ASSISTANT
    last = messages[-1] if messages else None
    role = last.get("role") if isinstance(last, dict) else None
    return _ASSISTANT | {role} if isinstance(role, str) else _ASSISTANT


def _optional(fields: dict[str, Any], name: str, kind: type) -> Any:
    value = fields.get(name)
    if value is not None and not isinstance(value, kind):
        raise BadRequest(f"`{name}` must be a {'string' if kind is str else 'bool'}.")
    return value


def _number(request: dict[str, Any], name: str) -> float | None:
    value: Any = request.get(name)
    if isinstance(value, bool):
        return int(value)
    if isinstance(value, str) and len(value) <= _MAX_NUMBER_LENGTH:
        text = _PADDING.sub("", value.strip(_SPACES).replace("_", ""))
        if whole := _WHOLE_NUMBER.fullmatch(text):
            return int(whole[1]) if len(whole[1].lstrip("+-0")) < 20 else float(text)
        if _NUMBER.fullmatch(text):
            return float(text)
    if value is not None and type(value) not in (int, float):
        raise BadRequest(f"`{name}` must be a number.")
    return value


def _integer(request: dict[str, Any], name: str) -> int | None:
    value = _number(request, name)
    if value is not None and as_integer(value) is None:
        raise BadRequest(f"`{name}` must be an integer.")
    return as_integer(value)
