# SPDX-License-Identifier: Apache-2.0
"""The fields that a response may have. Any other that holds something is a doubt,
unless the answer is bare and the field cannot matter."""

from collections.abc import Set
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from vllm_verify.wire.document import RepeatingObject
from vllm_verify.wire.message import UNBOUND_FIELDS, Message
from vllm_verify.wire.shapes import Json, check_object, column, malformed
from vllm_verify.wire.unknown_fields import EMPTY, adds_to, shown_name

MOVED = "provider_specific_fields"
"""Where LiteLLM puts the fields of an object that it does not know."""


class Use(Enum):
    READ = auto()
    """It goes into the Answer, and so into the digest."""
    COMPARED = auto()
    """It has to agree with the Answer."""
    UNCHECKED = auto()
    """It is no part of the answer. The result lists it."""


Table = dict[str, "Use | Table"]


def _table(read: str = "", compared: str = "", unchecked: str = "") -> Table:
    uses = zip(Use, (read, compared, unchecked), strict=True)
    return {name: use for use, names in uses for name in names.split()}


_CALL = _table("", "index type", "id") | {
    "function": _table("name arguments", "", "parsed_arguments")
}
_MESSAGE = _table(
    "content refusal function_call audio", "role reasoning reasoning_content", "parsed"
) | {"tool_calls": _CALL, MOVED: _table("", "reasoning reasoning_content")}
_VLLM_CHOICE = _table(
    "artifact artifact_offset",
    "token_ids",
    "stop_reason routed_experts weight_versions",
)
_CHOICE = _table("finish_reason", "index", "logprobs") | _VLLM_CHOICE
_USAGE = _table(
    "prompt_tokens completion_tokens total_tokens",
    "",
    "prompt_tokens_details completion_tokens_details cost",
)
_VLLM_RESPONSE = _table(
    "",
    "prompt_token_ids",
    "prompt_text prompt_logprobs kv_transfer_params ec_transfer_params metrics",
)
_RESPONSE = _VLLM_RESPONSE | _table(
    "", "object model", "id created service_tier system_fingerprint stream_options"
)


def _response(message: str) -> Table:
    choice = _CHOICE | {message: _MESSAGE, MOVED: _VLLM_CHOICE}
    return _RESPONSE | {"choices": choice, "usage": _USAGE, MOVED: _VLLM_RESPONSE}


COMPLETION, CHUNK = _response("message"), _response("delta")
STORED_EVENTS = _table("events")

# What a client is shown or billed by. Go's encoding/json would take "Usage" for
# "usage", and so read a value that was never checked.
_DELIVERED_FIELDS = {
    *("choices", "message", "delta", "content", "reasoning", "reasoning_content"),
    *("tool_calls", "index", "function", "name", "arguments", "finish_reason"),
    *("usage", "prompt_tokens", "completion_tokens", "total_tokens"),
    *UNBOUND_FIELDS,
}


@dataclass
class FieldScan:
    """A response's fields, by paths such as `choices.message.role`. A stream's
    `delta` counts as `message`."""

    compared: dict[str, list[Any]] = field(default_factory=dict)
    """The values that are not null, in order."""
    unchecked: set[str] = field(default_factory=set)
    anomalies: list[str] = field(default_factory=list)
    is_foreign: bool = False
    """Another engine has fields of its own, which are no doubt as such."""
    in_message: dict[str, list[Any]] = field(default_factory=dict)
    """The values of those that are inside the message, for `hold_to`."""

    def add(self, values: list[Any], table: Table, prefix: str = "") -> None:
        objects = self._objects(values, prefix)
        names = set().union(*objects)
        if names - table.keys():
            self._add_unknown(objects, table, prefix)
        for name in sorted(names & table.keys()):
            if (use := table[name]) is Use.READ:
                continue
            path = prefix + ("message" if name == "delta" else name)
            if use is Use.COMPARED:
                self.compared[path] = column(objects, name)
            elif use is not Use.UNCHECKED:
                members = column(objects, name)
                if name in ("choices", "tool_calls"):
                    members = [x for m in members if type(m) is list for x in m]
                self.add(members, use, f"{path}.")
            elif any(value not in EMPTY for value in column(objects, name)):
                self.unchecked.add(path)

    def copy_of(self, value: Any, name: str) -> Json:
        """An object to reshape."""
        check_object(value, name)
        return dict(self._objects([value], "")[0])

    def add_others(self, item: Json, known: Set[str], place: str) -> None:
        """Of a part of the message, on a route that is reshaped."""
        for name in item.keys() - known:
            if item[name] in EMPTY:
                continue
            if self.is_foreign:
                self._add_foreign(f"{place}.", name, item[name], True)
            else:
                self.anomalies.append(
                    f"`{place}` has a field that nothing vouches for."
                )

    def hold_to(self, message: Message) -> None:
        for path, values in sorted(self.in_message.items()):
            if adds_to(message, values):
                self.anomalies.append(f"`{path}` has text that no token vouches for.")

    def _objects(self, values: list[Any], prefix: str) -> list[Json]:
        kinds = set(map(type, values))
        if kinds <= {dict}:
            return values
        if RepeatingObject in kinds:
            self.anomalies.append(
                "An object repeats a name, and clients differ on that."
            )
        objects = [value for value in values if isinstance(value, dict)]
        if len(objects) < len(values):
            self.anomalies.append(f"`{prefix.rstrip('.')}` is not an object.")
        return objects

    def _add_unknown(self, objects: list[Json], table: Table, prefix: str) -> None:
        doubted = None
        for item in objects:
            for name in item.keys() - table.keys():
                # Unicode's simple case folding, as far as it can end in ASCII.
                folded = name.lower().replace("\u017f", "s")
                is_recased = folded != name and folded in _DELIVERED_FIELDS
                if is_recased and not self.is_foreign:
                    raise malformed(f"`{folded}` is written in another case.")
                # Even an empty one overwrites a known field in Go, or ends a stream.
                is_harmful = folded in table or name == "error"
                if not is_harmful and item[name] in EMPTY:
                    continue
                if self.is_foreign and not is_harmful:
                    self._add_foreign(prefix, name, item[name], ".message." in prefix)
                else:
                    doubted = min(doubted or name, name)
        if doubted is not None:
            shown = f"`{prefix}{doubted}`" if shown_name(doubted, "") else "a field"
            self.anomalies.append(
                f"The response has {shown}, which nothing vouches for."
            )

    def _add_foreign(self, prefix: str, name: str, value: Any, is_inside: bool) -> None:
        self.unchecked.add(path := prefix + name if shown_name(name, "") else "other")
        if is_inside:
            self.in_message.setdefault(path, []).append(value)
