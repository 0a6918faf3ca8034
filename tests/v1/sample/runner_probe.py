# SPDX-License-Identifier: Apache-2.0
"""A worker extension that lets a test look inside a real model runner."""

from torch.overrides import TorchFunctionMode


class Recorder(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names.add(function.__name__)
        return function(*args, **(kwargs or {}))


class RunnerProbe:
    def runner_name(self):
        return type(self.model_runner).__name__

    def record_torch_calls(self):
        """Watch the sampler from processed logits to records, prefills included."""
        self.recorder, sampler = Recorder(), self.model_runner.sampler
        for part, name in (
            (sampler.drawer, "draw"),
            (sampler.measurer, "measure_decodes"),
            (sampler.forcer, "force"),
            (sampler, "finish_step"),
        ):
            setattr(part, name, self._recorded(getattr(part, name)))

    def torch_calls(self):
        return sorted(self.recorder.names)

    def _recorded(self, method):
        def recorded(*args):
            with self.recorder:
                return method(*args)

        return recorded
