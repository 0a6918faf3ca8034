# SPDX-License-Identifier: Apache-2.0
"""The `policy` of a validate body: a built-in name, or the policy itself.

It comes over the network, so it is never a path, and its size is limited.
"""

from dataclasses import replace
from typing import Any

import orjson
from pydantic import ValidationError

from vllm_verify.policies.built_in import BUILT_IN, parse_policy, problem_in
from vllm_verify.policies.policy import Policy
from vllm_verify.verdicts import BadRequest
from vllm_verify.wire.request import Job

MAX_POLICY_BYTES = 2**13
# Each takes memory and time at every position.
MAX_BETS = 16

Choice = str | dict[str, Any]

_FORM = (
    f"`policy` must be {', '.join(f'`{name}`' for name in BUILT_IN)} or the object "
    "that a policy file holds. It cannot be a path."
)


def read_choice(choice: Any) -> Policy:
    """Or raise BadRequest. A caller in this process may give the policy as it is."""
    if isinstance(choice, Policy):
        return choice
    if isinstance(choice, str) and choice in BUILT_IN:
        return BUILT_IN[choice]
    if not isinstance(choice, dict):
        raise BadRequest(_FORM)
    try:
        text = orjson.dumps(choice)
    except TypeError as error:
        raise BadRequest(f"`policy` cannot be read: {error}.") from None
    if len(text) > MAX_POLICY_BYTES:
        raise BadRequest(f"`policy` is over the limit of {MAX_POLICY_BYTES} bytes.")
    try:
        policy = parse_policy(text)
    except ValidationError as error:
        raise BadRequest(problem_in(error, "policy")) from None
    if len(policy.bets) > MAX_BETS:
        raise BadRequest(f"`policy` is over the limit of {MAX_BETS} bets.")
    return policy


def with_policy_read(job: Job) -> Job:
    if job.policy is None:
        return job
    return replace(job, policy=read_choice(job.policy))


def as_choice(policy: Policy | None) -> Choice | None:
    if policy is None:
        return None
    if policy in BUILT_IN.values():
        return policy.name
    return policy.model_dump(mode="json")
