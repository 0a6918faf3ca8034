# SPDX-License-Identifier: Apache-2.0
"""Why a validator or a reference gave no verdict, and what to do, in plain words."""

import re

NO_JUDGE = "Start the gateway, or a worker, with a `--reference` or a `--validator`."
_SEE_LOG = "Read the {}'s log."
_TROUBLES = {
    "unreachable": ("cannot be reached", "Start the {}, or correct its address."),
    "busy": ("is busy", "Give the {} more capacity, or lower `sample_rate`."),
    "key_refused": (
        "refuses the key",
        "Put the {}'s key in the variable that its `api_key_env` names, or in {key}.",
    ),
    "not_a_validator": (
        "does not answer as a validator",
        "Check the validator's address and its release.",
    ),
    "timed_out": ("takes too long to answer", _SEE_LOG),
    "broken": ("fails with an error", _SEE_LOG),
    "budget_spent": (
        "has too little of today's budget left for an answer",
        "Raise its `daily_budget`, or wait until midnight UTC.",
    ),
    "unknown_model": (
        "does not serve the model",
        "Add a {} that serves the model, or map its name under `models`.",
    ),
    "refused": (
        "refuses the requests",
        "Open a refused answer on the page, to read what the {} said.",
    ),
    "validator_error": ("fails while it judges", _SEE_LOG),
    "self_check_failed": ("fails its self-check", _SEE_LOG),
    "distance_unavailable": ("cannot run the model on the answers", _SEE_LOG),
    "reference_failed": (
        "gives no usable scores",
        "Read the gateway's log, which has the reference's reply.",
    ),
}
_KEYS = {"validator": "VLLM_API_KEY", "reference": "VLLM_AUDIT_REFERENCE_KEY"}
# A result has only its `detail` to tell a reference's failures apart.
_IN_DETAIL = {
    "budget_spent": "daily budget",
    "unreachable": "Cannot reach",
    "busy": "is busy",
    "timed_out": "gave no answer in",
    "key_refused": "answered 40[13]",
    "broken": r"answered 5\d\d|connection to the server broke",
}


def explain(cause: str, noun: str = "validator") -> tuple[str, str]:
    """The end of a sentence that starts with the server, and the next step."""
    problem, step = _TROUBLES.get(cause, (f"gives no verdict ({cause})", _SEE_LOG))
    return problem, step.format(noun, key=_KEYS[noun])


def cause_of_reference(detail: str) -> str:
    found = (cause for cause, sign in _IN_DETAIL.items() if re.search(sign, detail))
    return next(found, "reference_failed")
