# SPDX-License-Identifier: Apache-2.0
"""Agents' traffic through the gateway, from the real clients to stock vLLM."""
