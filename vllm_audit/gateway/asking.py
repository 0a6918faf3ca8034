# SPDX-License-Identifier: Apache-2.0
"""Adds to a request what makes its answer checkable, and strips it from the answer."""

import secrets
from dataclasses import dataclass, field
from typing import Any

from vllm_audit.config import DrawName
from vllm_audit.sample import COMPLETIONS, RESPONSES
from vllm_audit.store.offers import Level

Json = dict[str, Any]

_ID_FIELDS = "token_ids", "prompt_token_ids"
_LAST_EVENTS = "response.completed", "response.incomplete"
_MOVED = "provider_specific_fields"  # Where LiteLLM puts what it does not know.


def why_uncheckable(request: Json, route: str) -> str | None:
    """The name of a counter."""
    prompt, tools = request.get("prompt"), request.get("tools")
    if route == RESPONSES and (
        any(map(request.get, ("previous_response_id", "conversation", "background")))
        or isinstance(tools, list)
        and not all(isinstance(t, dict) and t.get("type") == "function" for t in tools)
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


@dataclass
class Ask:
    """One try at a request. Whatever the app has set itself stays as it is."""

    original: Json
    route: str
    level: Level
    profile: str | None = None
    added: Json = field(default_factory=dict)
    has_artifact: bool = False
    has_ids: bool = False
    has_finished: bool = False
    has_ended: bool = False
    """These four are what its answer has shown so far."""

    def __post_init__(self) -> None:
        request, level, added = self.original, self.level, self.added
        if level >= Level.SEED and not self._is_apps_own:
            # 31 bits fit every provider. With an id, the id is the secret.
            added["seed"] = secrets.randbits(31)
            if level is Level.INFERENCE_ID:
                added["inference_id"] = secrets.token_hex(16)
        if (
            level is Level.INFERENCE_ID
            and self.profile
            and request.get("profile") is None
        ):
            added["profile"] = self.profile
        if (
            level >= Level.TOKEN_IDS
            and self.can_have_ids
            and not request.get("return_token_ids")
        ):
            added["return_token_ids"] = True
        options = request.get("stream_options") or {}
        is_stream = request.get("stream") is True and self.route != RESPONSES
        if level >= Level.SEED and is_stream and isinstance(options, dict):  # noqa: SIM102
            if not options.get("include_usage"):
                added["stream_options"] = options | {"include_usage": True}

    @property
    def sent(self) -> Json:
        return self.original | self.added

    @property
    def _is_apps_own(self) -> bool:
        """An app that fixes the draw expects the same answer each time."""
        request = self.original
        return (
            request.get("seed") not in (None, -1)
            or request.get("inference_id") is not None
        )

    @property
    def can_have_ids(self) -> bool:
        # A completion that has ids does not echo its prompt.
        echoes = self.route == COMPLETIONS and self.original.get("echo")
        hides = self.original.get("include_reasoning") is False
        return not (self.route == RESPONSES or echoes or hides)

    @property
    def shows_the_offer(self) -> bool:
        """Whether a provider could have given all it has, had it been asked."""
        return not self._is_apps_own and (self.can_have_ids or self.route == RESPONSES)

    @property
    def level_shown(self) -> Level:
        if self.has_artifact:
            return Level.INFERENCE_ID
        return Level.TOKEN_IDS if self.has_ids else min(self.level, Level.SEED)

    def draw_under(self, offered: DrawName) -> DrawName:
        sent = self.sent
        if self.original.get("inference_id") is not None and self.has_artifact:
            return "contract"
        if offered == "contract" and sent.get("inference_id") is not None:
            return "contract"
        # Without an id, the fork draws as stock vLLM does.
        return (
            "vllm" if offered != "any" and sent.get("seed") not in (None, -1) else "any"
        )

    def strip(self, answer: Any) -> bool:
        """Change a response or a chunk in place. False if none of it is the app's."""
        if not isinstance(answer, dict):
            return True
        self.has_ended |= answer.get("type") in _LAST_EVENTS
        choices = answer.get("choices")
        parts = [
            answer,
            answer.get("response"),
            *(choices if type(choices) is list else ()),
        ]
        parts += [part.get(_MOVED) for part in parts if type(part) is dict]
        for part in parts:
            if type(part) is dict:
                self._strip_part(part)
        if "stream_options" in self.added and "usage" in answer:
            return answer.pop("usage") is None or choices != []
        return True

    def _strip_part(self, part: Json) -> None:
        self.has_artifact |= bool(part.get("artifact"))
        self.has_ids |= bool(part.get("token_ids"))
        self.has_finished |= bool(part.get("finish_reason"))
        if "inference_id" in self.added:
            part.pop("artifact", None)
            part.pop("artifact_offset", None)
        if "return_token_ids" in self.added:
            for name in _ID_FIELDS:
                part.pop(name, None)
