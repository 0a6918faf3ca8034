# SPDX-License-Identifier: Apache-2.0
"""Generates the vectors that every implementation of the contract must pass."""
