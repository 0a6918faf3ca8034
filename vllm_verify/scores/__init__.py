# SPDX-License-Identifier: Apache-2.0
"""How far each token of an answer is from the real model, as arrays."""
