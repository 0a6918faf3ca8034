# SPDX-License-Identifier: Apache-2.0
"""Why a validator gave no verdict, and what to do about it, in plain words."""

_SEE_LOG = "Read the validator's log."
_TROUBLES = {
    "unreachable": (
        "cannot be reached",
        "Start the validator, or correct its address.",
    ),
    "busy": ("is busy", "Add a validator, or lower `sample_rate`."),
    "key_refused": (
        "refuses the key",
        "Put the validator's key in VLLM_API_KEY, or in its `api_key_env`.",
    ),
    "not_a_validator": (
        "does not answer as a validator",
        "Check the validator's address and its release.",
    ),
    "timed_out": ("takes too long", _SEE_LOG),
    "broken": ("fails with an error", _SEE_LOG),
    "unknown_model": (
        "does not serve the model",
        "Add a validator that serves the model, or map its name under `models`.",
    ),
    "refused": (
        "refuses the requests",
        "Open a refused answer on the page, to read what the validator said.",
    ),
    "validator_error": ("fails while it judges", _SEE_LOG),
    "self_check_failed": ("fails its self-check", _SEE_LOG),
    "distance_unavailable": ("cannot run the model on the answers", _SEE_LOG),
    "reference_failed": (
        "gets nothing usable from its reference",
        "Check the reference's address, key and budget.",
    ),
}


def explain(cause: str) -> tuple[str, str]:
    """The end of a sentence that starts with the validator, and the next step."""
    return _TROUBLES.get(cause, (f"gives no verdict ({cause})", _SEE_LOG))
