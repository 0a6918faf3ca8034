# SPDX-License-Identifier: Apache-2.0
"""What follows from many results of a validator."""
