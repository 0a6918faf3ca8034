# SPDX-License-Identifier: Apache-2.0
"""The judge: all of a verdict that needs no torch, no vLLM and no database.

The fork and the auditor both import it. docs/design/architecture.md has the layers.
"""
