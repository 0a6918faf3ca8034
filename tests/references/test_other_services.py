# SPDX-License-Identifier: Apache-2.0
"""Other models' formats, and other services as references."""

import json
import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path

import mistral_common
import pytest

from tests.support.scripted_models import (
    ARGUMENTS,
    CALLS,
    CHAT,
    EOS,
    OTHER,
    SAID,
    THOUGHT,
    TOOLS,
    ZEPHYR,
    assert_fits,
    reply,
    server_of,
    swapped,
    templated,
    thinking,
)
from tools.fork.project import WORK_TREE
from vllm.renderers.hf import _detect_content_format
from vllm_verify.references.served.connection import Unusable
from vllm_verify.references.served.local_tokenizer import LocalTokenizer
from vllm_verify.references.served.scorer import Method
from vllm_verify.verdicts import BadRequest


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


@pytest.mark.parametrize(
    ("kind", "routes", "field"),
    [("sglang", SGLANG, "input_ids"), ("fireworks", ONLY_COMPLETIONS, "prompt")],
)
def test_a_service_sends_no_rows_of_a_long_prompt(
    judging, sentencepiece, kind, routes, field
):
    own = local(sentencepiece)
    server = replace(templated(own._own), kind=kind, routes=routes)
    judge = judging(server, tokenizer=None if "tokenize" in routes else own)
    chat = CHAT | {"messages": [{"role": "user", "content": "Oslo? " * 300}]}
    response = reply(script := server.learn(chat, f"{SAID}</s>"), TEXT)
    server.rows_sent = 0
    assert_fits(judge(chat, response))
    assert server.rows_sent < len(script[0]) / 5
    assert judge(chat, swapped(server, chat, "</s>")).verdict == "fraud"

    def change_one_token(request):
        if (
            isinstance(batch := request.get(field), list)
            and len(tokens := batch[0]) > 600
        ):
            tokens[9] += 1

    server.edit = change_one_token
    assert (
        "another token than it was sent, at position 9" in judge(chat, response).detail
    )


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


def test_qwen_3_5_gets_its_parts_and_a_late_developer_turn(sentencepiece, monkeypatch):
    own = local(sentencepiece)
    template = (WORK_TREE / "rust/src/chat/tests/templates/qwen35.jinja").read_text()
    monkeypatch.setattr(own._own, "chat_template", template)
    monkeypatch.setattr(own, "_template", template)
    parts = [{"type": "text", "text": text} for text in ("Os", "lo?")]
    turns = [{"role": "user", "content": parts}, {"role": "developer", "content": "Hm"}]
    text = own._render({"messages": turns})
    assert text.startswith("<|im_start|>system\nHm<|im_end|>\n<|im_start|>user\nOslo?<")
