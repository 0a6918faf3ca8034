# SPDX-License-Identifier: Apache-2.0
"""Watches inference providers: a gateway, a queue and a page. It needs no vLLM."""
