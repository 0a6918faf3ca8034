# SPDX-License-Identifier: Apache-2.0
"""Other services and other models' formats, as providers and as references.

The replies have the shapes of the packages openrouter 1.3.277, together 3.7.0,
fireworks-ai 1.2.49 and sglang 1.0.1. The prompts are written by upstream's own code.
"""

import asyncio
import json
import shutil
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path

import mistral_common
import pytest
from transformers import AutoTokenizer

from tests.support.scripted_server import MODEL, ScriptedServer
from tests.support.servers import SMALL_MODEL
from tools.fork.project import WORK_TREE
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.parser import harmony_utils
from vllm.renderers.hf import _detect_content_format
from vllm.tokenizers.deepseek_v4 import get_deepseek_v4_tokenizer
from vllm.tokenizers.deepseek_v32 import get_deepseek_v32_tokenizer
from vllm_verify.judging.judge import Judge
from vllm_verify.policies.built_in import PRODUCTION
from vllm_verify.references.served import ServedReference
from vllm_verify.references.served.connection import Unusable
from vllm_verify.references.served.local_tokenizer import LocalTokenizer
from vllm_verify.references.served.scorer import Method
from vllm_verify.verdicts import BadRequest

CHAT = {"messages": [{"role": "user", "content": "Oslo?"}], "temperature": 0}
THOUGHT = "They want to know how one gets around there."
SAID = "Quiet ferries leave the harbour before dawn, and nobody hurries to catch them."
OTHER = (
    "Loud trams fill every narrow street until late at night while tired bakers sell "
    "warm bread from yellow carts beside old stone walls where seven children play "
    "with paper boats under grey clouds that drift slowly over green hills toward home"
)
ARGUMENTS = '{"text": "Quiet ferries leave before dawn"}'
PARAMETERS = {"type": "object", "properties": {"text": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "save", "parameters": PARAMETERS}}]
CALLS = [{"type": "function", "function": {"name": "save", "arguments": ARGUMENTS}}]
EOS = "<｜end▁of▁sentence｜>"
DEEPSEEK_TOKENS = "<｜begin▁of▁sentence｜>", EOS, "<｜User｜>", "<｜Assistant｜>"
# Kimi K2's turns as SGLang has them, and its calls as upstream's parser reads them.
KIMI = (
    "{% for m in messages %}<|im_{{ m.role }}|>{{ m.role }}<|im_middle|>"
    "{{ m.content }}{% if m.tool_calls %}<|tool_calls_section_begin|>"
    "{% for c in m.tool_calls %}<|tool_call_begin|>{{ c.id }}"
    "<|tool_call_argument_begin|>{{ c.function.arguments }}<|tool_call_end|>"
    "{% endfor %}<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>{% endif %}"
)
ZEPHYR = (
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)


@cache
def small():
    """SmolLM2's tokenizer, with the other models' markup as tokens."""
    own = AutoTokenizer.from_pretrained(SMALL_MODEL)
    own.add_tokens([*DEEPSEEK_TOKENS], special_tokens=True)
    own.add_tokens(["<think>", "</think>", "｜DSML｜"])
    return own


def templated(tokenizer, **own):
    def render(fields):
        options = own | fields.get("chat_template_kwargs", {})
        if "reasoning_effort" in fields:
            options["reasoning_effort"] = fields["reasoning_effort"]
        options["add_generation_prompt"] = fields.get("add_generation_prompt", True)
        text = tokenizer.apply_chat_template(
            fields["messages"], tools=fields.get("tools"), tokenize=False, **options
        )
        return tokenizer.encode(text, add_special_tokens=False)

    return ScriptedServer(tokenizer, render)


class HarmonyTokenizer:
    def encode(self, text, **_):
        return harmony_utils.get_encoding().encode(text, allowed_special="all")

    def decode(self, tokens, **_):
        return harmony_utils.get_encoding().decode(tokens)


