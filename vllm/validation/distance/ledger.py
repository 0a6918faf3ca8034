# SPDX-License-Identifier: Apache-2.0
"""The ledger, which lives with the auditor because that must run without vLLM."""

from vllm_audit.verdicts.ledger import AlarmName, Ledger, State

__all__ = ["AlarmName", "Ledger", "State"]
