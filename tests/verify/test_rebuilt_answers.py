# SPDX-License-Identifier: Apache-2.0
"""Tool calls and reasoning from text alone, through real models' chat templates.

The model is as harsh as can be: it knows one answer, and once a token differs from
that, it rules out every token. So any mistake in the rebuilding is evidence.
"""

import asyncio
import copy
import json
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest

from tools.fork.project import WORK_TREE
from vllm_verify.judging.judge import Judge
from vllm_verify.judging.layout import find_spans
from vllm_verify.policies.built_in import DEFAULT
from vllm_verify.references import Reference, Rendering
from vllm_verify.references.served.chats import prompt_fields, with_other_chat
from vllm_verify.references.served.local_tokenizer import LocalTokenizer
from vllm_verify.scores.lists import Lists
from vllm_verify.verdicts import BadRequest
from vllm_verify.wire.message import HIDDEN_REASONING, Message, ToolCall

QWEN3, QWEN35 = (f"rust/src/chat/tests/templates/qwen{n}.jinja" for n in (3, 35))
GLM5 = "rust/src/chat/src/renderer/glm5_next/fixtures/glm_5_3.jinja"
EXAMPLE = "examples/tool_chat_template_{}.jinja".format
NOTE = "Quiet ferries leave Tromsø before dawn"
ARGUMENTS = {"text": NOTE, "count": 47}
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
THOUGHT, SAID = "Somebody wants it kept.", "Saving that now."
PROPERTIES = {"text": {"type": "string"}, "count": {"type": "integer"}}
FUNCTION = {
    "name": "save",
    "description": "Keeps a note",
    "parameters": {"type": "object", "properties": PROPERTIES},
}
REQUEST = {
    "messages": [{"role": "user", "content": "Write one down."}],
    "tools": [{"type": "function", "function": FUNCTION}],
    "temperature": 0,
}
# What a tokenizer would not split, were it the template's own.
ENDS = "<|eot_id|>", "<｜end▁of▁sentence｜>", "<|eot|>"


def hermes(arguments=JSON):
    return f'<tool_call>\n{{"name": "save", "arguments": {arguments}}}\n</tool_call>'


XML = (
    f"<tool_call>\n<function=save>\n<parameter=text>\n{NOTE}\n</parameter>\n"
    "<parameter=count>\n47\n</parameter>\n</function>\n</tool_call>"
)
THINKING = f"<think>\n{THOUGHT}\n</think>\n\n"


@cache
def tokenizer_with(path=None):
    if path is None:
        return LocalTokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    template = (WORK_TREE / path).read_text()
    for end in ENDS:
        template = template.replace(end, "<|im_end|>")
    own = copy.copy(tokenizer_with())
    own._own = copy.copy(own._own)
    own._own.chat_template = own._template = template
    return own


@dataclass(kw_only=True)
class _Scripted(Rendering):
    fields: dict
    script: list[int]

    async def templated(self, chat):
        try:
            return await self.vocabulary.prompt(with_other_chat(self.fields, chat))
        except BadRequest:
            return None

    async def score(self, tokens, listed):
        (rival,) = await self.vocabulary.encode(" zebra")
        is_right = [tokens[:n] == self.script[:n] for n in range(1, len(tokens) + 1)]
        is_right = np.array(is_right)[:, None]
        pair = np.column_stack((tokens, [rival] * len(tokens)))
        logprobs = np.where(is_right, [-1e-4, -12], [-12, -1e-4])
        return Lists.of_raw(pair, logprobs, logprobs[:, 0])


@dataclass
class ScriptedReference(Reference):
    tokenizer: LocalTokenizer
    script: list[int]

    async def render(self, case, request):
        fields = prompt_fields(case.route, request)
        prompt = await self.tokenizer.prompt(fields)
        return _Scripted(
            prompt=prompt,
            prompt_length=len(prompt),
            vocabulary=self.tokenizer,
            end_ids=self.tokenizer.end_ids,
            reasoning_markers=("<think>", "</think>"),
            fields=fields,
            script=self.script,
        )


