# SPDX-License-Identifier: Apache-2.0
"""Settings under which Hypothesis tries the same examples in every run."""

from hypothesis import settings
from hypothesis.internal.conjecture import providers

# It mixes in the constants of whichever of our modules are imported, so even a seeded
# test would depend on the other tests in its process. No setting turns that off.
assert providers._get_local_constants
providers._get_local_constants = providers.Constants


def seeded(examples, **options):
    return settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, **options
    )
