# SPDX-License-Identifier: Apache-2.0
"""What the page's words mean, for a reader who has not seen the docs."""

import re
from collections.abc import Iterator
from typing import Literal

STATES = {
    "fraud": "caught cheating",
    "suspect": "something is off, short of proof",
    "unverifiable": "its answers cannot be checked",
    "unchecked": "too little checked to say",
    "ok": "fits the real model",
}
VERDICTS = {
    "fraud": "failed its check",
    "inconclusive": "could not be decided",
    "refused": "no validator would take it",
    "honest": "passed its check",
    "waiting": "not checked yet",
}
TERMS = {
    "artifact": "A record of how each token was picked. A provider that runs the "
    "verifiable fork of vLLM sends one with each answer.",
    "checkpoint": "One published set of a model's weights.",
    "control": "A provider that you know to be honest. It shows that honest answers "
    "are not taken for a suspect's.",
    "error_size": "How far its numbers are from the real model's, in nats. The dot is "
    "the estimate, and the bar the range that it may lie in. Some is normal. Once the "
    "whole bar is past the line for suspect, it has fewer bits or another model. Fraud "
    "takes proof that it is past the other line too.",
    "gateway": "This auditor, as it stands between your app and your providers.",
    "greedy": "Always taking the likeliest token, which temperature 0 asks for.",
    "ledger": "The running total of the evidence on one provider.",
    "logprobs": "The probabilities that a provider reports for its tokens. They can be "
    "compared with the real model's.",
    "nat": "A unit for the gap between two log probabilities. An error of 0.1 nats "
    "changes a token's odds by about 10%.",
    "policy": "How much rounding noise the validator takes as honest. Other hardware "
    "gives slightly other numbers, so calibrate it before you accuse anyone.",
    "profile": "A fingerprint of a server's software and settings. Pinning one holds a "
    "provider to exactly those.",
    "quantised": "Stored with fewer bits for each weight. That is cheaper to run, and "
    "less exact.",
    "reference": "A server that you trust to run the real model.",
    "seed": "A number that fixes a model's random choices, so that they can be "
    "repeated and checked.",
    "suspect": "A cheaper model that you have listed, because a provider might run it "
    "in place of the real one.",
    "temperature": "How freely a model picks among likely tokens. A colder one keeps "
    "to the likeliest.",
    "template": "The rule that turns a conversation into the text that a model reads.",
    "token": "A word, or a piece of one. A model writes one at a time, and is checked "
    "and billed by them.",
    "validator": "What runs the real model on a provider's answer, to see whether the "
    "model would have written it.",
    "verdict": "What one answer was found to be: honest, fraud or inconclusive.",
}
_CODE = re.compile(r"(`[^`]*`|(?<= )--[a-z][a-z-]*)")
_TERM = re.compile(rf"(?<![\w./-])({'|'.join(TERMS)})s?(?![\w/-]|\.\w)", re.I | re.A)

Piece = tuple[Literal["text", "code", "term"], str, str]


def pieces(sentence: str) -> Iterator[Piece]:
    """The kind, text and term of each. A term is marked where it first stands."""
    marked = set()
    for index, part in enumerate(_CODE.split(sentence)):
        if index % 2:
            yield "code", part.strip("`"), ""
            continue
        done = 0
        for found in _TERM.finditer(part):
            if (term := found[1].lower()) not in marked:
                marked.add(term)
                yield "text", part[done : found.start()], ""
                yield "term", found[0], term
                done = found.end()
        yield "text", part[done:], ""
