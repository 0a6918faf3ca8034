# SPDX-License-Identifier: Apache-2.0
"""Reads what only the contract's answers have: artifacts, and their digest."""
