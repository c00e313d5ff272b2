"""Hold a live policy's prior, and any proof of conjugacy, against the rewards so far."""

import numpy as np

from bayesbandit.backend import threefry
from bayesbandit.experiment.deployment import Deployment
from bayesbandit.experiment.recorder import Recorder
from bayesbandit.models import Model, guard, totals
from bayesbandit.models.conflicts import Conflict, Sample, Schedule
from bayesbandit.policies.learning import assuming_scale, conflict_of, with_models

_ADVICE = (
    "{}, and pass it to refit(), within its policy if it is not a model. Every reward is recorded."
)


class Scrutiny:
    """The checks that come before a decision. They never keep a reward from being recorded."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._deployment: Deployment | None = None
        self._schedule, self._rows_seen, self._has_doubts = Schedule(), 0, False
        self._refusal: Conflict | None = None
        self._has_warned = False

    def before_deciding(self, thorough: bool = False) -> None:
        """Raise if nothing should rest on the policy's state. `thorough` looks at every row now."""
        self.look(thorough)
        if self._refusal is not None:
            self._refusal.report(_ADVICE)

    def note(self, rows: np.ndarray) -> None:
        """Rows that this process has just recorded."""
        if self._has_doubts:
            self._schedule = self._schedule.after(rows["reward"], 0)

    def look(self, thorough: bool = False) -> None:
        """Look at the rows if that is due, and warn of a prior that the user chose."""
        policy, _, deployment, state, _ = self._recorder.learner
        if deployment is not self._deployment:
            self._deployment, self._schedule, self._rows_seen = deployment, Schedule(), 0
            self._refusal, self._has_warned = None, False
            guarded = deployment and deployment.binding and deployment.binding.guards_proof
            self._has_doubts = bool(deployment and (guarded or assuming_scale(policy)))
        if not self._has_doubts or state.rows == self._rows_seen:
            return
        has_doubled = state.observations >= 2 * self._schedule.seen_then
        if not (thorough or has_doubled or self._schedule.is_due or self._refusal):
            return
        rows = self._recorder.ledger.rewarded()
        self._schedule = Schedule().after(rows["reward"], state.observations).done()
        self._rows_seen = state.rows
        self._guard(rows)
        x = rows["x"] if deployment.setup.features else None
        sample = Sample(rows["arm"], rows["reward"][:, 0], x, rows["count"], rows["variance"])
        conflict = conflict_of(policy, deployment.problem, sample)
        self._refusal = conflict if conflict and conflict.is_default else None
        if conflict and not (conflict.is_default or self._has_warned):
            self._has_warned = True
            conflict.report(_ADVICE)

    def _guard(self, rows: np.ndarray) -> None:
        """Refit without the proof, if the rows contradict it."""
        recorder = self._recorder
        policy, setup, deployment, state, _ = recorder.learner
        if deployment.binding is None or not deployment.binding.guards_proof:
            return
        pulls = deployment.as_rows(
            totals.as_pulls(rows, deployment.binding), recorder.ledger.vectors
        )
        key = threefry.key_words(setup.seed, 4)
        if not guard.confirms_proof(deployment.binding, deployment.belief(state), pulls, key):
            doubted = with_models(policy, Model.without_proof)
            recorder.learner = recorder.refitted(doubted, setup)._replace(setup=setup)
