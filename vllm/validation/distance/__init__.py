# SPDX-License-Identifier: Apache-2.0
"""Stage 2: scores each position, and turns the scores into evidence by a policy."""
