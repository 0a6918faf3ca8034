# SPDX-License-Identifier: Apache-2.0
"""What the auditor's page and the report of `vllm validate check` have in common."""