def judged(
    template, written, calls=(JSON,), wanted=None, ids=False, ask=(), bill=(), **message
):
    """The executor has `written` what the real model would, or else `wanted`."""

    async def run():
        own, request = tokenizer_with(template), REQUEST | dict(ask)
        is_cut = "max_tokens" in request
        tokens, script = [
            await own.encode(text + "<|im_end|>" * (not is_cut))
            for text in (written, wanted or written)
        ]
        made = [{"function": {"name": "save", "arguments": each}} for each in calls]
        choice = {
            "message": message | {"tool_calls": made},
            "finish_reason": "length" if is_cut else "stop",
            "token_ids": tokens if ids else None,
        }
        prompt = await own.prompt({"messages": [], **request})
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(tokens)}
        response = {"choices": [choice], "usage": usage | dict(bill)}
        body = {"request": request, "response": response, "per_position": True}
        judge = Judge(ScriptedReference(own, script), DEFAULT)
        return await judge.validate(body | {"draw": "any"})

    return asyncio.run(run())


def scored(result):
    """The text of the tokens that were judged, less blanks."""
    positions = result.distance.positions
    pairs = zip(positions.text, positions.least_error, strict=True)
    return "".join("".join(text for text, error in pairs if error is not None).split())


def rebuilt(result):
    return "".join(result.distance.positions.text)


