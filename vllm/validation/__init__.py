# SPDX-License-Identifier: Apache-2.0
"""What a verdict needs apart from a model: no torch, no engine and no HTTP."""
