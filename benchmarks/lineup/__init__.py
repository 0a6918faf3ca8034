# SPDX-License-Identifier: Apache-2.0
"""How soon a lineup names a substitute, and that it names no honest provider."""
