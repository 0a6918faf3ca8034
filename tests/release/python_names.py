# SPDX-License-Identifier: Apache-2.0
"""Describes a Python name as JSON: a signature, a class's members or a value."""

import ast
import dataclasses
import enum
import importlib
import inspect
import json
import pkgutil
import re
import subprocess
import typing
from contextlib import suppress
from functools import cached_property

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, to_jsonable_python

from tests.release.compatibility import ANY_VALUE, TYPE_ALIAS
from tools.fork.project import ROOT

_SERVER = "vllm.entrypoints.openai.validation"
# Every public name in these is pinned. Of any other module, only the path is.
_WHOLE_MODULES = re.compile(
    r"vllm\.(validation|v1\.sample|entrypoints\.openai\.validation_sampling)\b"
    r"|vllm\.entrypoints\.cli\.validate\.exits"
    r"|vllm_audit\.(verdicts|files|rendering|config|sample)\b"
)
# Constants that may be tuned, or that depend on the build.
_ANY_VALUE = re.compile(
    r".*(validation\.(distance|moved)|vllm_audit\.(verdicts|rendering)).*:[A-Z_\d]+$"
    r"|.*:(NATIVE|EDGE_SLACK_.*|SEGMENT_CHARS)$"
)
# Programs, which run when they are imported.
_SCRIPTS = re.compile(r".*\.(__main__|migrations)\b")
# The other names in the releases' docs. Of a class, only the constructor counts.
MENTIONED = (
    "vllm.v1.sample.ops.deterministic:deterministic_sample",
    "vllm.v1.deterministic.admission:admit",
    "vllm.v1.deterministic.collector:EvidenceCollector",
    "vllm.v1.deterministic.sampler:DeterministicSamplerMixin",
    f"{_SERVER}.binding:check_binding",
    f"{_SERVER}.measuring:measure_answer",
    f"{_SERVER}.validator:Validator",
    f"{_SERVER}.validator:Validator.validate",
    "vllm:LLM.validate",
    "vllm.entrypoints.cli.validate:main",
    "vllm.entrypoints.cli.validate:cmd_init",
    "vllm.v1.deterministic.executing.admission:admit",
    "vllm.v1.deterministic.transport.collector:RecordCollector",
    f"{_SERVER}.adapter:RouteAdapter",
    f"{_SERVER}.binding:failed_bindings",
    f"{_SERVER}.comparison:Comparison",
    f"{_SERVER}.inquiry:Inquiry",
    "vllm_audit.commands:main",
)


def describe_checkout():
    """Each of the checkout's modules, with the names that are pinned in it."""
    command = "git", "ls-files", "vllm*/*.py"
    files = subprocess.check_output(command, cwd=ROOT, text=True).split()
    modules = [re.sub(r"(/__init__)?\.py$", "", f).replace("/", ".") for f in files]
    found = {module: {} for module in modules if not _SCRIPTS.match(module)}
    paths = [
        f"{module}:{name}"
        for module in filter(_WHOLE_MODULES.match, found)
        for name in public_names(module)
    ]
    for path in (*paths, *MENTIONED):
        module, _, name = path.partition(":")
        described = ANY_VALUE if _ANY_VALUE.match(path) else describe_name(path)
        found.setdefault(module, {})[name] = described
    return found


def public_names(module):
    """The names that a module's own source defines, or lists in `__all__`."""
    module = importlib.import_module(module)
    yield from getattr(module, "__all__", ())
    for node in ast.parse(inspect.getsource(module)).body:
        targets = getattr(node, "targets", [getattr(node, "target", node)])
        for target in (each for t in targets for each in getattr(t, "elts", [t])):
            name = getattr(target, "name", None) or getattr(target, "id", "_")
            if not name.startswith("_") and name not in ("T", "logger", "core"):
                yield name


def describe_name(path):
    found = pkgutil.resolve_name(path)
    return signature(found) if path in MENTIONED else describe(found)


def describe(value):
    if typing.get_origin(value) is typing.Literal:
        return {"one of": sorted(typing.get_args(value))}
    if typing.get_origin(value):
        return TYPE_ALIAS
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
        return {member.name: member.value for member in cls} | {
            name: signature(member) if callable(member) else "an attribute"
            for name in vars(cls)
            if name[0] != "_" and not isinstance(member := getattr(cls, name), cls)
        }
    members, attributes = {}, {*getattr(cls, "_fields", ())}
    if issubclass(cls, BaseModel):
        attributes |= {*cls.model_fields}
    elif dataclasses.is_dataclass(cls):
        attributes |= {field.name for field in dataclasses.fields(cls)}
    if issubclass(cls, Exception):
        members["caught as"] = [base.__name__ for base in cls.__mro__[1:-3]]
    with suppress(ValueError):  # A constructor that is written in C has none.
        members["()"] = signature(cls)
    ours = [
        base
        for base in cls.__mro__
        if base.__module__.startswith("vllm") or base is cls
    ]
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
    if isinstance(value, set | frozenset):
        value = sorted(value)
    try:
        text = json.dumps(to_jsonable_python(value, fallback=lambda a: a.tolist()))
    except (AttributeError, PydanticSerializationError):
        return ANY_VALUE
    return json.loads(text, parse_constant=str)
