# SPDX-License-Identifier: Apache-2.0
"""Rules for the fork's own source that no linter has."""

import ast
import re
import sys

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tools.fork.project import ROOT, own_requirements

CONTRACTS = ROOT / "vllm/v1/sample/deterministic_utils.py"
_VERSION = re.compile(
    r"""\b(contract_version|CONTRACT_\d\w*|CONTRACT_VERSIONS|(?i:contract)\.version)\b
    | _CONTRACT\.version\b | ['"]\d\.\d\.\d['"]""",
    re.VERBOSE,
)


def sources(*patterns):
    return [path for pattern in patterns for path in ROOT.glob(f"{pattern}/**/*.py")]


def version_comparisons(source):
    """The lines that compare a version, or match or take one apart."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Compare(ops=[ast.Is() | ast.IsNot()]):
                continue
            case ast.Compare(left=ast.Constant("contract_version")):
                continue
            case ast.Compare():
                operands = [node.left, *node.comparators]
            case ast.Match():
                operands = [node.subject]
            case ast.Attribute(attr="startswith" | "endswith" | "split"):
                operands = [node.value]
            case _:
                continue
        if any(map(_is_version, operands)):
            yield node.lineno


def _is_version(node):
    if isinstance(node, ast.Call) and not ast.unparse(node.func).endswith(".get"):
        return False  # Such as find_contract(contract_version).
    return _VERSION.search(ast.unparse(node))


def test_only_the_contracts_compare_a_version():
    found = [
        f"{path.relative_to(ROOT)}:{line}"
        for path in sources("vllm*", "tools", "benchmarks", "examples", "tests/support")
        if path != CONTRACTS
        for line in version_comparisons(path.read_text())
    ]
    assert not found, "Give Contract a field or a method, and ask that."


@pytest.mark.parametrize(
    ("source", "compares"),
    [
        ("artifact.contract_version == other", True),
        ("version != CONTRACT_1_1", True),
        ("version in CONTRACT_VERSIONS", True),
        ("version in ('1.0.0', '1.1.0')", True),
        ("header.get('contract_version') >= other", True),
        ("contract.version == other", True),
        ("contract_version.startswith('1.')", True),
        ("match contract_version:\n case _: pass", True),
        ("contract_version is None", False),
        ("'contract_version' in header", False),
        ("find_contract(contract_version) in known", False),
    ],
)
def test_a_comparison_is_recognised(source, compares):
    assert any(version_comparisons(source)) == compares


def test_what_the_package_imports_is_declared():
    imported = set()
    for path in sources("vllm*"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    imported -= {"torch", *sys.stdlib_module_names}
    imported -= {folder.name for folder in ROOT.glob("vllm*")}
    declared = {Requirement(line).name for line in own_requirements("runtime.in")}
    missing = {*map(canonicalize_name, imported)} - {*map(canonicalize_name, declared)}
    assert not missing, "Add it to requirements/runtime.in."
