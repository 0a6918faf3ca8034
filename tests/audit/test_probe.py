# SPDX-License-Identifier: Apache-2.0
"""`probe` and `baseline` at their defaults, before toy servers that only chat."""

import asyncio
import gzip
import json
import shutil
from xml.etree import ElementTree

import pytest
import requests
from aiohttp import web

import vllm_audit
from tests.support.auditor import Auditor, eventually
from tests.support.stand_ins import serving
from tests.support.toy_chats import MODEL, ToyChat, chat_app
from vllm_audit.commands import main
from vllm_audit.probing.agreement import Agreement
from vllm_verify.wire.bare import read_bare_answer
from vllm_verify.wire.thinking import SPELLINGS_OFF

ODD = "<b>*q4|"


@pytest.fixture
def toys(tmp_path, monkeypatch, seeded_prompts):
    monkeypatch.setenv("COLUMNS", "999")
    monkeypatch.chdir(tmp_path)
    errors = {"f16": 0.05, "twin": 0.03, ODD: 1.2, "small": 2.0}
    chats = {name: ToyChat(error, has_logprobs=False) for name, error in errors.items()}
    chats["ref"] = ToyChat()
    with serving(chat_app(chats)) as url:
        for name, own in chats.items():
            own.url = f"{url}/{name}/v1"
        chats["gone"] = ToyChat()
        chats["gone"].url = f"{url}/nobody/v1"
        yield chats


@pytest.fixture
def run(toys, capsys):
    def run(*args, of=()):
        named = (f"--provider={name}={toys[name].url}" for name in of)
        return main([*args, *named]), *capsys.readouterr()

    return run


def states(providers):
    return {own["name"]: own["state"] for own in providers}


def billed(chat):
    return sum(request["max_tokens"] for request in chat.requests)


def test_one_command_tells_providers_apart_from_text(run, toys, tmp_path):
    outputs = "--json", "--report=r.html", "--junit=j.xml"
    names = "f16", ODD, "small", "gone"
    status, out, _ = run("probe", "--reference", toys["ref"].url, *outputs, of=names)
    honest, cheap, _, gone = providers = json.loads(out)["providers"]
    assert status == 3
    assert [*states(providers).values()] == ["ok", "suspect", "suspect", "unchecked"]
    assert "only chats" in honest["why"] and "No power" in gone["why"]
    assert honest["match_rate"] > cheap["match_rate"] > 0
    assert honest["first_token_seconds"] > 0
    for own in providers:
        assert own["tokens_spent"]["output"] == billed(toys[own["name"]]) < 1000
    report = (tmp_path / "r.html").read_text()
    assert report.count("<svg") == 3 and "<b>" not in report and "&lt;b&gt;" in report
    cases = ElementTree.parse("j.xml").getroot()
    outcomes = ["".join(each.tag for each in case) for case in cases]
    assert outcomes == ["", "failure", "failure", "error"]
    assert run("export", "--provider=small", "--output=case.zip")[0] == 0
    assert "judged again in full" in run("check", "case.zip")[1]


def test_faults_of_serving_are_tried_on_purpose(run, toys):
    def edited(name, change):
        answer = toys[name].answer
        toys[name].answer = lambda request: answer(change(request))

    def refusing(request):
        if request.keys() & {"tools", *SPELLINGS_OFF} or len(str(request)) > 2000:
            raise web.HTTPBadRequest
        return request

    toys[ODD].error = toys["small"].error = 0
    edited("f16", refusing)
    edited("twin", lambda r: r | {"max_tokens": min(r["max_tokens"], 30)})
    edited(ODD, lambda r: r | {"messages": r["messages"][-1:]})
    toys["small"].edit = lambda request, choice: choice["message"].update(
        {"reasoning": "Hmm."} if "thinking" in request else {}
    )
    names = "f16", "twin", ODD, "small"
    _, out, _ = run("probe", "--reference", toys["ref"].url, "--json", of=names)
    providers = json.loads(out)["providers"]
    kinds = [[finding["kind"] for finding in own["findings"]] for own in providers]
    assert kinds == [[], ["output_cap"], ["prompt_dropped"], ["setting_ignored"]]
    assert providers[0]["state"] == "ok"


