# SPDX-License-Identifier: Apache-2.0
"""Holds the Triton kernel that measures equal to its reference in torch."""

import os
import traceback

from tools.gpu_check.host import VOCABULARY, Host, devices
from tools.gpu_check.outcomes import Outcome


def check(host: Host) -> Outcome:
    if not host.cards:
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import.
    from tests.v1.sample import sweep_probe

    outcome = Outcome()
    for name, _ in devices(host, "Triton's interpreter"):
        try:
            sweep_probe.main(VOCABULARY)
        except AssertionError:
            traceback.print_exc()
            outcome.problems.append(f"on {name}, the kernel differs from torch")
        else:
            outcome.notes.append(f"on {name}, the kernel equals torch")
    return outcome
