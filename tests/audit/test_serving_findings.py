# SPDX-License-Identifier: Apache-2.0
"""Caps and broken tool calls, which are found with no reference."""

import json

import openai
import pytest
from aiohttp import web

from tests.support.auditor import Auditor, eventually
from tests.support.stand_ins import serving
from vllm_audit.answers.audited import AuditedAnswer
from vllm_audit.standing.inspection import inspect
from vllm_audit.standing.provider import Standing
from vllm_verify.wire.routes import Route

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
CITY["required"] = ["city"]
CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
QUESTION = {"model": "m", "messages": [{"role": "user", "content": "Rain in Oslo?"}]}


def with_tool(schema=CITY, **fields):
    tool = {"type": "function", "function": {"name": "weather", "parameters": schema}}
    return QUESTION | {"tools": [tool], **fields}


def reply(text="Yes", finish="stop", counts=(30, 24), **message):
    choice = {"index": 0, "message": {"content": text, **message}}
    names = "prompt_tokens", "completion_tokens", "total_tokens"
    usage = dict(zip(names, counts, strict=False))
    return {"choices": [choice | {"finish_reason": finish}], "usage": usage}


def calling(arguments, name="weather", finish="tool_calls"):
    call = {"id": "1", "function": {"name": name, "arguments": arguments}}
    return reply(None, finish, tool_calls=[call])


def seen_in(request, response):
    route = Route.of(request, response)
    return inspect(AuditedAnswer("acme", route, request, json.dumps(response), "any"))


def findings_of(*exchanges):
    standing = Standing()
    for request, response in exchanges:
        for seen in seen_in(request, response):
            standing.passing.add("m", seen, None)
    return [(each.kind, each.size, each.is_real) for each in standing.findings]


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (calling('{"city": "Oslo"}'), None),
        (calling('{"city": "Os', finish="length"), None),
        (reply("It is `<tool_call>` that opens a call of weather."), None),
        (reply(f"<tool_call>{CALL[:20]}", "length"), None),
        (reply(f"<tool_call>\n{CALL}\n</tool_call>"), "as_text"),
        (reply(f"[TOOL_CALLS][{CALL}]"), "as_text"),
        (
            reply("<function=weather><parameter=city>A</parameter></function>"),
            "as_text",
        ),
        (reply("<|tool_call_begin|>functions.weather:0{}<|tool_call_end|>"), "as_text"),
        (reply("<｜tool▁call▁begin｜>weather<｜tool▁sep｜>{}"), "as_text"),
        (reply(CALL), "as_json_text"),
        (reply(f"<tool_call>{CALL[:-1]}</tool_call>"), "not_json"),
        (reply("<tool_call>weather(Oslo)</tool_call>"), "not_json"),
        (calling("city=Oslo"), "not_json"),
        (calling("{}", "wether"), "unknown_name"),
        (calling(""), "breaks_schema"),
        (calling('{"city": 3}'), "breaks_schema"),
        (calling(json.dumps('{"city": "Oslo"}')), "breaks_schema"),
    ],
)
def test_each_fault_of_a_call_is_told_apart(response, cause):
    (seen,) = seen_in(with_tool(), response)
    assert getattr(seen.get("tool_calls"), "cause", None) == cause


def test_the_choice_of_tool_is_followed():
    (seen,) = seen_in(with_tool(tool_choice="required"), reply())
    assert seen["tool_calls"].cause == "no_call"
    (seen,) = seen_in(with_tool(tool_choice="none"), reply(f"<tool_call>{CALL}"))
    assert "tool_calls" not in seen


def test_anthropics_route_is_read():
    request = QUESTION | {"tools": [{"name": "weather", "input_schema": CITY}]}
    block = {"type": "tool_use", "id": "1", "name": "weather", "input": {"town": "A"}}
    response = {"type": "message", "content": [block], "stop_reason": "tool_use"}
    (seen,) = seen_in(request, response)
    assert seen["tool_calls"].cause == "breaks_schema"


TWICE = {"anyOf": [{"type": "array", "items": {"$ref": "#/properties/city"}}] * 2}


@pytest.mark.parametrize(
    ("rule", "value"),
    [
        ({"type": "dict"}, "1"),
        ({"type": "string", "nullable": True}, "null"),
        ({"$ref": "#/properties/city"}, "1"),
        ({"pattern": "^(a|a)+$"}, f'"{"a" * 60}b"'),
        (TWICE, "[" * 40 + "1" + "]" * 40),
    ],
    ids=["unknown-type", "nullable", "loop", "slow-pattern", "slow-nesting"],
)
def test_a_schema_that_cannot_be_checked_blames_nobody(rule, value):
    request = with_tool({"properties": {"city": rule}})
    (seen,) = seen_in(request, calling(f'{{"city": {value}}}'))
    assert seen["tool_calls"] is None