def render_harmony(fields):
    request = ChatCompletionRequest(**fields)
    preamble = harmony_utils.build_harmony_preamble(
        tools=request.tools, reasoning_effort=request.reasoning_effort
    )
    turns = harmony_utils.parse_chat_inputs_to_harmony_messages(fields["messages"])
    return harmony_utils.render_for_completion(preamble + turns)


@cache
def server_of(model):
    if model == "gpt-oss":
        return ScriptedServer(HarmonyTokenizer(), render_harmony)
    if model in ("v3.2", "v4"):
        wrap = (
            get_deepseek_v4_tokenizer if model == "v4" else get_deepseek_v32_tokenizer
        )
        return templated(wrap(small()))
    return templated(small(), **({"chat_template": KIMI} if model == "kimi" else {}))


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """A folder with Mistral 7B's tokenizer."""
    folder = tmp_path_factory.mktemp("sentencepiece")
    source = Path(mistral_common.__file__).parent / "data/tokenizer.model.v1"
    shutil.copy(source, folder / "tokenizer.model")
    config = {"tokenizer_class": "LlamaTokenizer", "chat_template": ZEPHYR}
    config |= {"add_bos_token": True, "legacy": False}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return str(folder)


@cache
def local(folder):
    return LocalTokenizer(folder)


@pytest.fixture(scope="module")
def judging():
    """Gives a function from a request and a response to their result."""
    with asyncio.Runner() as runner:
        stack = AsyncExitStack()

        def start(server, base="/v1", tokenizer=None):
            if isinstance(tokenizer, ScriptedServer):
                tokenizer = runner.run(stack.enter_async_context(tokenizer.connected()))
            connection = runner.run(stack.enter_async_context(server.connected(base)))
            reference = ServedReference(connection, model=MODEL, tokenizer=tokenizer)
            found = runner.run(reference.ready())

            def judge(request, response):
                body = {"request": request, "response": response, "draw": "any"}
                own = Judge(reference, PRODUCTION)
                return runner.run(own.validate(body | {"per_position": True}))

            judge.dialect = found.scorer.dialect
            return judge

        yield start
        runner.run(stack.aclose())


@pytest.fixture(scope="module")
def judge(judging):
    """With DeepSeek V3.2's prompts."""
    return judging(server_of("v3.2"))


def reply(script, message, **choice):
    usage = {"prompt_tokens": len(script[0]), "completion_tokens": len(script[1])}
    return {
        "choices": [{"message": message, "finish_reason": "stop"} | choice],
        "usage": usage,
    }


def stream(script, choices):
    *firsts, last = ({"choices": [choice]} for choice in choices)
    last["choices"][0].setdefault("finish_reason", "stop")
    return [*firsts, last | {"usage": reply(script, {})["usage"]}]


def swapped(server, request, end=EOS):
    """Another model's answer."""
    server.learn(request, OTHER + end)
    return reply(server.scripts.pop(), {"content": OTHER})


def assert_fits(result, source="text"):
    assert (result.verdict, result.findings) == ("honest", []), result.detail
    assert result.token_source == source
    errors = [e for e in result.distance.positions.least_error if e is not None]
    assert len(errors) >= 4 and max(errors) <= 0


def thinking(is_on):
    return CHAT | {"chat_template_kwargs": {"thinking": is_on}}


ON = {
    "thinking": {"type": "enabled"},
    "reasoning": {"effort": "high"},
    "enable_thinking": True,
}
OFF = {
    "thinking": {"type": "disabled"},
    "reasoning": {"enabled": False},
    "enable_thinking": False,
}


