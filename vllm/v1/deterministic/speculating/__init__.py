# SPDX-License-Identifier: Apache-2.0
"""Speculative decoding that gives the answer of plain decoding."""
