# SPDX-License-Identifier: Apache-2.0
"""One folder for each route that can be validated: its adapter and its serving."""
