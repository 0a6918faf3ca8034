# SPDX-License-Identifier: Apache-2.0
"""The switch that turns a model's thinking on or off, as each vendor spells it."""

from typing import Any, NamedTuple

from vllm_verify.wire.shapes import Json

SPELLINGS_OFF: Json = {
    "chat_template_kwargs": {"thinking": False, "enable_thinking": False},
    "thinking": {"type": "disabled"},
    "enable_thinking": False,
    "reasoning": {"enabled": False},
    "reasoning_effort": "none",
}
"""By the request's field. Where it has several, the first decides."""
_OPTIONS = "chat_template_kwargs"
# DeepSeek's and Kimi's templates read the first, and Qwen's and GLM's the second.
_VARIABLES = "thinking", "enable_thinking"


class Switch(NamedTuple):
    field: str
    is_on: bool
    effort: str | None = None


def switch_in(request: Json) -> Switch | None:
    for field in SPELLINGS_OFF:
        value = request.get(field)
        if field == _OPTIONS:
            own = map(_options(request).get, _VARIABLES)
            value = next((each for each in own if each is not None), None)
        if (setting := _setting(value)) is not None:
            effort = setting if isinstance(setting, str) else None
            return Switch(field, setting not in (False, "none"), effort)
    return None


def with_switch_taken(request: Json) -> Json:
    """Stock vLLM ignores other vendors' switches. This adds the same in its fields."""
    switch = switch_in(request)
    if switch is None or switch.field in (_OPTIONS, "reasoning_effort"):
        return request
    taken = request | {_OPTIONS: _options(request) | _variables(switch.is_on)}
    if switch.is_on and switch.effort and not request.get("reasoning_effort"):
        taken["reasoning_effort"] = switch.effort
    return taken


def without_switch(request: Json) -> Json:
    """What a provider runs if it ignores the switch."""
    rest = {name: value for name, value in request.items() if name not in SPELLINGS_OFF}
    options = {n: v for n, v in _options(request).items() if n not in _VARIABLES}
    return rest | {_OPTIONS: options} if options else rest


def with_thinking(request: Json, is_on: bool) -> Json:
    rest = without_switch(request)
    return rest | {_OPTIONS: _options(rest) | _variables(is_on)}


def _setting(value: Any) -> bool | str | None:
    """On, off or an effort. None if it says neither."""
    match value:
        case {"type": "disabled"} | {"enabled": False}:
            return False
        case {"effort": str(effort)} | str(effort):
            return effort or None
        case {"type": str()} | {"enabled": True}:
            return True
        case {"max_tokens": int(amount)} | int(amount):
            return amount != 0
    return None


def _options(request: Json) -> Json:
    return options if isinstance(options := request.get(_OPTIONS), dict) else {}


def _variables(is_on: bool) -> Json:
    return dict.fromkeys(_VARIABLES, is_on)
