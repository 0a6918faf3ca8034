# SPDX-License-Identifier: Apache-2.0
"""The contract's wire and Stage 1: no torch, no engine and no HTTP."""

from vllm.validation.moved import keep_old_paths

keep_old_paths()