def test_a_baseline_stands_in_until_it_is_used_up(run, toys, tmp_path):
    saving = "--reference", toys["ref"].url, "--output=b.json", "--count=60"
    assert run("baseline", *saving)[0] == 0
    toys["ref"].requests.clear()
    text = (tmp_path / "b.json").read_text()
    assert "127.0.0.1" not in text
    (tmp_path / "b.json").write_bytes(gzip.compress(text.encode("utf-16")))

    status, out, _ = run("probe", "--baseline=b.json", "--report=r.md", of=["f16", ODD])
    header, honest, cheap = out.splitlines()[-3:]
    assert status == 3 and header.startswith("Provider  State")
    assert honest.split()[:2] == ["f16", "ok"] and cheap.split()[1] == "suspect"
    report = (tmp_path / "r.md").read_text()
    assert r"| \<b\>\*q4\| | suspect |" in report and "=O=" in report

    for _ in range(3):
        status, out, errors = run("probe", "--baseline=b.json", of=["f16"])
    assert status == 2 and "f16: unchecked. The baseline is used up" in out
    known = [question["request"] for question in json.loads(text)["questions"]]
    asked = [{"messages": own["messages"]} for own in toys["f16"].requests]
    assert [asked.count(question) for question in known] == [1] * 60
    assert not toys["ref"].requests


def test_an_unreadable_answer_beside_a_baseline_is_the_providers_fault(
    run, toys, tmp_path
):
    saving = "--reference", toys["ref"].url, "--output=b.json", "--count=2"
    assert run("baseline", *saving)[0] == 0
    request = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0}
    (tmp_path / "log").write_text(json.dumps({"request": request, "response": {}}))
    _, out, _ = run("check", "log", "--baseline=b.json", "--json")
    result = json.loads(out.splitlines()[0])
    assert (result["reason"], result["fault"]) == ("malformed_response", "executor")


def test_a_baseline_of_ones_own_prompts(run, toys, tmp_path):
    lines = [
        {"messages": [{"role": "user", "content": f"é {n}"}], "stop": ["x"]}
        | {"max_tokens": 7, "model": "other", "api_key": "sk-secret"}
        for n in (1, 2, 1)
    ]
    text = "\ufeff" + "".join(json.dumps(line) + "\r\n" for line in lines)
    (tmp_path / "p.jsonl").write_text(text)
    saving = "baseline", "--reference", toys["ref"].url, "--output=b.json"
    assert run(*saving, "--prompts=p.jsonl")[0] == 0
    saved = json.loads((tmp_path / "b.json").read_text())["questions"]
    assert [(set(q["request"]), len(q["answer"]["tokens"])) for q in saved] == [
        ({"messages", "stop"}, 7)
    ] * 2
    for bad, cause in (
        ('{"prompt": "Hi"}', "`messages`"),
        ('{"messages": [', "cut short"),
    ):
        (tmp_path / "p.jsonl").write_text(text + bad)
        status, _, errors = run(*saving, "--prompts=p.jsonl")
        assert status == 2 and "p.jsonl:4: " in errors and cause in errors


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ([], "nothing to compare with"),
        (["--baseline=none.json"], "none.json cannot be used as a baseline"),
        (["--baseline=cut.json"], "cut short"),
        (["--baseline=new.json"], "of a newer vllm-audit"),
        (["--baseline=cut.json", "--reference=http://127.0.0.1"], "either a `url`"),
        (["--baseline=cut.json", "--report=r.pdf"], ".md or .html"),
        (["--provider-key-env=f16=NO_SUCH_KEY"], "NO_SUCH_KEY"),
        (["--upstream=f61=x"], "a provider's name"),
    ],
)
def test_a_wrong_call_buys_nothing(run, toys, tmp_path, args, cause):
    (tmp_path / "cut.json").write_text('{"object": "baseline", "form')
    (tmp_path / "new.json").write_text('{"object": "baseline", "format": 2}')
    status, _, errors = run("probe", *args, of=["f16"])
    assert status == 2 and cause in errors and not toys["f16"].requests


def test_each_provider_gets_its_own_key_model_and_upstream(run, toys, monkeypatch):
    monkeypatch.setenv("F16_KEY", "sk-f16")
    own = "--provider-key-env=f16=F16_KEY", "--provider-model=f16=x/toy"
    own += "--upstream=f16=acme", "--reference", toys["ref"].url, "--budget=8"
    status, out, _ = run("probe", *own, of=["f16", "twin"])
    first, second = toys["f16"].requests[0], toys["twin"].requests[0]
    assert (first["model"], first["provider"]["only"]) == ("x/toy", ["acme"])
    assert second["model"] == MODEL and "provider" not in second
    assert (toys["f16"].keys, toys["twin"].keys) == ({"Bearer sk-f16"}, {None})
    assert status == 3 and out.count("a larger --budget") == 2


