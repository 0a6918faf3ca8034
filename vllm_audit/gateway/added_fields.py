# SPDX-License-Identifier: Apache-2.0
"""Adds to a request what makes its answer checkable."""

import re
import secrets
from collections.abc import Set
from dataclasses import dataclass, field
from enum import StrEnum, auto

from vllm_verify.wire.logprobs import MAX_TOP_LOGPROBS
from vllm_verify.wire.routes import Route
from vllm_verify.wire.shapes import Json

# A POST to any other route may generate, and so is counted.
_NEVER_GENERATES = re.compile(
    r"(embeddings|rerank|score|moderations|files|uploads|vector_stores|fine_tuning)\b.*"
    r"|(.*/)?(count_tokens|input_tokens|(de)?tokenize|(de)?render|validate|cancel)"
)


class AddedField(StrEnum):
    """What a request can be given. A provider may refuse each. The best come first."""

    SEED = auto()
    ARTIFACT = auto()
    TOKEN_IDS = auto()
    LOGPROBS = auto()
    USAGE = auto()
    PIN = auto()


def may_generate(method: str, path: str) -> bool:
    return method == "POST" and not _NEVER_GENERATES.fullmatch(path)


def why_uncheckable(request: Json, route: Route) -> str | None:
    """The name of a counter."""
    prompt, tools = request.get("prompt"), request.get("tools")
    if route == Route.RESPONSES and (
        any(map(request.get, ("previous_response_id", "conversation", "background")))
        or isinstance(tools, list)
        and not all(isinstance(t, dict) and t.get("type") == "function" for t in tools)
    ):
        return "no_fixed_input"
    # A tool with no schema is the provider's own, and it writes the prompt for that.
    if route == Route.MESSAGES and (
        any(map(request.get, ("container", "mcp_servers")))
        or isinstance(tools, list)
        and not all(isinstance(t, dict) and "input_schema" in t for t in tools)
    ):
        return "no_fixed_input"
    is_batch = (
        isinstance(prompt, list) and len(prompt) > 1 and type(prompt[0]) is not int
    )
    if is_batch or any(
        map(request.get, ("use_beam_search", "enforced_tokens", "prompt_embeds"))
    ):
        return "not_one_sampled_answer"
    return None


def has_seed(request: Json) -> bool:
    return request.get("seed") not in (None, -1)  # vLLM takes -1 for none.


def shows_tokens(request: Json, route: Route) -> bool:
    """Whether asking for its tokens leaves the answer as it is."""
    # An echo is dropped for ids, and makes logprobs cover the prompt.
    echoes = route == Route.COMPLETIONS and request.get("echo")
    hides = request.get("include_reasoning") is False
    return not (route in (Route.RESPONSES, Route.MESSAGES) or echoes or hides)


def room_in(request: Json, route: Route) -> set[AddedField]:
    """Whatever the app has set itself stays as it is."""
    room: set[AddedField] = set()
    if route == Route.MESSAGES:  # It has no field for a seed, or for tokens.
        return room
    # An app that fixes the draw expects the same answer each time.
    if not has_seed(request) and request.get("inference_id") is None:
        room |= {AddedField.SEED, AddedField.ARTIFACT}
    if request.get("profile") is None:
        room.add(AddedField.PIN)
    if shows_tokens(request, route):
        if not request.get("return_token_ids"):
            room.add(AddedField.TOKEN_IDS)
        own = request.get("logprobs")  # On /completions, 0 asks for some.
        if (own is None or own is False) and not request.get("top_logprobs"):
            room.add(AddedField.LOGPROBS)
    options = request.get("stream_options") or {}
    is_stream = request.get("stream") is True and route != Route.RESPONSES
    if is_stream and isinstance(options, dict) and not options.get("include_usage"):
        room.add(AddedField.USAGE)
    return room


@dataclass
class ProviderRequest:
    """One try at a request."""

    original: Json
    route: Route
    added: Set[AddedField] = frozenset()
    profile: str | None = None
    sent: Json = field(init=False)

    def __post_init__(self) -> None:
        self.sent = sent = dict(self.original)
        if AddedField.ARTIFACT in self.added:
            sent["inference_id"] = secrets.token_hex(16)
        if AddedField.LOGPROBS in self.added:
            if self.route == Route.CHAT:
                sent |= {"logprobs": True, "top_logprobs": MAX_TOP_LOGPROBS}
            else:
                sent["logprobs"] = MAX_TOP_LOGPROBS
        if AddedField.PIN in self.added:
            sent["profile"] = self.profile
        if AddedField.SEED in self.added:
            # 31 bits fit every provider. With an id, the id is the secret.
            sent["seed"] = secrets.randbits(31)
        if AddedField.TOKEN_IDS in self.added:
            sent["return_token_ids"] = True
        if AddedField.USAGE in self.added:
            options = sent.get("stream_options") or {}
            sent["stream_options"] = options | {"include_usage": True}
