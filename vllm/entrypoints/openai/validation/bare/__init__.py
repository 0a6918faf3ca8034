# SPDX-License-Identifier: Apache-2.0
"""Validating an answer that has no artifact: the draws `vllm` and `any`."""