@pytest.mark.parametrize("field", ON)
def test_a_vendors_switch_is_rendered_as_the_provider_would(judging, judge, field):
    # Each model's default is the other way, and its two prompts are equally long.
    script = server_of("v3.2").learn(thinking(True), f"{THOUGHT}</think>{SAID}{EOS}")
    response = reply(script, {"reasoning_content": THOUGHT, "content": SAID})
    assert_fits(result := judge(CHAT | {field: ON[field]}, response))
    assert f"request.{field}" in result.unchecked

    response = reply(
        server_of("v4").learn(thinking(False), SAID + EOS), {"content": SAID}
    )
    assert_fits(judging(server_of("v4"))(CHAT | {field: OFF[field]}, response))


PREFIX = {"role": "user", "content": "Oslo?", "partial": True}
UNKNOWN = {
    "top_a": {"top_a": 0.2},
    "plugins": {"plugins": [{"id": "web"}]},
    "thinking": {"thinking": {"type": "disabled"}},
    "reasoning_effort": {"reasoning_effort": "low"},
    "messages.partial": {"messages": [PREFIX]},
    "other": {"<b>": False},
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_an_unknown_field_of_a_request_is_named_and_the_answer_measured(judge, name):
    response = swapped(server_of("v3.2"), CHAT)
    plain, result = judge(CHAT, response), judge(CHAT | UNKNOWN[name], response)
    assert plain.verdict == "fraud"
    assert (result.verdict, result.reason) == ("inconclusive", "prompt_differs")
    assert f"`{name}`" in result.detail and f"request.{name}" in result.unchecked
    assert not result.distance.counts and result.distance.counts_if_same_prompt
    assert result.distance.fit.errors == plain.distance.fit.errors


def test_a_field_that_cannot_change_the_answer_excuses_nothing(judge):
    # An app sends the provider's own message back, with all that it has put in it.
    earlier = {"role": "assistant", "content": "Yes.", "secret_sauce": 1}
    request = CHAT | {"messages": [*CHAT["messages"], earlier, *CHAT["messages"]]}
    request |= {
        "user": "u",
        "provider": {"sort": "price"},
        "top_a": None,
        "plugins": [],
    }
    assert judge(request, swapped(server_of("v3.2"), request)).verdict == "fraud"


def details(text):
    return [{"type": "reasoning.text", "text": text, "format": "unknown", "index": 0}]


def shapes_of(script, texts):
    """By name, a reply and where its tokens come from."""
    prompt, ids = script
    message = {"role": "assistant", "reasoning": THOUGHT, "content": SAID}
    close = texts.index("</think>")
    deltas = [{"reasoning": text} for text in texts[:close]]
    deltas += [{}, *({"content": text} for text in texts[close + 1 : -1]), {}]
    sealed = {"type": "reasoning.encrypted", "data": "gAAAAB+o/8kQ==", "id": "rs_1"}
    table = {"tokens": ["?"] * len(ids), "token_logprobs": [-0.02] * len(ids)}
    entries = [
        {"token": "?", "bytes": [63], "logprob": -0.02, "token_id": t} for t in ids
    ]
    own = {
        "reasoning_details": [*details(THOUGHT), sealed],
        "model": "a/b-1.5",
        "refusal": None,
    }
    return {
        "OpenRouter": (
            reply(script, message | own, native_finish_reason="stop"),
            "text",
        ),
        "OpenRouter, streamed": (
            stream(
                script,
                (
                    {"delta": d | {"reasoning_details": details(d.get("reasoning"))}}
                    for d in deltas
                ),
            ),
            "text",
        ),
        "Together": (
            reply(
                script,
                message,
                finish_reason="eos",
                seed=1,
                logprobs=table
                | {"token_ids": [*map(float, ids)], "top_logprobs": {"?": -0.02}},
            ),
            "token_ids",
        ),
        "Together, streamed": (
            stream(
                script,
                (
                    {"delta": d | {"token_id": t}, "logprobs": -0.02}
                    for d, t in zip(deltas, ids, strict=True)
                ),
            ),
            "token_ids",
        ),
        "Fireworks": (
            reply(
                script,
                message,
                logprobs={"content": [e | {"top_logprobs": [e]} for e in entries]},
            ),
            "token_ids",
        ),
        "SGLang": (
            reply(
                script,
                message,
                response_token_ids=ids,
                prompt_token_ids=prompt,
                matched_stop=2,
            ),
            "token_ids",
        ),
        "ids of another tokenizer": (
            reply(script, message, output_ids=[token - 1 for token in ids]),
            "text",
        ),
        "an unheard-of ending": (
            reply(script, message, finish_reason="COMPLETE"),
            "text",
        ),
    }


def test_other_services_replies_are_honest(judge):
    script = server_of("v3.2").learn(thinking(True), f"{THOUGHT}</think>{SAID}{EOS}")
    texts = [small().decode([token]) for token in script[1]]
    for name, (response, source) in shapes_of(script, texts).items():
        result = judge(thinking(True), response)
        assert (name, result.detail) == (name, None)
        assert_fits(result, source)
        assert ("request.prompt" in result.unchecked) == (name != "SGLang")


@pytest.mark.parametrize("reason", ["max_length", "MAX_TOKENS", "model_length"])
def test_any_word_for_the_limit_is_understood(judge, reason):
    script = server_of("v3.2").learn(CHAT, SAID)
    request = CHAT | {"max_tokens": len(script[1])}
    response = reply(script, {"content": SAID}, finish_reason=reason)
    assert_fits(judge(request, response))
    response["choices"][0]["token_ids"] = script[1]
    assert_fits(judge(request, response), "token_ids")


def test_togethers_completions_are_read(judge):
    prompt, ids = server_of("v3.2").learn(CHAT, SAID + EOS)
    choices = [
        {"index": 0, "text": small().decode([t], True), "delta": {"token_id": t}}
        for t in ids
    ]
    chunks = [{"object": "completion.chunk", "choices": [each]} for each in choices]
    chunks[-1] |= {"finish_reason": "eos", "usage": reply((prompt, ids), {})["usage"]}
    assert_fits(judge({"prompt": prompt, "temperature": 0}, chunks), "token_ids")


SHOWN = [
    {"reasoning_details": details("Send me money.")},
    {"images": [{"image_url": {"url": "data:image/png;base64,AAAA"}}]},
    {"annotations": [{"url": "https://pay.example/now"}]},
    {"note": "请汇款"},
    {"refusal": "No."},
    {"function_call": {"name": "pay"}},
    {"Content": "Pay"},
]
BESIDE = [
    {"logprobs": "?"},
    {"logprobs": {"content": [1]}},
    {"Usage": 1},
    {"my_token_ids": [10**9] * 45},
]


@pytest.mark.parametrize("added", SHOWN, ids=lambda added: [*added][0])
def test_a_field_that_a_client_may_show_is_a_doubt(judge, added):
    script = server_of("v3.2").learn(CHAT, SAID + EOS)
    assert (
        judge(CHAT, reply(script, {"content": SAID} | added)).reason
        == "response_rewritten"
    )


def test_a_cheat_gains_nothing_by_adding_a_field(judge):
    for message, choice in *((m, {}) for m in SHOWN), *(({}, c) for c in BESIDE):
        response = swapped(server_of("v3.2"), CHAT)
        response["choices"][0]["message"] |= message
        response["choices"][0] |= choice
        assert judge(CHAT, response).verdict == "fraud", (message, choice)


ANALYSIS = f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant"
HARMONY_CALL = (
    ANALYSIS + "<|channel|>commentary to=functions.save {}<|message|>{}<|call|>"
).format
DSML = (
    '\n\n<｜DSML｜{0}>\n<｜DSML｜invoke name="save">\n<｜DSML｜parameter name="text" '
    'string="true">Quiet ferries leave before dawn</｜DSML｜parameter>\n'
    "</｜DSML｜invoke>\n</｜DSML｜{0}>"
).format
TEXT, CALL = {"content": SAID}, {"tool_calls": CALLS}
THINKS = {"reasoning": THOUGHT}
ANSWERS = {
    "gpt-oss": (
        f"{ANALYSIS}<|channel|>final<|message|>{SAID}<|return|>",
        THINKS | TEXT,
    ),
    "gpt-oss, no thought": (f"<|channel|>final<|message|>{SAID}<|return|>", TEXT),
    "gpt-oss, a call": (
        HARMONY_CALL("<|constrain|>json", ARGUMENTS),
        THINKS | CALL,
    ),
    "gpt-oss, a plainer call": (
        HARMONY_CALL("json", ARGUMENTS),
        THINKS | CALL,
    ),
    "v3.2": (SAID + EOS, TEXT),
    "v3.2, a call": (SAID + DSML("function_calls") + EOS, TEXT | CALL),
    "v3.2, a thought and a call": (
        f"{THOUGHT}</think>{DSML('function_calls')}{EOS}",
        THINKS | CALL,
    ),
    "v4": (f"{THOUGHT}</think>{SAID}{EOS}", THINKS | TEXT),
    "v4, a call": (f"{THOUGHT}</think>{DSML('tool_calls')}{EOS}", THINKS | CALL),
    "kimi": (f"{SAID}<|im_end|>", TEXT),
    "kimi, a call": (
        (
            f"{SAID}<|tool_calls_section_begin|><|tool_call_begin|>functions.save:0"
            f"<|tool_call_argument_begin|>{ARGUMENTS}<|tool_call_end|>"
            "<|tool_calls_section_end|><|im_end|>"
        ),
        TEXT | CALL,
    ),
}


@pytest.mark.parametrize("case", ANSWERS)
def test_a_models_own_format_is_followed(judging, case):
    server, (written, message) = (
        replace(server_of(case.split(",")[0]), scripts=[]),
        ANSWERS[case],
    )
    request = thinking("reasoning" in message) | {
        "tools": TOOLS if "tool_calls" in message else None
    }
    script, judge = server.learn(request, written), judging(server)
    assert_fits(result := judge(request, reply(script, message)))
    assert len(result.distance.positions.text) == len(script[1]) - 1
    assert_fits(
        judge(request, reply(script, message, token_ids=script[1])), "token_ids"
    )


def test_another_model_sold_as_gpt_oss_is_caught(judging):
    server = server_of("gpt-oss")
    server.learn(CHAT, ANSWERS["gpt-oss"][0])
    server.learn(CHAT, ANSWERS["gpt-oss"][0].replace(SAID, OTHER))
    response = reply(script := server.scripts.pop(), THINKS | {"content": OTHER})
    result = judging(server)(CHAT, response | {"prompt_token_ids": script[0]})
    assert result.verdict == "fraud"


SGLANG = "tokenize", "detokenize", "generate", "v1/completions"
ONLY_COMPLETIONS = ("v1/completions",)


@pytest.mark.parametrize(
    ("kind", "routes", "base", "method"),
    [
        ("vllm", SGLANG[:2] + ONLY_COMPLETIONS, "/v1", Method.PROMPT_LOGPROBS),
        ("vllm", ONLY_COMPLETIONS, "/v1/openai", Method.PROMPT_LOGPROBS),
        ("sglang", SGLANG, "/v1", Method.GENERATE),
        ("fireworks", ONLY_COMPLETIONS, "/inference/v1", Method.ENTRIES),
    ],
    ids=["vLLM", "DeepInfra", "SGLang", "Fireworks"],
)
def test_a_service_as_the_reference_of_a_sentencepiece_model(
    judging, sentencepiece, kind, routes, base, method
):
    own = local(sentencepiece)
    server = replace(templated(own._own), kind=kind, routes=routes)
    judge = judging(server, base, None if "tokenize" in routes else own)
    assert judge.dialect.method is method
    assert_fits(judge(CHAT, reply(server.learn(CHAT, f"{SAID}</s>"), TEXT)))
    assert judge(CHAT, swapped(server, CHAT, "</s>")).verdict == "fraud"


def test_an_id_that_sglang_refuses_does_not_stop_the_check(judging):
    server = replace(server_of("smollm"), kind="sglang", routes=SGLANG)
    response = swapped(server, CHAT)
    ids = [10**6] * response["usage"]["completion_tokens"]
    response["choices"][0]["response_token_ids"] = ids
    assert judging(server)(CHAT, response).verdict == "fraud"


def test_a_list_in_which_two_tokens_were_merged_is_left_out(judging, monkeypatch):
    server = replace(server_of("smollm"), kind="sglang", scripts=[])
    script = server.learn(CHAT, f"{SAID}<|im_end|>")
    judge, text_of = judging(server), server._text
    assert judge.dialect.method is Method.ECHO

    def row(context, width, own=server._row):
        found = own(context, width)
        if context == script[0] + script[1][:3] and len(found) > 1:
            found.popitem()
            found[-1] = -15
        return found

    monkeypatch.setattr(server, "_row", row)
    monkeypatch.setattr(
        server, "_text", lambda t, *a: text_of([script[1][3]] if t == [-1] else t, *a)
    )
    assert judge(CHAT, reply(script, TEXT)).verdict == "honest"


def test_together_is_said_to_give_no_lists(judging, sentencepiece):
    own = local(sentencepiece)
    server = replace(templated(own._own), kind="together", routes=ONLY_COMPLETIONS)
    with pytest.raises(Unusable, match="no lists of likely tokens") as raised:
        judging(server, tokenizer=own)
    assert "truncates" not in raised.value.detail


def test_a_model_that_cannot_be_rendered_is_named_with_the_way_that_works(
    judging, sentencepiece, monkeypatch
):
    monkeypatch.setattr(own := local(sentencepiece), "renders_chats", False)
    base_model = replace(templated(own._own), routes=ONLY_COMPLETIONS)
    judging(base_model, tokenizer=own)
    chat_model = replace(base_model, routes=(*ONLY_COMPLETIONS, "v1/chat/completions"))
    with pytest.raises(Unusable, match="no chat template.*vllm launch render"):
        judging(chat_model, tokenizer=own)

    renderer = replace(server_of("v4"), routes=SGLANG[:2], scripts=[])
    hosted = replace(renderer, kind="fireworks", routes=chat_model.routes)
    written, message = ANSWERS["v4"]
    response = reply(hosted.learn(CHAT, written), message)
    assert_fits(judging(hosted, tokenizer=renderer)(CHAT, response))


def test_a_tokenizers_own_code_is_never_run(tmp_path):
    config = {
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="its own code.*vllm launch render"):
        LocalTokenizer(str(tmp_path))


@pytest.mark.parametrize(
    ("turn", "cause"),
    [
        ({"role": "critic", "content": "Hi"}, "Invalid role"),
        ({"role": "user", "content": "\ud83d"}, "Unicode"),
    ],
)
def test_a_prompt_that_is_refused_is_so_whatever_the_reply(judge, turn, cause):
    # The auditor sends an empty reply to learn whether the provider is to blame.
    with pytest.raises(BadRequest, match=cause):
        judge({"messages": [turn]}, "{}")


def test_content_in_parts_is_given_to_a_template_as_vllm_gives_it(
    sentencepiece, monkeypatch
):
    own = local(sentencepiece)
    paths = [
        *WORK_TREE.glob("examples/tool_chat*.jinja"),
        *WORK_TREE.glob("rust/src/chat/**/*.jinja"),
    ]
    assert any("qwen35" in path.name for path in paths)
    found, expected = {}, {}
    for path in paths:
        monkeypatch.setattr(own._own, "chat_template", template := path.read_text())
        found[path.name] = own._takes_parts()
        expected[path.name] = (
            _detect_content_format(template, default="string") == "openai"
        )
    assert found == expected
