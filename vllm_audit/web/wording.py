# SPDX-License-Identifier: Apache-2.0
"""Codes and times, in plain words."""

import time

from vllm_verify.display.text import counted

SKIPPED = {
    "client_left": "the app left before the end",
    "database_down": "the database was down",
    "no_fixed_input": "a stored conversation or a built-in tool",
    "not_generated": "LiteLLM's cache answered, or the call writes no text",
    "not_in_log": "LiteLLM's log has it redacted, cut short, or its choices joined",
    "not_one_sampled_answer": "beam search, or several prompts",
    "not_stored": "it could not be stored",
    "other_route": "a route that the gateway does not audit",
    "over_budget": "it was left out at random, to make the reference's budget last",
    "provider_error": "the provider gave an error, and no answer",
    "queue_full": "the queue was full",
    "reference_failed": "the reference failed on it three times",
    "too_large": "the answer was too large",
    "unknown_model": "no validator serves the model",
    "unreadable_request": "the request was not a JSON object",
    "validator_failed": "the validator kept failing",
    "validator_refused": "the validator refused the request",
}
REASONS = {
    "replay_mismatch": "A token is not the one that the seed picks",
    "parameter_mismatch": "It ran with other settings than were asked for",
    "usage_mismatch": "The bill does not match the tokens",
    "text_mismatch": "The text is not what the model wrote",
    "finish_mismatch": "It did not end where the model did",
    "distance_exceeded": "The model that was asked for did not write this",
    "malformed_response": "The answer is not in a form that can be read",
    "missing_evidence": "The record of how it was written is missing",
    "malformed_evidence": "The record of how it was written is damaged",
    "unknown_contract": "The record of how it was written is of an unknown version",
    "unbounded_support": "Its record's version is too old for these settings",
    "token_not_allowed": "It breaks the format that was asked for",
    "offers_less": "The provider gave less to check than your settings ask of it",
    "greedy_needs_distance": "It was not compared with the real model",
    "distance_unavailable": "The validator could not run the model",
    "limit_exceeded": "It is beyond what the validator can score",
    "validator_error": "The validator failed",
    "self_check_failed": "The validator failed its own test",
    "profile_differs": "The validator has other settings than were pinned",
    "reference_failed": "The reference gave nothing usable",
    "not_sampled": "Only two of the choices, picked at random, were scored",
    "not_compared": "The reference could be compared with only a part of it, or none",
    "bad_signature": "Its signature does not match",
    "incomplete_stream": "Part of the answer is missing",
    "error_response": "It is an error, and no answer",
    "seed_rounded": "The seed was rounded on its way",
    "model_differs": "It names another model",
    "request_differs": "The provider says that it got another request",
    "defaults_differ": "The provider has other default settings",
    "prompt_differs": "Its prompt could not be shown to be yours",
    "prompt_unstable": "The prompt may have changed since",
    "setup_differs": "The provider's server is set up differently",
    "response_rewritten": "Something rewrote the answer on its way",
    "text_ambiguous": "The text was split up in an unexpected way",
    "distance_suspect": "It fits the model badly, short of proof",
    "partial_evidence": "It hides some of what the model wrote",
    "draw_differs": "It does not follow the seed",
    "setting_ignored": "The provider seems to have ignored the temperature",
    "bill_differs": "The bill is higher than the answer explains",
    "text_differs": "The text differs from what the model wrote",
}
FAULTS = {
    "executor": "The cause lies with the provider.",
    "validator": "The cause lies with the validator, and not with the provider.",
    "unknown": "The cause may be innocent, such as a proxy or another setting.",
}
DRAWS = {
    "contract": "Each token was replayed from the provider's artifact.",
    "vllm": "The tokens were compared with what the seed gives in stock vLLM.",
    "any": "The tokens were judged by how likely the real model finds them.",
}
_UNITS = {"day": 86400, "hour": 3600, "minute": 60}


def of_reason(reason: str) -> str:
    return REASONS.get(reason, reason.replace("_", " ").capitalize())


def ago(seconds: float) -> str:
    age = time.time() - seconds
    for unit, length in _UNITS.items():
        if age >= length:
            return f"{counted(int(age // length), unit)} ago"
    return "just now"
