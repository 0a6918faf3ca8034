# SPDX-License-Identifier: Apache-2.0
"""A worker extension and a scheduler that let a test inside a real engine."""

from torch.overrides import TorchFunctionMode

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.deterministic.measuring import measure
from vllm.v1.deterministic.measuring.memory import CHUNK_POSITIONS, Reserve
from vllm.v1.deterministic.params import first_measured_row


class PreemptingScheduler(AsyncScheduler):
    """Preempts a prefill that asks for it, once, when part of it is measured."""

    def schedule(self, *args):
        for request in list(self.running):
            params, length = request.sampling_params, request.num_prompt_tokens
            first = first_measured_row(params, length) or length
            if (
                params.extra_args == {"preempt": 1}
                and not request.num_preemptions
                and first < request.num_computed_tokens < length
            ):
                self.running.remove(request)
                self._preempt_request(request, 0.0)
        return super().schedule(*args)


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

    def bytes_held_by_a_profile(self):
        runner, measurer = self.model_runner, self.model_runner.sampler.measurer
        measurer.reserve = Reserve(CHUNK_POSITIONS)  # As at start-up.
        # A profile skips attention, so its states are whatever was in memory. A GPU
        # takes NaN there, but Triton's interpreter does not.
        sample = runner._dummy_sampler_run
        runner._dummy_sampler_run = lambda states: sample(states.nan_to_num())
        runner.profile_run()
        return self.bytes_held()

    def bytes_held(self):
        held = self.model_runner.sampler.measurer.reserve._held
        return 0 if held is None else held.nbytes

    def record_torch_calls(self):
        """Watch the sampler from processed logits to records, prefills included."""
        measure.sorts_candidates = lambda _: False  # As on a GPU.
        self.recorder, sampler = Recorder(), self.model_runner.sampler
        for part, name in (
            (sampler.drawer, "draw"),
            (sampler.measurer, "measure_decodes"),
            (sampler.measurer, "force"),
            (sampler, "finish_step"),
        ):
            setattr(part, name, self._recorded(getattr(part, name)))
        if verifier := self.model_runner.rejection_sampler:
            verifier.keep = self._recorded(verifier.keep)

    def record_steps(self):
        self.steps, sampler = [], self.model_runner.sampler
        finish_step = sampler.finish_step

        def recorded(runner, hidden_states, batch, grammars):
            sizes = batch.num_scheduled_tokens.tolist()
            self.steps.append(dict(zip(batch.req_ids, sizes, strict=True)))
            return finish_step(runner, hidden_states, batch, grammars)

        sampler.finish_step = recorded

    def take_steps(self):
        """For each step since the last call, how many tokens each request ran."""
        steps, self.steps = self.steps, []
        return steps

    def torch_calls(self):
        return sorted(self.recorder.names)

    def _recorded(self, method):
        def recorded(*args):
            with self.recorder:
                return method(*args)

        return recorded
