# SPDX-License-Identifier: Apache-2.0
"""One answer that was picked to be checked."""

import hashlib
import json
import zlib
from dataclasses import dataclass
from typing import Any

from vllm_audit.config.settings import DrawName
from vllm_verify.wire.conversation import Conversation, as_conversation
from vllm_verify.wire.routes import Route

ROUTES = "chat/completions", "completions", "responses", "messages"
CHAT, COMPLETIONS, RESPONSES, MESSAGES = ROUTES
_PROMPT_FIELDS = "messages", "prompt", "input"


def route_of(request: dict[str, Any], response: Any = None) -> str:
    return Route.of(request, response).removeprefix("/v1/")


@dataclass(frozen=True)
class AuditedAnswer:
    provider: str
    route: str
    request: dict[str, Any]
    """As the provider got it. It has no headers, and so no keys."""
    response: Any
    draw: DrawName
    model: str | None = None
    """The validators' name for it, if that is not the request's."""
    profile: str | None = None
    lapse: str | None = None
    """How the provider gave less than the operator holds it to."""
    subject: str | None = None
    """Stands for its route and model."""
    is_draw_fixed: bool = False
    """By the operator. If not, an answer may follow a seed in its own way."""
    signature: str | None = None
    public_key: str | None = None
    time: float | None = None
    """When an imported answer was given."""
    sampler: str | None = None
    """The one that the operator has promised."""
    reference: Any = None
    """A validator's recorded replay of it."""
    policy: Any = None
    """The one that the operator has chosen for its provider."""
    suspects: dict[str, Any] | None = None
    """By name, the same on each suspect."""
    request_id: str | None = None
    """The provider's own, from a header of its reply."""

    def pack(self) -> bytes:
        return zlib.compress(json.dumps(vars(self)).encode(), 1)

    @classmethod
    def unpack(cls, data: bytes) -> "AuditedAnswer":
        return cls(**json.loads(zlib.decompress(data)))

    def conversation(self) -> Conversation:
        """In the shape of a chat, whatever its route."""
        return as_conversation(self.request, self.response, Route(f"/v1/{self.route}"))

    def body(self) -> dict[str, Any]:
        """For a validator, and for `vllm validate check`."""
        signed = "signature", "public_key"
        names = (
            "request",
            "response",
            "draw",
            "model",
            "profile",
            "sampler",
            "reference",
            "policy",
            "suspects",
            *signed,
        )
        body = {n: value for n in names if (value := getattr(self, n)) is not None}
        if self.draw == "vllm" and not self.is_draw_fixed:
            body["fallback"] = "any"
        return body

    def randomness(self, choice: int) -> bytes:
        """Equal for answers that may share their random numbers, which count once."""
        request, seed = self.request, self.request.get("seed")
        is_greedy = request.get("temperature") == 0
        if self.draw == "contract" and not is_greedy:
            key = [request.get("inference_id"), str(seed or 0), choice]
        elif type(seed) is int and seed != -1 and not is_greedy:
            key = [seed + choice]
        else:
            key = [*map(request.get, _PROMPT_FIELDS), choice]
        return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).digest()

    def question(self, choice: int) -> bytes:
        """Equal for answers that share their random numbers and their prompt."""
        numbers, request = self.randomness(choice), self.request
        if self.draw == "contract" or request.get("temperature") == 0:
            return numbers
        prompt = json.dumps(list(map(request.get, _PROMPT_FIELDS)), sort_keys=True)
        has_seed = request.get("seed") not in (None, -1)
        return (
            hashlib.sha256(numbers + prompt.encode()).digest() if has_seed else numbers
        )
