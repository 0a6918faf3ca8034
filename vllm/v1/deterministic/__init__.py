# SPDX-License-Identifier: Apache-2.0
"""The engine's side of verifiable inference. See docs/design/architecture.md."""
