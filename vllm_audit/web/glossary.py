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
    "baseline": "A file of the real model's answers, which stands in for a reference.",
    "checkpoint": "One published set of a model's weights.",
    "error_size": "How far its token probabilities are from the real model's. An "
    "error of 0.1 changes a token's odds by about 10%, and some is normal. The dot is "
    "the estimate, and the bar is the range that it may lie in. Once the whole bar is "
    "past the amber line, the provider is suspect. Fraud takes proof that it is past "
    "the red line too.",
    "gateway": "This auditor, as it stands between your app and your providers.",
    "greedy": "Always taking the likeliest token, which temperature 0 asks for.",
    "logprobs": "The probabilities that a provider reports for its tokens. They can be "
    "compared with the real model's.",
    "nat": "The unit of the error, which is how far a provider's token probabilities "
    "are from the real model's. An error of 0.1 nats changes a token's odds by about "
    "10%. It is a difference of natural logarithms.",
    "policy": "How much rounding noise is taken to be honest. The one named production "
    "allows for other hardware, and a reference uses it unless you choose another. "
    "The one named default is stricter, and suits 16-bit weights on like hardware.",
    "profile": "A fingerprint of a server's software and settings. Pinning one holds a "
    "provider to exactly those.",
    "quantised": "Stored with fewer bits for each weight. That is cheaper to run, and "
    "less exact.",
    "reference": "A server that you trust to run the real model.",
    "seed": "A number that fixes a model's random choices, so that they can be "
    "repeated and checked.",
    "spot check": "A short request at temperature 0 that the gateway sends by itself. "
    "It is billed to you.",
    "temperature": "How freely a model picks among likely tokens. A colder one keeps "
    "to the likeliest.",
    "template": "The rule that turns a conversation into the text that a model reads.",
    "token": "A word, or a piece of one. A model writes one at a time, and is checked "
    "and billed by them.",
    "upstream": "One of the providers to which a router, such as OpenRouter, passes "
    "your requests.",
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
