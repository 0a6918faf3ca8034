# SPDX-License-Identifier: Apache-2.0
"""Executors that cheat, and still pass Stage 1."""
