# SPDX-License-Identifier: Apache-2.0
"""Answers that carry no artifact: real engines write them, and a server checks them."""
