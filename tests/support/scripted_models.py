# SPDX-License-Identifier: Apache-2.0
"""Scripted references with real models' prompts, which upstream's own code writes."""

from functools import cache

from transformers import AutoTokenizer

from tests.support.scripted_server import ScriptedServer
from tests.support.servers import SMALL_MODEL
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.parser import harmony_utils
from vllm.tokenizers.deepseek_v4 import get_deepseek_v4_tokenizer
from vllm.tokenizers.deepseek_v32 import get_deepseek_v32_tokenizer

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
