# SPDX-License-Identifier: Apache-2.0
"""The hash that a node signs. docs/contract.md gives the encoding."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence

from vllm.validation.wire.answer import Answer
from vllm.validation.wire.artifact import HEADER_FIELDS

DIGEST_DOMAIN = "vllm-verifiable-answer-v1"

_SHORT_LENGTHS = [f"\0\0\0{length:c}" for length in range(128)]


def answer_digest(answer: Answer) -> bytes:
    digest = hashlib.sha256()
    for strings in _strings(answer):
        digest.update(_length_prefixed(strings))
    return digest.digest()


def _strings(answer: Answer) -> Iterator[Sequence[str]]:
    artifact, message = answer.artifact, answer.message
    yield DIGEST_DOMAIN, *(getattr(artifact, name) for name in HEADER_FIELDS)
    yield _pairs(artifact.sampling)
    yield _pairs(artifact.setup)
    yield (str(len(artifact.positions)),)
    for position in artifact.positions:
        yield position.token, *_pairs(position.logprobs)
    yield message.content, message.reasoning, str(len(message.tool_calls))
    yield from message.tool_calls
    yield answer.finish_reason, *map(str, answer.usage)


def _pairs(mapping: Mapping[str, str]) -> list[str]:
    keys = sorted(mapping)  # Code points sort as their UTF-8 does.
    return [str(len(keys)), *_interleaved(keys, [mapping[key] for key in keys])]


def _length_prefixed(strings: Sequence[str]) -> bytes:
    # Positions are short ASCII strings, and can be encoded in one go.
    try:
        lengths = [_SHORT_LENGTHS[len(text)] for text in strings]
        return "".join(_interleaved(lengths, strings)).encode("ascii")
    except (IndexError, UnicodeEncodeError):
        encoded = (text.encode(errors="surrogatepass") for text in strings)
        return b"".join(len(data).to_bytes(4, "big") + data for data in encoded)


def _interleaved(first: Sequence[str], second: Sequence[str]) -> list[str]:
    both = [""] * (2 * len(first))
    both[::2], both[1::2] = first, second
    return both
