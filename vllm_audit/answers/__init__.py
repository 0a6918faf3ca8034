# SPDX-License-Identifier: Apache-2.0
"""An answer that was picked to be checked, and how it reads as a conversation."""
