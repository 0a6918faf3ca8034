# SPDX-License-Identifier: Apache-2.0
"""Watches inference providers: a gateway, a queue and a page. It needs no vLLM."""

from vllm_verify.moved import OldPaths, each, to

# Where each module of a release has gone.
MOVED = {
    **each(__name__, "vllm_verify", "rendering rendering.html rendering.shading"),
    **each(__name__, "vllm_verify", "rendering.text"),
    **each("vllm_audit.files", "vllm_verify.saved", "splitting text"),
    **each("vllm_audit.verdicts", "vllm_verify.evidence", "alarm ledger"),
    **each("vllm_audit.verdicts", __name__, "standing"),
    "vllm_audit.files": to("vllm_verify.saved"),
    "vllm_audit.verdicts": to("vllm_verify.evidence"),
    "vllm_audit.verdicts.result": to(
        *("vllm_verify.result", "vllm_verify.evidence.pool"),
        Result="ValidationResponse",
        Distance="DistanceReport",
    ),
}
OldPaths(MOVED).keep()
