# SPDX-License-Identifier: Apache-2.0
"""Where a provider's requests go while it is `fraud`."""

from collections.abc import Callable, Mapping

from vllm_audit.config.settings import Provider

# The counters of the requests that it did not get.
DIVERTED, BLOCKED = "diverted", "blocked"


def destination(
    providers: Mapping[str, Provider], name: str, is_fraud: Callable[[str], bool]
) -> str | None:
    """The first along its fallbacks that is not `fraud`. If all are, it is None where
    any of them blocks, and otherwise the provider itself."""
    passed: list[str] = []
    here: str | None = name
    while here is not None and here in providers and here not in passed:
        if not is_fraud(here):
            return here
        passed.append(here)
        here = providers[here].fallback
    return None if any(providers[each].block for each in passed) else name
