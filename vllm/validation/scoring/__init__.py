# SPDX-License-Identifier: Apache-2.0
"""Stage 2's scores of an artifact, which follow the contract's own draw."""
