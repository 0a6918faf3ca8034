# SPDX-License-Identifier: Apache-2.0
"""The one path from an answer and a reference to a verdict."""
