# SPDX-License-Identifier: Apache-2.0
"""How much noise an honest executor is granted, and fitting that to a fleet."""
