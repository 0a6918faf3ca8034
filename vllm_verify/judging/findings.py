# SPDX-License-Identifier: Apache-2.0
"""Holds the bill and the wording to the tokens, where nothing promises how the
executor's engine counts or ends an answer. A mismatch is reported, and proves nothing.
"""

import re
from collections.abc import Iterable, Iterator

from vllm_verify.display.text import counted
from vllm_verify.judging.constraints import Constraints
from vllm_verify.judging.tokens import AnswerTokens
from vllm_verify.references import BROKEN, Rendering
from vllm_verify.result import Finding
from vllm_verify.wire.bare import BareAnswer
from vllm_verify.wire.message import Message

# A finish reason which says that neither the model nor a limit ended the answer.
_BROKEN_OFF = re.compile("filter|error|refus|fail|interrupt|safety", re.IGNORECASE)
# What parsers and detokenizers take out: special tokens, and the words of a header.
_TAG = re.compile(r"</?\w+>")
_MARKUP = re.compile(
    r"<\|(?:channel|start)\|>.{0,80}?(?:<\|message\|>|$)"
    r"|<[|｜][^<>]{1,40}>|<[^<>\s]{1,40}[|｜]>"
    r"|</?(?:think|s|eos|bos|pad|end_of_turn)>|\[/?THINK\]|" + BROKEN
)


def of_the_bill(
    answer: BareAnswer, found: AnswerTokens, rendering: Rendering, limit: int | None
) -> Iterator[Finding]:
    if answer.usage is None:
        return
    prompt, billed, total = answer.usage
    excess = found.surplus or 0
    if found.source != "text":
        lacks_end = found.tokens[-1] not in rendering.end_ids
        may_end = not answer.is_cut and len(found.tokens) != limit
        excess = billed - len(found.tokens) - (lacks_end and may_end)
    if excess > 0:
        yield _more("billing", excess, f"It billed {billed}", "than it delivered")
    elif limit is not None and billed > limit:
        yield _more(
            "billing", billed - limit, f"It billed {billed}", "than `max_tokens`"
        )
    if (excess := prompt - (rendering.prompt_length or prompt)) > 0:
        yield _more("prompt", excess, f"It billed {prompt}", "than the prompt has")
    if (excess := total - prompt - billed) > 0:
        yield _more(
            "total", excess, f"`total_tokens` is {total}", "than the two counts"
        )


def of_the_ending(
    answer: BareAnswer,
    tokens: list[int],
    rendering: Rendering,
    constraints: Constraints,
) -> Iterator[Finding]:
    ends = {
        *constraints.stop_token_ids,
        *(() if constraints.ignore_eos else rendering.end_ids),
    }
    rest = enumerate(tokens[constraints.min_tokens : -1], constraints.min_tokens + 1)
    if end := next((count for count, token in rest if token in ends), None):
        detail = (
            f"It goes on for {counted(len(tokens) - end, 'token')} past an end token."
        )
        yield Finding(kind="ending", size=len(tokens) - end, detail=detail)
    elif _BROKEN_OFF.search(answer.finish_reason):
        detail = "Its finish reason is none that tokens explain."
        yield Finding(kind="finish_reason", size=0, detail=detail)


def of_the_wording(
    message: Message, spelt: str, constraints: Constraints, pieces: Iterable[str] = ()
) -> Iterator[Finding]:
    """`spelt` is the text of the tokens, less the one that ends them, and `pieces` are
    their own texts. One that is a whole tag may be special, and so be left out."""
    said = message.reasoning + message.content
    for tag in filter(_TAG.fullmatch, set(pieces)):
        if tag not in said:
            spelt = spelt.replace(tag, "")
    said, source = _plain(said), _plain(spelt)
    if message.tool_calls:
        # A parser punctuates a call as it likes, and may put its parts in any order.
        parts = said, *(part for call in message.tool_calls for part in call)
        size = sum(unexplained(letters(part), letters(spelt)) for part in parts)
    else:
        # Some engines keep the stop string, and some the rest of its token.
        ends = {len(source)}
        for stop in filter(None, constraints.stop):
            if (at := spelt.find(stop)) >= 0:
                ends |= {len(_plain(spelt[:end])) for end in (at, at + len(stop))}
        if any(said == source[:end] for end in ends):
            return
        if not constraints.include_reasoning and source.endswith(said):
            return
        size = unexplained(said, source) or max(min(ends) - len(said), 1)
    if size:
        detail = f"Its text is {counted(size, 'character')} from that of its tokens."
        yield Finding(kind="wording", size=size, detail=detail)


def _more(kind: str, size: int, claim: str, than: str) -> Finding:
    detail = f"{claim}, which is {counted(size, 'token')} more {than}."
    return Finding(kind=kind, size=size, detail=detail)


def _plain(text: str) -> str:
    return "".join(_MARKUP.sub("", text).split())


def letters(*texts: str) -> str:
    return "".join(filter(str.isalnum, "".join(texts))).casefold()


def unexplained(part: str, whole: str) -> int:
    """How much of `part` is left once `whole` has run out: 0 for a subsequence."""
    remaining = iter(whole)
    return sum(character not in remaining for character in part)