def test_one_that_answers_only_some_requests_is_not_ok(toys):
    def refuse_half(request, choice):
        if len(str(request["messages"])) % 2:
            raise web.HTTPInternalServerError()

    toys["f16"].edit = refuse_half
    result = vllm_audit.probe({"f16": toys["f16"].url}, reference=toys["ref"].url)
    (own,) = result.providers
    assert own["state"] == "unchecked" and "no answer to" in own["why"]


def test_with_no_reference_from_a_notebook(toys, tmp_path):
    async def cell():
        names = "f16", "twin", ODD, "small"
        return vllm_audit.probe({name: toys[name].url for name in names})

    result = asyncio.run(cell())
    found = states(result.providers)
    assert [*found.values()] == ["unchecked", "unchecked", "suspect", "suspect"]
    assert result.providers[0]["agrees_with"] == ["twin"]
    assert max(map(billed, toys.values())) <= 1000 and not [*tmp_path.iterdir()]
    table = result._repr_html_()
    assert "Agreement does not prove" in table and "&lt;b&gt;*q4|" in table
    with pytest.raises(ValueError, match="top_logprobs"):
        vllm_audit.probe({"a": toys["f16"].url}, reference=toys["twin"].url)


@pytest.mark.parametrize(
    "chats",
    [
        [ToyChat(noise=0.7, seed=n) for n in range(4)],
        [ToyChat(), ToyChat(), ToyChat(noise=0.25)],
        [ToyChat(), ToyChat(), ToyChat(1.5), ToyChat(1.5)],
        [ToyChat(), ToyChat(1.5)],
    ],
    ids=["all noisy", "beside twins", "two camps", "only two"],
)
def test_nobody_is_the_odd_one_out(chats):
    agreement = Agreement([*"abcd"[: len(chats)]])
    for number in range(80):
        request = {"messages": [number], "temperature": 0, "max_tokens": 12}
        answers = (read_bare_answer(own.answer(request)) for own in chats)
        agreement.add(dict(zip(agreement.names, answers, strict=True)))
    assert {agreement.as_json(n)["state"] for n in agreement.names} == {"unchecked"}


@pytest.mark.parametrize(
    "source", ["--reference", pytest.param("--baseline", marks=pytest.mark.slow)]
)
def test_the_gateway_judges_by_spot_checks_and_says_so(run, toys, tmp_path, source):
    place = toys["ref"].url
    if source == "--baseline":
        run(
            "baseline",
            "--reference",
            place,
            "--output",
            place := "b.json",
            "--count=60",
        )
    names = "f16", "small"
    named = (f"--provider={name}={toys[name].url}" for name in names)
    with Auditor(tmp_path, "serve", *named, source, place) as auditor:
        for name in names:
            messages = [{"role": "user", "content": "A secret. " * 99}]
            body = {"model": MODEL, "messages": messages, "max_tokens": 9}
            assert requests.post(f"{auditor.url}/{name}/v1/chat/completions", json=body)
        eventually(lambda: auditor.provider("small")["state"] == "suspect")
        eventually(lambda: auditor.provider("f16")["state"] == "ok")
        honest = auditor.provider("f16")
    assert "are compared" in honest["why"] and honest["reasons"]["not_compared"]
    assert "secret" not in str(toys["ref"].requests)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp")
def test_with_llama_cpp_as_the_reference(server, monkeypatch):
    from tests.support.other_engines import serve_llama_cpp

    monkeypatch.setenv("VLLM_API_KEY", server.key)
    with serve_llama_cpp() as real, serve_llama_cpp("Q4_0") as copy:
        vllm = {"url": f"{server.url}/v1", "api_key_env": "VLLM_API_KEY"}
        result = vllm_audit.probe(
            {"vllm": vllm, "copy": f"{copy.url}/v1"},
            reference=f"{real.url}/v1",
            logprobs=False,
        )
    assert states(result.providers) == {"vllm": "ok", "copy": "suspect"}
    assert all(own["tokens_per_second"] for own in result.providers)
