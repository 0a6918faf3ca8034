# SPDX-License-Identifier: Apache-2.0
"""Carries listings and measurements from the sampler to a request's outputs."""