BOTH = {"reasoning": THOUGHT, "content": SAID}
THINKS = {"ask": {"chat_template_kwargs": {"enable_thinking": True}}}
FAMILIES = {
    "qwen3": (QWEN3, f"{THINKING}{SAID}\n{hermes()}", BOTH),
    "qwen3, untrimmed": (
        QWEN3,
        f"{THINKING}{SAID}\n\n{hermes()}",
        {"reasoning": f"\n{THOUGHT}\n", "content": f"\n\n{SAID}\n\n"},
    ),
    "qwen3, no thought": (QWEN3, hermes(), {}),
    "qwen3, an empty thought": (QWEN3, f"<think>\n\n</think>\n\n{hermes()}", {}),
    "qwen3, thinking off": (QWEN3, hermes(), {"ask": {"reasoning_effort": "none"}}),
    "qwen3, two calls": (QWEN3, f"{hermes()}\n{hermes()}", {"calls": (JSON, JSON)}),
    "qwen3, tight": (QWEN3, hermes(JSON.replace(": ", ":").replace(", ", ",")), {}),
    "qwen3, forced": (QWEN3, hermes(), {"ask": {"tool_choice": "required"}}),
    "qwen3.5": (QWEN35, f"{THOUGHT}\n</think>\n\n{SAID}\n\n{XML}", BOTH | THINKS),
    "qwen3-coder": (EXAMPLE("qwen3coder"), f"{SAID}\n\n{XML}", {"content": SAID}),
    "hermes": (EXAMPLE("hermes"), hermes(), {}),
    "llama 3.1": (
        EXAMPLE("llama3.1_json"),
        f'{{"name": "save", "parameters": {JSON}}}',
        {},
    ),
    "llama 4": (EXAMPLE("llama4_pythonic"), f'[save(text="{NOTE}", count="47")]', {}),
    "deepseek v3.1": (
        EXAMPLE("deepseekv31"),
        (
            "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>save<｜tool▁sep｜>"
            f"{JSON}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
        ),
        {},
    ),
    "glm 5": (
        GLM5,
        (
            f"{THOUGHT}</think>{SAID}<tool_call>save<arg_key>text</arg_key><arg_value>"
            f"{NOTE}</arg_value><arg_key>count</arg_key><arg_value>47</arg_value>"
            "</tool_call>"
        ),
        BOTH,
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_tokens_are_rebuilt_and_only_the_model_s_own_words_judged(family):
    template, written, options = FAMILIES[family]
    result = judged(template, written, **options)
    assert (result.verdict, result.findings) == ("honest", []), result.detail
    # Some characters take several tokens, whose texts are broken.
    assert rebuilt(result).encode("ascii", "ignore") == written.encode(
        "ascii", "ignore"
    )
    # The worst two tokens are left out too, whichever they are.
    words = [
        word for word in (*NOTE.split(), *THOUGHT.split()) if word in scored(result)
    ]
    assert len(words) >= 4 + 4 * ("reasoning" in options)
    assert not any(markup in scored(result) for markup in ("count", "<", '"', "{"))
    assert "choices.message.tool_calls" in result.unchecked and not result.text_checked


@pytest.mark.parametrize("template", [QWEN3, EXAMPLE("hermes")])
def test_reasoning_is_rebuilt_whether_or_not_the_template_keeps_it(template):
    result = judged(template, THINKING + SAID, calls=(), **BOTH)
    assert (result.verdict, rebuilt(result)) == ("honest", THINKING + SAID)
    assert "think" not in scored(result)


def test_a_call_that_the_limit_has_cut_is_judged_as_far_as_it_goes():
    written, _, _ = hermes().partition(" before")
    cut = written.partition('"arguments": ')[2]
    result = judged(QWEN3, written, calls=(cut,), ask={"max_tokens": 99})
    assert (result.verdict, rebuilt(result)) == ("honest", written)


@pytest.mark.parametrize(
    ("written", "delivered"),
    [
        (hermes(), json.dumps(ARGUMENTS, sort_keys=True)),
        (hermes(json.dumps(ARGUMENTS, indent=1, ensure_ascii=False)), JSON),
        (hermes(json.dumps(ARGUMENTS)), JSON),
        (
            hermes(f'{{"count": "47", "text": "{NOTE}"}}'),
            f'{{"count": 47, "text": "{NOTE}"}}',
        ),
        (f'<tool_call>\n{{"arguments": {JSON}, "name": "save"}}\n</tool_call>', JSON),
        (hermes("{text: 1}"), "{text: 1}"),
    ],
    ids=["sorted", "indented", "escaped", "coerced", "name last", "no JSON"],
)
def test_what_a_parser_has_reworded_is_no_evidence(written, delivered):
    result = judged(QWEN3, f"{SAID}\n{written}", calls=(delivered,), content=SAID)
    assert result.verdict != "fraud" and result.distance.log10_evidence <= 0
    assert result.distance.log10_evidence_as_drawn <= 0


LONG = " ".join(f"{a}{b}" for a in ("gl", "sn", "tw", "br") for b in ("op", "ib", "ux"))


@pytest.mark.parametrize("ids", [False, True])
def test_another_model_s_arguments_convict(ids):
    other = json.dumps({"text": LONG})
    result = judged(QWEN3, hermes(other), calls=(other,), wanted=hermes(), ids=ids)
    assert (result.verdict, result.reason) == ("fraud", "distance_exceeded")
    assert judged(QWEN3, hermes(other), calls=(other,), ids=ids).verdict == "honest"


def test_a_bill_that_is_off_by_a_little_does_not_hide_a_swap():
    other = json.dumps({"text": LONG})
    for written, content, verdict in (
        (hermes(other), "", "inconclusive"),
        (f"{LONG}\n{hermes(other)}", LONG, "fraud"),
    ):
        count = len(asyncio.run(tokenizer_with().encode(written)))
        options = {"content": content, "bill": {"completion_tokens": count - 1}}
        result = judged(QWEN3, written, (other,), wanted=hermes(), **options)
        assert result.verdict == verdict


@pytest.mark.parametrize("ids", [False, True])
def test_a_value_that_a_schema_may_have_forced_is_not_judged(ids):
    limited = {"properties": {"text": {"type": "string", "pattern": "^gl"}}}
    tools = [{"type": "function", "function": FUNCTION | {"parameters": limited}}]
    other = json.dumps({"text": LONG})
    result = judged(QWEN3, hermes(other), (other,), hermes(), ids, {"tools": tools})
    assert result.distance.log10_evidence <= 0 and "request.tools" in result.unchecked
    assert "sn" not in scored(result)


@pytest.mark.parametrize(
    "options",
    [
        {"template": QWEN35} | THINKS,
        {"template": QWEN3, "ask": {"include_reasoning": False}},
        {
            "template": QWEN3,
            "bill": {"completion_tokens_details": {"reasoning_tokens": 9}},
        },
    ],
    ids=["the prompt opens it", "the request hides it", "usage counts it"],
)
def test_hidden_reasoning_is_named(options):
    result = judged(written=THINKING + LONG, calls=(), content=LONG, **options)
    assert (result.verdict, result.reason) == ("inconclusive", "partial_evidence")
    assert "reasoning is hidden" in result.detail
    assert HIDDEN_REASONING in result.unchecked and not result.distance.counts
    assert [finding.kind for finding in result.findings] == ["hidden"]


def test_calls_that_the_template_cannot_write_are_not_honest():
    for message in {}, {"content": SAID}:
        result = judged(None, message.get("content", "") + hermes(), **message)
        assert result.reason == "partial_evidence"
        assert "cannot write its tool calls" in result.detail


def test_what_cannot_be_found_among_the_tokens_does_not_pass_for_markup():
    call = ToolCall("save", JSON)
    assert len(find_spans(SAID + hermes(), Message(SAID, "", (call,)))) == 4
    for text in SAID[1:] + hermes(), SAID + hermes().replace("dawn", "dusk"):
        assert find_spans(text, Message(SAID, "", (call,))) is None
