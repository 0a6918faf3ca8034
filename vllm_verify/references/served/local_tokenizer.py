# SPDX-License-Identifier: Apache-2.0
"""A named tokenizer and its chat template, run by Hugging Face's own library."""

import json
import os
import re
from asyncio import to_thread
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vllm_verify.references import is_whole
from vllm_verify.references.served.chats import (
    RENDER_SERVER,
    cannot_follow,
    texts_of,
    with_one_system_turn,
)
from vllm_verify.references.served.tokenizer import Tokenizer
from vllm_verify.verdicts import BadRequest
from vllm_verify.wire.request import SAMPLING_FIELDS
from vllm_verify.wire.shapes import Json

_TOOL_OPTIONS = "strict", "defer_loading"
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_MARK = "Xyzzy"


class LocalTokenizer(Tokenizer):
    def __init__(self, name: str) -> None:
        """Slow. It raises ValueError if there is no such tokenizer."""
        # Or it warns that there is no torch.
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
        from transformers import AutoTokenizer

        try:
            _refuse_own_code(name)
            own = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            generation = _read_json(name, "generation_config.json")
            config = _read_json(name, "config.json")
        except Exception as error:
            problem = str(error).partition("\n")[0]
            raise ValueError(f"Cannot load the tokenizer {name}: {problem}") from None
        self._own, self._template = own, str(own.chat_template or "")
        self.reads_clock = "strftime_now" in self._template
        self.renders_chats = bool(self._template)
        self.defaults = {
            n: generation[n] for n in SAMPLING_FIELDS if generation.get(n) is not None
        }
        ends = (generation or config).get("eos_token_id")
        ends = ends if isinstance(ends, list) else [ends]
        self.end_ids = frozenset(t for t in (*ends, own.eos_token_id) if t is not None)
        count = max(own.get_vocab().values()) + 1
        if size := config.get("text_config", config).get("vocab_size"):
            self.size = max(size, count)
        self._texts = self._texts_of_all(count)
        self._ids = self._ids_by_bytes()

    async def encode(self, text: str) -> list[int]:
        return await to_thread(self._encode, text, False)

    async def decode(self, tokens: Sequence[int]) -> str:
        known = [token for token in tokens if 0 <= token < len(self._texts)]
        return await to_thread(self._decode, known)

    async def texts(self, tokens: Sequence[int]) -> list[str]:
        texts = self._texts
        return [texts[token] if 0 <= token < len(texts) else "" for token in tokens]

    async def ids_of(self, pieces: Sequence[bytes]) -> list[int]:
        return [self._ids.get(piece, -1) for piece in pieces]

    async def prompt(self, fields: Json) -> list[int]:
        if "messages" not in fields:
            text = fields["prompt"]
        elif "chat_template" in fields:
            raise cannot_follow("a `chat_template` of its own")
        elif not self._template:
            raise BadRequest(f"The tokenizer has no chat template. {RENDER_SERVER}")
        else:
            try:
                text = await to_thread(self._render, fields)
            except Exception as error:
                raise BadRequest(f"The chat template refuses it: {error}") from None
        return await to_thread(self._encode, text, fields.get("add_special_tokens"))

    def _encode(self, text: str, adds_start: Any) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadRequest("The text is not valid Unicode.") from None
        adds = bool(adds_start)
        return self._own.encode(text, add_special_tokens=adds, verbose=False)

    def _decode(self, tokens: Any) -> Any:
        return self._own.decode(tokens, clean_up_tokenization_spaces=False)

    def _texts_of_all(self, count: int) -> list[str]:
        # After another token, since a decoder may drop a space that starts a text.
        lead = self._encode("a", False)
        skipped = len(self._decode(lead))
        return [self._decode([*lead, token])[skipped:] for token in range(count)]

    def _ids_by_bytes(self) -> dict[bytes, int]:
        """-1 for a text that two tokens have."""
        names = self._own.convert_ids_to_tokens(list(range(len(self._texts))))
        ids: dict[bytes, int] = {}
        single_bytes: dict[bytes, int] = {}  # Used only where there is no token.
        for token, (name, text) in enumerate(zip(names, self._texts, strict=True)):
            if is_whole(text):
                own = single_bytes if _BYTE.fullmatch(name) else ids
                own[text.encode()] = -1 if text.encode() in own else token
        return single_bytes | ids

    def _render(self, fields: Json) -> Any:
        """As vLLM calls the template."""
        options = dict(fields.get("chat_template_kwargs") or {})
        if "chat_template" in options:
            raise ValueError("`chat_template_kwargs` may not hold a template.")
        options |= {
            "tools": list(map(_as_vllm_has, fields.get("tools") or ())) or None,
            "add_generation_prompt": fields.get("add_generation_prompt", True),
            "continue_final_message": fields.get("continue_final_message", False),
            "tokenize": False,
        }
        options |= {
            n: fields[n] for n in ("documents", "reasoning_effort") if n in fields
        }
        if "reasoning_effort" in fields:
            options.setdefault("enable_thinking", fields["reasoning_effort"] != "none")
        turns = fields["messages"]
        is_lacking = not re.search("[\"']developer[\"']", self._template)
        if is_lacking and any(turn["role"] == "developer" for turn in turns):
            turns = [
                t | {"role": "system"} if t["role"] == "developer" else t for t in turns
            ]
            if any(turn["role"] == "system" for turn in turns[1:]):
                turns = with_one_system_turn({"messages": turns}, "\n\n")["messages"]
        takes_parts = self._takes_parts()
        messages = [_for_template(turn, takes_parts) for turn in turns]
        return self._own.apply_chat_template(messages, **options)

    def _takes_parts(self) -> bool:
        """Whether the template reads `content` as a list, where it is given one."""
        turn: Json = {"role": "user", "content": [{"type": "text", "text": _MARK}]}
        try:
            text = str(self._own.apply_chat_template([turn], tokenize=False))
        except Exception:  # A template may raise anything.
            return False
        return bool(re.search(f"{_MARK}(?![\"'])", text))


def _for_template(message: Json, takes_parts: bool) -> Json:
    texts = texts_of(message.get("content"))
    parts = [{"type": "text", "text": text} for text in texts]
    message = message | {"content": parts if takes_parts else "\n".join(texts)}
    reasoning = message.get("reasoning") or message.get("reasoning_content")
    if reasoning is not None:
        message |= {"reasoning": reasoning, "reasoning_content": reasoning}
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = list(map(_with_parsed_arguments, calls))
    return message


def _as_vllm_has(tool: Json) -> Json:
    """A template writes its keys in this order, whatever the request's."""
    given = tool["function"]
    function = {name: given.get(name) for name in ("name", "description", "parameters")}
    function |= {n: given[n] for n in _TOOL_OPTIONS if given.get(n) is not None}
    return {"type": "function", "function": function}


def _with_parsed_arguments(call: Json) -> Json:
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _refuse_own_code(name: str) -> None:
    """Without it, Transformers may guess how such a tokenizer splits a text."""
    has_code = "auto_map" in _read_json(name, "tokenizer_config.json")
    if has_code and not _find(name, "tokenizer.json"):
        raise ValueError(f"it needs its own code, which is never run. {RENDER_SERVER}")


def _read_json(name: str, file: str) -> Json:
    """Empty if the folder or repository has no such file."""
    return json.loads(Path(path).read_bytes()) if (path := _find(name, file)) else {}


def _find(name: str, file: str) -> str | None:
    from transformers.utils import cached_file

    return cached_file(name, file, _raise_exceptions_for_missing_entries=False)
