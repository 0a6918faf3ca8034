# SPDX-License-Identifier: Apache-2.0
"""The contract's wire and Stage 1: no torch, no engine and no HTTP."""
