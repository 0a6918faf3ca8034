# SPDX-License-Identifier: Apache-2.0
"""What many answers make of a provider: its state, its findings and the advice."""
