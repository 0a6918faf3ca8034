# SPDX-License-Identifier: Apache-2.0
"""Describes a Python name as JSON: a signature, a class's members or a value."""

import ast
import dataclasses
import enum
import importlib
import inspect
import json
import pkgutil
import typing
from functools import cached_property

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

_SERVER = "vllm.entrypoints.openai.validation"
# The rows Contract and Verdicts of the release's docs/architecture.md.
WHOLE_MODULES = (
    "vllm.v1.sample.deterministic_utils",
    "vllm.v1.sample.exact_draw",
    "vllm.entrypoints.openai.validation_sampling",
    *(f"{_SERVER}.{name}" for name in ("document", "case", "answer", "artifact")),
    *(f"{_SERVER}.{name}" for name in ("digest", "signature", "replay", "scores")),
    *(f"{_SERVER}.{name}" for name in ("gaps", "support", "betting", "policy")),
    # What their functions return and raise.
    f"{_SERVER}.protocol",
    f"{_SERVER}.verdicts",
)
# The other names in the release's docs. Of a class, only the constructor counts.
MENTIONED = (
    "vllm.v1.sample.ops.deterministic:deterministic_sample",
    "vllm.v1.deterministic.admission:admit",
    "vllm.v1.deterministic.collector:EvidenceCollector",
    "vllm.v1.deterministic.sampler:DeterministicSamplerMixin",
    f"{_SERVER}.binding:check_binding",
    f"{_SERVER}.measuring:measure_answer",
    f"{_SERVER}.validator:Validator",
    f"{_SERVER}.validator:Validator.validate",
)


def public_names(module):
    """The names that a module's own source defines."""
    for node in ast.parse(inspect.getsource(importlib.import_module(module))).body:
        targets = getattr(node, "targets", [getattr(node, "target", node)])
        for target in targets:
            name = getattr(target, "name", None) or getattr(target, "id", "_")
            if not name.startswith("_") and name not in ("T", "logger", "core"):
                yield name


def describe_name(path):
    found = pkgutil.resolve_name(path)
    return signature(found) if path in MENTIONED else describe(found)


def describe(value):
    if typing.get_origin(value):
        return "a type alias"
    if inspect.isclass(value):
        return _describe_class(value)
    return signature(value) if callable(value) else _plain(value)


def signature(function):
    """Such as "def (a, b=1)". Annotations are no promise to a running program."""
    parameters = [
        p.replace(annotation=p.empty, default=_default(p.default))
        for p in inspect.signature(function).parameters.values()
    ]
    kind = "async def" if inspect.iscoroutinefunction(function) else "def"
    return f"{kind} {inspect.Signature(parameters)}"


def _default(value):
    if isinstance(value, enum.Enum):
        return value.value
    is_literal = isinstance(value, None | str | int | float | tuple)
    return value if is_literal or value is inspect.Parameter.empty else ...


def _describe_class(cls):
    if issubclass(cls, enum.Enum):
        return {member.name: member.value for member in cls}
    members, attributes = {}, {*getattr(cls, "_fields", ())}
    if issubclass(cls, BaseModel):
        attributes |= {*cls.model_fields}
    elif dataclasses.is_dataclass(cls):
        attributes |= {field.name for field in dataclasses.fields(cls)}
    if issubclass(cls, Exception):
        members["caught as"] = [base.__name__ for base in cls.__mro__[1:-3]]
    if not issubclass(cls, Exception) or inspect.isfunction(cls.__init__):
        members["()"] = signature(cls)
    ours = [base for base in cls.__mro__ if base.__module__ != "builtins"]
    for name in sorted({name for base in ours for name in vars(base)}):
        if name.startswith("_") or hasattr(BaseModel, name):
            continue
        member = getattr(cls, name, None)
        if isinstance(member, property | cached_property) or not callable(member):
            attributes.add(name)
        else:
            members[name] = signature(member)
    return members | ({"attributes": sorted(attributes)} if attributes else {})


def _plain(value):
    text = json.dumps(to_jsonable_python(value, fallback=lambda a: a.tolist()))
    return json.loads(text, parse_constant=str)
