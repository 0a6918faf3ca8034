# SPDX-License-Identifier: Apache-2.0
"""Answers that did not pass through the gateway: saved records, and LiteLLM's log."""
