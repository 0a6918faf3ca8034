# SPDX-License-Identifier: Apache-2.0
"""The API process alone, with recorded engine outputs in place of a fast GPU."""
