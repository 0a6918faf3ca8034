# SPDX-License-Identifier: Apache-2.0
"""A dispute bundle: the case against a provider, in a zip that checks offline."""
