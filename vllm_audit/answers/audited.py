# SPDX-License-Identifier: Apache-2.0
"""One answer that was picked to be checked."""

import hashlib
import json
import zlib
from dataclasses import dataclass, field
from typing import Any

from vllm_audit.answers.credentials import without_keys
from vllm_verify.evidence.ledger import name_in_ledger
from vllm_verify.verdicts import Draw
from vllm_verify.wire.routes import Route

_PROMPT_FIELDS = "messages", "prompt", "input"
_BODY_FIELDS = (
    *("request", "response", "draw", "model", "profile", "sampler", "reference"),
    *("policy", "suspects", "signature", "public_key"),
)


def short_name(route: Route) -> str:
    """As it is stored, and as it follows a provider's base URL."""
    return route.removeprefix("/v1/")


ROUTES = {short_name(route): route for route in Route}


@dataclass(frozen=True)
class AuditedAnswer:
    provider: str
    route: Route
    request: dict[str, Any]
    """As the provider got it. It is stored without any key."""
    response: Any
    draw: Draw
    model: str | None = None
    """The validators' name for it, if that is not the request's."""
    profile: str | None = None
    lapse: str | None = None
    """How the provider gave less than the operator holds it to."""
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
    keys: tuple[str, ...] = field(default=(), repr=False)
    """From the request's headers and query. They are masked, and never stored."""

    def pack(self) -> bytes:
        fields = vars(self) | {"route": short_name(self.route)}
        own = self.request, self.response, fields.pop("keys")
        fields["request"], fields["response"] = without_keys(*own)
        return zlib.compress(json.dumps(fields).encode(), 1)

    @classmethod
    def unpack(cls, data: bytes) -> "AuditedAnswer":
        fields = json.loads(zlib.decompress(data))
        fields.pop("subject", None)  # Earlier releases stored it.
        fields |= {"route": ROUTES[fields["route"]], "draw": Draw(fields["draw"])}
        return cls(**fields)

    @property
    def shared_model(self) -> str:
        """The name by which providers of one model are compared."""
        return name_in_ledger(self.model or self.request.get("model"))

    def body(self) -> dict[str, Any]:
        """For a validator, and for `vllm validate check`."""
        body = {n: v for n in _BODY_FIELDS if (v := getattr(self, n)) is not None}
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
        if request.get("seed") in (None, -1):
            return numbers
        prompt = json.dumps(list(map(request.get, _PROMPT_FIELDS)), sort_keys=True)
        return hashlib.sha256(numbers + prompt.encode()).digest()
