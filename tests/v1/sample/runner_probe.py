# SPDX-License-Identifier: Apache-2.0


class RunnerProbe:
    """Lets a test see which model runner a worker really has."""

    def runner_name(self):
        return type(self.model_runner).__name__
