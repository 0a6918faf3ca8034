# SPDX-License-Identifier: Apache-2.0
"""What the operator has set, and where that sends requests."""
