# SPDX-License-Identifier: Apache-2.0
"""The hash that a node signs. docs/contract.md gives the encoding."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from vllm.v1.sample import exact_draw
from vllm.validation.wire.answer import Answer
from vllm.validation.wire.artifact import HEADER_FIELDS, Artifact
from vllm.validation.wire.positions import PackedPositions, Position

DIGEST_DOMAIN = "vllm-verifiable-answer-v1"

_BLOCK_POSITIONS = 1024
_SHORT_LENGTHS = [f"\0\0\0{length:c}" for length in range(128)]


def answer_digest(answer: Answer) -> bytes:
    digest = hashlib.sha256()
    for part in chain(
        map(_length_prefixed, _header_strings(answer.artifact)),
        _encoded_positions(answer.artifact.positions),
        map(_length_prefixed, _delivered_strings(answer)),
    ):
        digest.update(part)
    return digest.digest()


def _header_strings(artifact: Artifact) -> Iterator[Sequence[str]]:
    yield DIGEST_DOMAIN, *(getattr(artifact, name) for name in HEADER_FIELDS)
    yield _pairs(artifact.sampling)
    yield _pairs(artifact.setup)
    yield (str(len(artifact.positions)),)


def _encoded_positions(positions: Sequence[Position]) -> Iterator[bytes]:
    if isinstance(positions, PackedPositions):
        for first in range(0, len(positions), _BLOCK_POSITIONS):
            block = positions.located[first : first + _BLOCK_POSITIONS]
            yield exact_draw.core.encode_positions(positions.text, block)
    else:
        for position in positions:
            yield _length_prefixed((position.token, *_pairs(position.logprobs)))


def _delivered_strings(answer: Answer) -> Iterator[Sequence[str]]:
    message = answer.message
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
