"""Runs the children that trace or profile variants, and decides when to start another."""

import functools
import time
from collections.abc import Callable, Sequence

from perfkit.harness import children

# After its budget, a child has this long to finish the variant that it is on.
GRACE_S = 20
# A child that stops at one variant is started again for the others, this often in a sweep.
MAX_RESTARTS = 3
NO_TIME = "the pass ran out of time; raise pk.Explain(budget_s=)"
TOO_MANY = f"the pass gave up after {MAX_RESTARTS + 1} other variants had gone wrong"


class ProfilerChildren:
    """One profiler's children in a sweep. They share a deadline, which is by `time.monotonic`."""

    def __init__(self, timeout: float, deadline: float) -> None:
        self._timeout = timeout
        self._deadline = deadline
        self._restarts = 0

    @property
    def is_late(self) -> bool:
        return time.monotonic() > self._deadline

    def run(self, task: Callable[..., None], launcher: Sequence[str] = ()) -> children.Outcome:
        """`task` gets the deadline by the wall clock, which a parent and its child share."""
        job = functools.partial(task, time.time() + self._deadline - time.monotonic())
        return children.run(job, self._timeout, launcher, self._deadline + GRACE_S)

    def why_stopped(self, outcome: children.Outcome) -> str:
        """Why a child did not finish its rows, or "" if nothing stopped it."""
        if self.is_late:
            return NO_TIME
        if ending := outcome.error or outcome.death:
            return f"the child process stopped at {outcome.variant or 'its start'}: {ending}"
        return ""

    def why_no_restart(self, outcome: children.Outcome) -> str:
        """Why no child is to take the rows that this one left. An answer of "" uses a restart."""
        if self.is_late or not outcome.variant:
            return self.why_stopped(outcome) or NO_TIME
        if self._restarts == MAX_RESTARTS:
            return TOO_MANY
        self._restarts += 1
        return ""
