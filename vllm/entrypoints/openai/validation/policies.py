# SPDX-License-Identifier: Apache-2.0
"""Which policy a server judges an executor by."""

from collections.abc import Mapping

import vllm.envs as envs
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.deterministic.executing.precision import precision_of
from vllm.validation.wire.artifact import stated_precision_bits
from vllm_verify.differences import Difference
from vllm_verify.policies.built_in import DEFAULT, PRODUCTION, load_policy, widened
from vllm_verify.policies.policy import Policy
from vllm_verify.verdicts import Effect, Reason

logger = init_logger(__name__)


def choose_policy(config: VllmConfig) -> Policy:
    if setting := envs.VLLM_VALIDATION_POLICY:
        policy, why = load_policy(setting), "VLLM_VALIDATION_POLICY names it"
    elif config.model_config.is_moe:
        policy, why = PRODUCTION, "the model is a mixture of experts"
    elif (precision := precision_of(config)).bits < DEFAULT.precision_bits:
        policy, why = PRODUCTION, f"the model is quantised ({precision.description})"
    else:
        policy, why = DEFAULT, "the model is dense and unquantised"
    logger.info("Validation uses the policy %r, because %s.", policy.name, why)
    return policy


def bare_policy(own: Policy) -> Policy:
    """An answer with no artifact cannot say that it is quantised, so any may be, unless
    the operator has promised less noise."""
    return own if envs.VLLM_VALIDATION_POLICY else PRODUCTION


def allow_for_precision(
    policy: Policy,
    theirs: Mapping[str, str],
    ours: Mapping[str, str],
    is_pinned: bool,
) -> tuple[Policy, list[Difference]]:
    """The policy for an executor with this `setup`."""
    own_bits = int(ours["precision_bits"])
    bits = stated_precision_bits(theirs) or own_bits
    if policy.allows_precision(bits, own_bits):
        return policy, []
    wider = widened(policy)
    # A profile says so if a server is coarser than any policy allows for.
    is_covered = is_pinned or bits >= PRODUCTION.precision_bits
    difference = Difference(
        Reason.SETUP_DIFFERS,
        f"The executor's `precision` is {bits} bits, which is noisier than the policy "
        f"{policy.name!r} allows for.",
        Effect.NOTHING if is_covered else Effect.TOKENS,
    )
    return wider, [difference]
