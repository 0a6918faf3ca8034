# SPDX-License-Identifier: Apache-2.0
"""An agent with tools, on the real clients of OpenAI and of Anthropic."""

import json
import random
from collections.abc import Iterator
from typing import Any

import anthropic
import openai

from tools.fork.project import WORK_TREE

Json = dict[str, Any]

QWEN3_TEMPLATE = WORK_TREE / "rust/src/chat/tests/templates/qwen3.jinja"
SYSTEM = "You are a helpful assistant. ", "Always call a tool before you answer."
# By each tool's name: what it does, and its one parameter.
TOOLS = {
    "search": ("Search the web.", "query"),
    "save_note": ("Save a short note.", "text"),
}
# So small a model calls a tool only after examples: question, call, result, answer.
_EXAMPLES = (
    (
        "Look up why the sky is blue.",
        ("search", "cause of the blue colour of the sky"),
        "Air scatters short waves most.",
        "The sky is blue because air scatters short waves more than long ones.",
    ),
    (
        "Write a one-line note about cats.",
        ("save_note", "Cats sleep for most of the day, and hunt at dusk."),
        "Saved.",
        "I have saved a note. It says that cats sleep by day and hunt at dusk.",
    ),
)
_TASKS = "Look up {}.", "Write a one-line note about {}."
_TOPICS = (
    *("volcanoes", "the Roman army", "honey bees", "sailing ships", "the moon"),
    *("chess openings", "coral reefs", "baking bread", "electric cars", "the Nile"),
    *("jazz music", "glaciers", "ancient Egypt", "solar panels", "wolves", "coffee"),
    *("the printing press", "earthquakes", "tea", "bridges", "owls", "rain forests"),
    *("the violin", "deserts", "steam engines", "whales", "Mars", "olive trees"),
)
_MOST_TURNS = 2


def tasks(seed: int) -> Iterator[tuple[str, float, bool]]:
    """Each with a temperature, and whether to stream."""
    rng = random.Random(seed)
    asked = [task.format(topic) for task in _TASKS for topic in _TOPICS]
    for task in rng.sample(asked, len(asked)):
        yield task, rng.choice((0, 0.3, 0.7)), rng.random() < 0.5


def _schema(parameter: str) -> Json:
    properties = {parameter: {"type": "string"}}
    return {"type": "object", "properties": properties, "required": [parameter]}


def _run(name: str) -> str:
    return "Saved." if name == "save_note" else "Nothing was found. Say what you know."


def openai_loop(
    client: openai.OpenAI, task: str, stream: bool, **fields: Any
) -> list[bool]:
    """For each answer, whether it has called a tool."""
    tools = [
        {
            "type": "function",
            "function": {"name": name, "description": use, "parameters": _schema(key)},
        }
        for name, (use, key) in TOOLS.items()
    ]
    messages: list[Any] = [{"role": "system", "content": "".join(SYSTEM)}]
    for number, (question, (name, value), result, answer) in enumerate(_EXAMPLES):
        function = {"name": name, "arguments": json.dumps({TOOLS[name][1]: value})}
        call = {"id": f"call{number}", "type": "function", "function": function}
        messages += (
            {"role": "user", "content": question},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": result},
            {"role": "assistant", "content": answer},
        )
    messages.append({"role": "user", "content": task})
    called = []
    for _ in range(_MOST_TURNS):
        fields |= {"messages": messages, "tools": tools}
        if stream:
            usage = {"include_usage": True}
            with client.chat.completions.stream(**fields, stream_options=usage) as own:
                (choice,) = own.until_done().current_completion_snapshot.choices
        else:
            (choice,) = client.chat.completions.create(**fields).choices
        called.append(bool(calls := choice.message.tool_calls))
        if not calls or not all(_is_json(call.function.arguments) for call in calls):
            break
        said = choice.message.model_dump(include={"role", "content"})
        kept = {"id": True, "type": True, "function": {"name", "arguments"}}
        messages.append(
            said | {"tool_calls": [c.model_dump(include=kept) for c in calls]}
        )
        messages += (
            {"role": "tool", "tool_call_id": c.id, "content": _run(c.function.name)}
            for c in calls
        )
    return called


def anthropic_loop(
    client: anthropic.Anthropic, task: str, stream: bool, **fields: Any
) -> list[bool]:
    # This client has no argument for it.
    fields["extra_body"] = {"temperature": fields.pop("temperature")}
    fields["system"] = [{"type": "text", "text": text} for text in SYSTEM]
    fields["tools"] = [
        {"name": name, "description": use, "input_schema": _schema(key)}
        for name, (use, key) in TOOLS.items()
    ]
    messages: list[Any] = []
    for number, (question, (name, value), result, answer) in enumerate(_EXAMPLES):
        call = {"id": f"call{number}", "name": name, "input": {TOOLS[name][1]: value}}
        messages += (
            {"role": "user", "content": question},
            {"role": "assistant", "content": [{"type": "tool_use", **call}]},
            {"role": "user", "content": [_result(f"call{number}", result)]},
            {"role": "assistant", "content": answer},
        )
    messages.append({"role": "user", "content": task})
    called = []
    for _ in range(_MOST_TURNS):
        if stream:
            with client.messages.stream(messages=messages, **fields) as own:
                message = own.get_final_message()
        else:
            message = client.messages.create(messages=messages, **fields)
        calls = [block for block in message.content if block.type == "tool_use"]
        called.append(bool(calls))
        if message.stop_reason != "tool_use":
            break
        messages += (
            {"role": "assistant", "content": message.content},
            {"role": "user", "content": [_result(c.id, _run(c.name)) for c in calls]},
        )
    return called


def _result(call_id: str, text: str) -> Json:
    return {"type": "tool_result", "tool_use_id": call_id, "content": text}


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False
