# SPDX-License-Identifier: Apache-2.0
"""Finds tool calls that an app cannot run. It needs no model."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry

from vllm_verify.judging.constraints import Constraints
from vllm_verify.result import Finding
from vllm_verify.wire.bare import BareAnswer
from vllm_verify.wire.message import ToolCall

CALL_FAULTS = {
    "as_text": "a call in the model's markup, as text",
    "as_json_text": "a call in JSON, as text",
    "no_call": "no call where one was required",
    "not_json": "a call with no valid JSON",
    "unknown_name": "a call of an unknown tool",
    "breaks_schema": "a call that breaks its schema",
}
# A tag that opens a call, in any model's format.
_MARKUP = re.compile(
    r"<[^\s<>/]{0,20}(?:tool.?call|function(?:=|_call)|python_tag)[^\s<>]{0,64}>"
    r"|\[TOOL_CALLS\]|\bto=functions\."
)
_CALL_IN_TAGS = re.compile(r"</[^<>]{0,12}(?:function|invoke|arg_value)>")
_QUOTED = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
_JSON_CALL = re.compile(r'\s*(?:```\w*\s*)?\[?\s*\{\s*"name"\s*:\s*"([^"]*)"')
# The provider writes what is checked, so it must not set how long that takes.
_MOST_STEPS, _PATTERN_SECONDS = 20_000, 0.05
_UNBOUNDED = re.compile(r'"(patternProperties|\$schema)"')


def of_the_calls(answer: BareAnswer, constraints: Constraints) -> Finding | None:
    """The first fault. The token limit excuses the call that it may have cut."""
    tools, (text, _, calls) = constraints.tools, answer.message
    if not tools or (choice := constraints.tool_choice) == "none":
        return None
    is_named = isinstance(choice, dict) and choice.get("type") == "function"
    if calls:
        whole = calls[:-1] if answer.is_cut else calls
        fault = next(filter(None, (_fault_in(call, tools) for call in whole)), None)
    elif answer.is_cut:
        return None
    elif not (fault := _fault_in_text(text, tools)):
        fault = "no_call" if is_named or choice == "required" else None
    if not fault:
        return None
    return Finding(
        kind="tool_calls",
        size=1,
        detail=f"It has {CALL_FAULTS[fault]}.",
        cause=fault,
        # The model itself may have written any of the others.
        is_providers=fault == "as_text",
    )


def _fault_in(call: ToolCall, tools: dict[str, Any]) -> str | None:
    if not any(call):  # It is of a tool that is no function.
        return None
    if call.name not in tools:
        return "unknown_name"
    try:
        arguments = json.loads(call.arguments or "{}")
    except (ValueError, RecursionError):
        return "not_json"
    if not isinstance(arguments, dict) or _breaks(tools[call.name], arguments):
        return "breaks_schema"
    return None


def _fault_in_text(text: str, tools: dict[str, Any]) -> str | None:
    if not (markup := _MARKUP.search(unquoted := _QUOTED.sub("", text))):
        call = _JSON_CALL.match(text)
        return "as_json_text" if call and call[1] in tools else None
    rest = unquoted[markup.start() :]
    if not _is_well_formed(rest):
        return "not_json"
    return "as_text" if tools.keys() & re.split(r"[^\w-]", rest) else "unknown_name"


def _is_well_formed(calls: str) -> bool:
    """Whether a parser could have read them. A format of tags need have no JSON."""
    end = 0
    while (start := calls.find("{", end)) >= 0:
        try:
            _, end = json.JSONDecoder().raw_decode(calls, start)
        except (ValueError, RecursionError):
            return False
        if calls[end : end + 16].lstrip()[:1] not in "<[],;":
            return False
    return bool(end) or bool(_CALL_IN_TAGS.search(calls))


def _breaks(schema: Any, arguments: dict[str, Any]) -> bool:
    """False where the schema is itself broken, refers to another, or takes too long."""
    steps = count()

    def bounded(check: Callable[..., Any]) -> Callable[..., Any]:
        def run(validator: Any, rule: Any, value: Any, own: Any) -> Any:
            if next(steps) > _MOST_STEPS:
                raise TimeoutError
            is_excused = value is None and own.get("nullable")  # As OpenAPI has it.
            return () if is_excused else check(validator, rule, value, own)

        return run

    checks = Draft202012Validator.VALIDATORS | {
        "pattern": _pattern,
        "uniqueItems": lambda *_: (),  # It takes quadratic time.
    }
    checker = validators.extend(
        Draft202012Validator, {name: bounded(check) for name, check in checks.items()}
    )
    try:
        schema = {name: rule for name, rule in schema.items() if name != "$schema"}
        if _UNBOUNDED.search(json.dumps(schema)):
            return False
        return not checker(schema, registry=Registry()).is_valid(arguments)
    except Exception:
        return False


def _pattern(_: Any, pattern: str, value: Any, __: Any) -> Iterator[ValidationError]:
    is_text = isinstance(value, str)
    if is_text and not regex.search(pattern, value, timeout=_PATTERN_SECONDS):
        yield ValidationError("It does not match the pattern.")
