# SPDX-License-Identifier: Apache-2.0
"""The Python and Go that the user docs show is there, and their examples run."""

import doctest
import importlib.util
import inspect
import json
import pkgutil
import re
import shutil
from unittest import mock

import httpx
import openai
import pytest

import vllm_audit
from tests.release.user_docs import all_pages, page, some
from tests.v1.validation.cli_runner import FIXTURES, sample
from tools.fork.project import ROOT
from vllm import LLM, CompletionOutput, SamplingParams
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.validation.replay import validate_offline
from vllm_audit.probing.results import ProbeResult


def test_the_python_api_page(monkeypatch):
    monkeypatch.chdir(ROOT)
    results = doctest.testfile("docs/reference/python-api.md", module_relative=False)
    assert results.attempted and not results.failed


def test_the_other_python_examples_run(tmp_path, monkeypatch):
    """A stored answer stands in for the server, and `LLM`'s signatures for a model."""
    record, sent = sample("1.0.0"), []

    def serve(request):
        sent.append(json.loads(request.content))
        return httpx.Response(200, json=record["response"])

    monkeypatch.chdir(tmp_path)
    shutil.copy(FIXTURES / "policy/format-2.json", "fleet.json")
    output = CompletionOutput(0, "", [], None, None)
    llm = mock.create_autospec(LLM, instance=True)
    llm.generate.return_value = [mock.Mock(outputs=[output])]
    client = openai.OpenAI(
        base_url="http://127.0.0.1/v1",
        api_key="key",
        http_client=httpx.Client(transport=httpx.MockTransport(serve)),
    )
    probed = mock.create_autospec(ProbeResult([], ""), providers=[])
    probe = mock.create_autospec(vllm_audit.probe, return_value=probed)
    monkeypatch.setattr(vllm_audit, "probe", probe)
    given = record | {
        **{"OpenAI": openai.OpenAI, "ACME_KEY": "key"},
        **{"json": json, "SamplingParams": SamplingParams},
        **{"client": client, "model": "m", "messages": record["request"]["messages"]},
        **{"executor": llm, "validator": llm, "prompts": ["Hi"]},
    }
    made = {}
    for block in all_pages(but="fork").blocks("python"):
        own = {}
        exec(block, dict(given), own)
        made |= own

    (request,) = sent
    assert request.keys() <= ChatCompletionRequest.model_fields.keys()
    assert made["completion"].choices[0].artifact["positions"]
    assert made["params"].inference_id
    llm.validate.assert_called_once()
    assert validate_offline(made["body"]).verdict == "honest"


def resolves(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def test_dotted_python_names_resolve():
    docs = all_pages()
    names = docs.spans(r"vllm(_verify|_audit)?(\.\w+)+")
    names |= {f"vllm.{name}" for name in docs.spans(r"LLM\.\w+")}
    placed = docs.find(r"`(\w+)` in `(vllm\w*(?:\.\w+)+)`")
    names |= {f"{module}.{name}" for name, module in placed}
    assert sorted(name for name in names if not resolves(name)) == []


def test_llm_validate_has_its_options():
    shown = page("api").sentence("`LLM.validate` takes") - {"LLM.validate"}
    assert set(some(shown)) <= inspect.signature(LLM.validate).parameters.keys()


def test_modules_that_are_run_exist():
    modules = all_pages().find(r"python -m ([\w.]*\w)")
    assert sorted(m for m in modules if not importlib.util.find_spec(m)) == []


@pytest.fixture(scope="module")
def go_names():
    """What the package declares, with fields and methods as `Type.Name`."""
    files = (ROOT / "go/detsample").glob("*.go")
    source = "\n".join(f.read_text() for f in files if not f.stem.endswith("_test"))
    names = set(re.findall(r"^(?:func|type|const|var) (\w+)", source, re.M))
    for group in re.findall(r"^(?:const|var) \((.*?)^\)", source, re.M | re.S):
        names.update(re.findall(r"^\t(\w+)", group, re.M))
    for name, body in re.findall(
        r"^type (\w+) struct \{$(.*?)^\}", source, re.M | re.S
    ):
        names.update(f"{name}.{f}" for f in re.findall(r"^\t(\w+)", body, re.M))
    methods = re.findall(r"^func \(\w+ \*?(\w+)\) (\w+)", source, re.M)
    return names | set(map(".".join, methods))


def test_go_entry_points_exist(go_names):
    go = page("go")
    shown = go.names("Function") | go.spans(r"[A-Z]\w*[a-z]\w*(\.[A-Z]\w+)?")
    shown |= go.find(r"detsample\.([A-Z]\w+)")
    fields = go.section("Check an answer").find(r"\bresult\.([A-Z]\w+)")
    shown |= {f"Result.{field}" for field in fields}
    assert shown - go_names == set()
