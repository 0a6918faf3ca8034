# SPDX-License-Identifier: Apache-2.0
"""The validator's side: follows someone else's answer through this model."""
