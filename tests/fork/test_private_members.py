# SPDX-License-Identifier: Apache-2.0
"""The private members of upstream that the fork uses. Any release may change them."""

import ast
import importlib
import inspect
import pkgutil
import re
from functools import cache
from pathlib import Path

import pytest

from tools.fork import series
from tools.fork.project import ROOT

_CHAT = "vllm.entrypoints.openai.chat_completion.serving"
_RESPONSES = "vllm.entrypoints.openai.responses"

# Each is here because nothing public does its job, short of a copy that could drift.
PRIVATE_MEMBERS = {
    "vllm.entrypoints.anthropic.serving:AnthropicServingMessages": [
        "_merge_inline_system"
    ],
    "vllm.entrypoints.llm:LLM": ["_preprocess_cmpl"],
    _CHAT: ["_get_mm_token_counts"],
    f"{_CHAT}:OpenAIServingChat": [
        "_base_request_id",
        "_check_model",
        "_engine_reasoning_kwargs",
        "_get_decoded_token",
        "_make_parser",
        "_maybe_get_adapters",
        "_preflight",
    ],
    f"{_RESPONSES}.protocol:ResponsesRequest": ["_grammar_from_parser"],
    f"{_RESPONSES}.serving:OpenAIServingResponses": [
        "_generate_with_builtin_tools",
        "_make_response_output_items",
        "_make_response_parser",
        "_process_simple_streaming_events",
    ],
    "vllm.sampling_params:StructuredOutputsParams": ["_backend"],
    "vllm.v1.engine.detokenizer:BaseIncrementalDetokenizer": [
        "_last_output_text_offset"
    ],
    "vllm.v1.worker.cpu.sampler:CPUSampler": ["_sample_random"],
    "vllm.v1.worker.gpu.sample.sampler:Sampler": ["_sample_random"],
    "vllm.v1.worker.gpu.spec_decode.rejection_sampler:RejectionSampler": ["_verify"],
    "vllm.v1.worker.lora_model_runner_mixin:LoRAModelRunnerMixin": [
        "_set_active_loras"
    ],
}
_OF_PYTHON = {"_asdict", "_fields", "_replace", "_SubParsersAction"}
_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef
_SOURCES = [
    path
    for folder in ("vllm", "tools", "benchmarks", "examples")
    for path in ROOT.glob(f"{folder}/**/*.py")
]


def test_the_fork_uses_exactly_the_listed_members():
    listed = {name for names in PRIVATE_MEMBERS.values() for name in names}
    used = set()
    for path in _SOURCES:
        used |= reached_for(parsed(path))
    for cls in our_subclasses():
        used |= inherited_by(cls)
    assert used == listed, "Use a public member, or correct PRIVATE_MEMBERS."


@pytest.mark.parametrize("owner", PRIVATE_MEMBERS)
def test_upstream_has_the_listed_members(owner):
    found = pkgutil.resolve_name(owner)
    members = upstreams_members(found) if inspect.isclass(found) else vars(found)
    assert [name for name in PRIVATE_MEMBERS[owner] if name not in members] == []


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("handler._secret()", {"_secret"}),
        ("handler._secret = 1", {"_secret"}),
        ("getattr(handler, '_secret')", {"_secret"}),
        ("from vllm.outputs import _secret", {"_secret"}),
        ("class A:\n def f(self, other): self._mine = other._mine", set()),
        ("params._given_tokens, row._replace(), row.__class__", set()),
    ],
)
def test_a_use_is_recognised(source, names):
    assert reached_for(ast.parse(source)) == names


def reached_for(tree):
    """What a file imports, or takes from another object, that is not the fork's."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name) if not is_on_self(node):
                names.add(name)
            case ast.Call(
                func=ast.Name("getattr" | "setattr" | "hasattr"),
                args=[_, ast.Constant(name), *_],
            ):
                names.add(name)
            case ast.ImportFrom(module=str(module)) if module.split(".")[0] == "vllm":
                names |= {alias.name for alias in node.names}
    return private(names) - defined_in(tree) - shared_by_our_files() - _OF_PYTHON


def inherited_by(cls):
    """What a subclass uses, overrides or hides. A mixin shows its part only here."""
    names = set()
    for tree in (class_tree(base) for base in cls.__mro__ if is_ours(base)):
        names |= defined_in(tree) | {n.attr for n in ast.walk(tree) if is_on_self(n)}
    return private(names) & upstreams_members(cls) if names else set()


def our_subclasses():
    for path in _SOURCES:
        parts = path.relative_to(ROOT).with_suffix("").parts
        classes = [n for n in parsed(path).body if isinstance(n, ast.ClassDef)]
        for node in classes:
            if node.bases and parts[0] == "vllm":
                name = ".".join(parts).removesuffix(".__init__")
                yield getattr(importlib.import_module(name), node.name)


def upstreams_members(cls):
    bases = (b for b in cls.__mro__ if b.__module__.split(".")[0] == "vllm")
    return set().union(*(defined_in(class_tree(b)) for b in bases if not is_ours(b)))


@cache
def shared_by_our_files():
    """Our functions and declared fields, with the fields that the patches add."""
    patches = "".join(patch.diff() for patch in series.read())
    names = set(re.findall(r"^\+    (_\w+):", patches, flags=re.MULTILINE))
    for node in (node for path in _SOURCES for node in parsed(path).body):
        if isinstance(node, _FUNCTIONS):
            names.add(node.name)
        elif isinstance(node, ast.ClassDef):
            names |= {n.target.id for n in node.body if isinstance(n, ast.AnnAssign)}
    return names


def defined_in(tree):
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                names.add(name)
            case ast.Name(name, ast.Store()):
                names.add(name)
            case ast.Attribute(attr=name, ctx=ast.Store()) if is_on_self(node):
                names.add(name)
    return names


def private(names):
    return {name for name in names if name.startswith("_") and not name.endswith("_")}


def is_on_self(node):
    is_attribute = isinstance(node, ast.Attribute)
    return is_attribute and ast.unparse(node.value) in ("self", "cls", "super()")


def is_ours(cls):
    return cls.__module__.startswith("vllm.") and file_of(cls) in _SOURCES


def class_tree(cls):
    classes = (n for n in parsed(file_of(cls)).body if isinstance(n, ast.ClassDef))
    return next(node for node in classes if node.name == cls.__name__)


def file_of(cls):
    return Path(inspect.getfile(cls)).resolve()


@cache
def parsed(path):
    return ast.parse(path.read_text())
