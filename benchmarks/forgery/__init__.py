# SPDX-License-Identifier: Apache-2.0
"""The prefill forgery on a fleet like Gonka's, judged from recorded replays alone."""
