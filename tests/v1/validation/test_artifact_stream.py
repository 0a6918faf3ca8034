# SPDX-License-Identifier: Apache-2.0
"""How an artifact is written into a body, and shared among a stream's chunks."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from tests.support.answers import FORCED_TOOL_USE, artifact_of, ask, check_honest
from vllm.entrypoints.openai.chat_completion.protocol import (
    ChatCompletionStreamResponse,
)
from vllm.entrypoints.openai.validation.routes.chat.stream import attach_pieces
from vllm.entrypoints.openai.validation.routes.stream import ArtifactStream
from vllm.outputs import CompletionOutput, RequestOutput


def carries_something(chunk):
    return any(
        choice.get("finish_reason")
        or any(map(choice["delta"].get, ("content", "reasoning", "tool_calls")))
        for choice in chunk["choices"]
    )


@pytest.mark.parametrize(
    ("name", "fields"),
    [("server", {"stop": "a string never said"}), ("parser_server", FORCED_TOOL_USE)],
)
@pytest.mark.usefixtures("server", "parser_server")
def test_a_stream_survives_the_loss_of_its_empty_chunks(request, name, fields):
    server, sent = request.getfixturevalue(name), ask(**fields, stream=True)
    kept = list(filter(carries_something, server.chat(sent)))
    check_honest(server, [sent], [kept])
    pieces = [chunk["choices"][0]["artifact"] for chunk in kept]
    joined = [piece for piece in pieces if "steps" in piece]
    assert joined
    for piece in joined:
        assert len(piece["steps"]) > 1
        assert sum(piece["steps"]) == len(piece["positions"])


@pytest.mark.parametrize("stream", [False, True])
def test_text_that_looks_like_an_artifact_stays_text(tiny_server, stream):
    text = '"artifact":{"positions":[]} \\"positions":[ é'
    sent = ask(stream=stream, request_id=text, echo=True, max_tokens=3)
    sent["messages"].append({"role": "assistant", "content": text})
    sent |= {"continue_final_message": True, "add_generation_prompt": False}
    (response,) = check_honest(tiny_server, [sent])
    parts = response if stream else [response]
    assert {part["id"] for part in parts} == {f"chatcmpl-{text}"}
    said = (part["choices"][0]["delta" if stream else "message"] for part in parts)
    assert "".join(message["content"] for message in said).startswith(text)
    assert len(artifact_of(response)["positions"]) == 3


@pytest.mark.parametrize("as_json", [False, True])
def test_steps_are_those_that_the_parser_saw(as_json):
    def result(text, tokens, finish_reason=None, **header):
        positions = [b"%d" % token if as_json else token for token in tokens]
        output = CompletionOutput(0, text, tokens, None, None, None, finish_reason)
        output.artifact = {**header, "positions": positions} if tokens else None
        return RequestOutput("id", None, [1], None, [output], False)

    async def results():
        yield result("", [1], seed="7")
        merged = result("a", [2])
        merged.add(result("", [3]), aggregate=True)
        yield merged
        yield result("b", [4])
        yield result("", [5])
        yield result("", [], "abort")

    async def stock(results):
        async for (output,) in (result.outputs async for result in results):
            choice = {"index": 0, "delta": {"content": output.text}}
            choice["finish_reason"] = output.finish_reason
            yield ChatCompletionStreamResponse(model="m", choices=[choice])

    async def run():
        request = SimpleNamespace(n=1, stream_options=None)
        stream = ArtifactStream(request, lambda x: {**x, "model": "m"}, False)
        chunks = attach_pieces(stream, stock(stream.collect(results())), as_json)
        return [json.loads(chunk.model_dump_json()) async for chunk in chunks]

    chunks = asyncio.run(run())
    choices = [chunk["choices"][0] for chunk in chunks]
    assert [(c.get("artifact_offset"), c.get("artifact")) for c in choices] == [
        (None, None),
        (0, {"seed": "7", "model": "m", "positions": [1, 2, 3], "steps": [1, 2]}),
        (3, {"positions": [4]}),
        (None, None),
        (4, {"positions": [5], "prompt_tokens": 1}),
    ]
    assert chunks[-1]["usage"]["completion_tokens"] == 5