def test_a_schema_reads_no_file(tmp_path):
    (other := tmp_path / "other.json").write_text("false")
    (seen,) = seen_in(with_tool({"$ref": other.as_uri()}), calling("{}"))
    assert seen["tool_calls"] is None


def test_a_models_own_bad_calls_are_a_rate_and_no_fault():
    bad, good = ((with_tool(), calling(each)) for each in ("{}", '{"city": ""}'))
    assert findings_of(bad, bad) == []
    ((kind, rate, is_real),) = findings_of(*[bad, good] * 10)
    assert (kind, is_real) == ("tool_calls", False) and 0.49 < rate < 0.51


@pytest.mark.parametrize(
    ("limit", "counts", "found"),
    [
        (4000, lambda n: (30 + n, 24), [("output_cap", 24, True)]),
        (None, lambda n: (30 + n, 2048), [("output_cap", 2048, False)]),
        (24, lambda n: (30 + n, 24), []),
        (25, lambda n: (30 + n, 24), []),
        (9000, lambda n: (30, 8162), []),  # The context is full.
        (9000, lambda n: (30 + n, 7000 - n), []),
        (4000, lambda n: (30, 24, 4030), []),  # The rest was reasoning.
    ],
)
def test_a_cap_is_told_from_other_cuts(limit, counts, found):
    request = QUESTION | {"max_tokens": limit}
    cut = [(request, reply("Yes", "length", counts(n))) for n in range(6)]
    assert findings_of(*cut) == found


@pytest.mark.parametrize(
    ("response", "count"),
    [
        (reply(reasoning_content="Hmm."), 1),
        (reply("<think>Hmm.</think>Yes"), 1),
        (reply("<think>\n\n</think>Yes", reasoning="\n"), 0),
    ],
)
def test_reasoning_that_was_turned_off_is_seen(response, count):
    found = findings_of((QUESTION | {"reasoning_effort": "none"}, response))
    assert found == [("setting_ignored", 1, False)] * count
    assert findings_of((QUESTION, response)) == []


@pytest.mark.parametrize(
    ("cached", "found"), [(0, [("prompt_short", 180, False)]), (192, [])]
)
def test_fewer_tokens_than_words_are_seen(cached, found):
    request = {"messages": [{"role": "user", "content": "word " * 200}]}
    response = reply(counts=(20, 1))
    response["usage"]["prompt_tokens_details"] = {"cached_tokens": cached}
    assert findings_of(*[(request, response)] * 2) == found


def test_answers_that_are_not_picked_are_inspected(tmp_path):
    replies = {
        "capped": reply("Yes", "length"),
        "unparsed": reply(f"<tool_call>{CALL}</tool_call>"),
        "sound": calling('{"city": "Oslo"}'),
    }

    async def answer(http):
        return web.json_response(replies[http.match_info["name"]])

    app = web.Application()
    app.router.add_post("/{name}/v1/chat/completions", answer)
    options = "serve", "--sample-rate", "1e-9", "--no-spot-checks", "--concurrency", "0"
    with serving(app) as url:
        providers = [f"--provider={name}={url}/{name}/v1" for name in replies]
        with Auditor(tmp_path, *options, *providers) as auditor:
            for name in [*reversed(replies)] * 6:
                client = openai.OpenAI(base_url=f"{auditor.url}/{name}/v1", api_key="k")
                client.chat.completions.create(**with_tool(max_tokens=4000))
            eventually(lambda: auditor.provider("capped")["state"] == "suspect")
            capped, unparsed, sound = map(auditor.provider, replies)
            (cap,), (calls,) = capped["findings"], unparsed["findings"]
            pages = [auditor.get(f"/answers/{own}") for own in calls["examples"]]
    assert (cap["size"], cap["rate"], cap["peers"]["rate"]) == (24, 1, 0)
    assert "24 tokens" in capped["why"] and not sound["findings"]
    assert (calls["causes"], calls["peers"]["causes"]) == (
        {"as_text": 1},
        {"as_text": 0},
    )
    assert unparsed["state"] == "suspect" and unparsed["pending"] == 3
    assert len(pages) == 3 and all("tool_call" in page.text for page in pages)
