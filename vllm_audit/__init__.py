# SPDX-License-Identifier: Apache-2.0
"""Watches inference providers: a gateway, a queue, a ledger and a page.

It imports neither vLLM nor torch. `vllm validate` shares its ledger, its readers of
files and its rendering.
"""
