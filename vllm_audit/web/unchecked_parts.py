# SPDX-License-Identifier: Apache-2.0
"""What a verdict on one answer has left unchecked, in plain words."""

from typing import NamedTuple

from vllm_verify.result import ValidationResponse

_TEXT, _MODEL = "choices.message", "the model"
_SENTENCES = {
    _MODEL: "The model. The answer was not compared with the real one.",
    _TEXT: "That the text which you got is exactly that of the checked tokens.",
    "choices.message.tool_calls": "The exact wording of its tool calls.",
    "choices.message.reasoning": "Its reasoning, which was hidden.",
    "choices.token_ids": "Its own tokens. They were rebuilt from the text, or only "
    "some could be scored.",
    "request.prompt": "That the model got your prompt with nothing added.",
    "request.seed": "That it used the seed. Any fair random choice would pass.",
    "usage": "The bill, beyond a rough count.",
    "choices.finish_reason": "Why it ended.",
    "choices.logprobs": "The logprobs that it reported.",
}


class UncheckedParts(NamedTuple):
    sentences: list[str]
    labels: list[str]
    """Fields that are no part of the answer, such as `id`."""

    @classmethod
    def of(cls, result: ValidationResponse) -> "UncheckedParts":
        names = set(result.unchecked)
        if not result.text_checked and "choices.message.tool_calls" not in names:
            names.add(_TEXT)
        if result.distance is None:
            names.add(_MODEL)
        sentences = [text for name, text in _SENTENCES.items() if name in names]
        others = sorted(names - _SENTENCES.keys())
        settings = [name for name in others if name.startswith("request.")]
        if settings:
            listed = ", ".join(f"`{n.removeprefix('request.')}`" for n in settings)
            sentences.append(f"That it kept to these settings: {listed}.")
        return cls(sentences, [name for name in others if name not in settings])
