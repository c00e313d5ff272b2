"""Keep a ledger, its file and the policy's state in step, one whole call at a time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bayesbandit.core import Belief, Policy, Space, Support
from bayesbandit.data import checks, tables
from bayesbandit.data.features import EVERYTHING, Wanted
from bayesbandit.data.schema import Schema
from bayesbandit.experiment.deployment import Deployment, PolicyState
from bayesbandit.models import Model, observations
from bayesbandit.policies.learning import model_of, with_models
from bayesbandit.storage import identity
from bayesbandit.storage.journal import Journal
from bayesbandit.storage.ledger import Call, Entry, Ledger, Setup
from bayesbandit.storage.sqlite import Snapshot

_CHECKPOINT_SECONDS = 0.25  # about the most learning that reopening has to repeat


class Learner(NamedTuple):
    """A policy as deployed, and what it has learned.

    A policy that needs features has no `deployment` or `state` until it has seen some.
    """

    policy: Policy
    setup: Setup
    deployment: Any = None
    state: Any = None
    wanted: Wanted = EVERYTHING


def grown(policy: Policy, setup: Setup) -> Policy:
    """The policy with its model extended to the arms that were added."""

    def extend(model: Model) -> Model:
        if len((own := model.own_labels()) or ()) == len(setup.labels):
            return model
        priors = setup.priors[len(own) - len(setup.labels) :] if own else setup.priors
        return model.with_arms(setup.labels, priors) if own or any(priors) else model

    return with_models(policy, extend)


class Recorder:
    """An experiment's journal, and the `learner` that follows from it.

    Work is done first, then written, and only then kept, so a failure changes nothing.
    """

    def __init__(self, policy: Policy, space: Space, setup: Setup, path: Any, refit: bool) -> None:
        self.journal, self.space, self.learner = Journal(path), space, Learner(policy, setup)
        self.ledger, self.file = self.journal.ledger, self.journal.file
        self.troubles: list[str] = []
        self._learned, self._unsaved = 0, 0.0
        self._trial: tuple[Any, Any] = None, None  # for features that no call has recorded yet
        # A mistake in the arguments should not leave a file behind.
        is_new = self.file is None or not self.file.path.exists()
        fresh = self.refitted(policy, setup) if is_new else None
        with self.journal.call():
            if not self.ledger.calls:
                self.commit(fresh or self.refitted(policy, setup))
            else:
                self._reopen(policy, setup, refit)

    @contextmanager
    def call(self, write: bool = True) -> Iterator[Ledger]:
        """One transaction, which starts from all that any process has recorded."""
        with self.journal.call(write):
            if self._learned < len(self.ledger.calls):
                self._catch_up()
            yield self.ledger

    def refitted(self, policy: Policy, setup: Setup, used: bool = False) -> Learner:
        """A new set-up's learner after all the rewards so far. `used` says that x is known."""
        if setup.features and (model := model_of(policy)):
            setup = setup._replace(features=setup.features.with_levels(model.wanted.levels))
        learner = self._deployed(policy, setup, used)
        if learner.deployment is None or not self.ledger.size:
            return learner
        old, new = self.ledger.setup.sites, learner.setup.sites
        if old != new and len(old + new) > 2:
            raise ValueError(
                f"The rewards so far have the parts {list(old)}, but the new policy takes "
                f"{list(new)}. Give one with the same parts."
            )
        rows = self.ledger.rewarded()
        _check_rewards(learner.deployment, rows)
        if setup.features:
            _check_indices(learner.deployment, self.ledger.rows["x"])
        return self.learned(learner, rows)

    def learner_for(self, features: Schema | None, x: Any) -> Learner:
        """The learner for a call with features `x`: a new one, if their form is news."""
        learner = self.learner
        if learner.deployment is None or features != learner.setup.features:
            if self._trial[0] != (wanted := (len(self.ledger.calls), features)):
                setup = learner.setup._replace(features=features)
                self._trial = wanted, self.refitted(learner.policy, setup, used=True)
            learner = self._trial[1]
        if features and x is not None:
            _check_indices(learner.deployment, x.reshape(-1, *features.shape))
        return learner

    def learned(self, learner: Learner, rows: np.ndarray) -> Learner:
        began = time.perf_counter()
        state, self.troubles = learner.deployment.learn(learner.state, rows, self.ledger.vectors)
        self._unsaved += time.perf_counter() - began
        return learner._replace(state=state)

    def next_call(self, learner: Learner) -> int:
        """The number that an entry committed with `learner` will have."""
        return self.ledger.next_call + self._is_new(learner)

    def commit(self, learner: Learner, entry: Entry | None = None) -> None:
        entries = (
            [Entry(Call("setup", time.time(), learner.setup))] if self._is_new(learner) else []
        )
        entries += [entry] if entry else []
        is_due = self.file and learner.deployment and self._unsaved > _CHECKPOINT_SECONDS
        snapshot = _snapshot(len(self.ledger.calls) + len(entries), learner) if is_due else None
        self.journal.commit(entries, snapshot, partial(self._keep, learner))
        self._unsaved = 0 if is_due else self._unsaved

    def _keep(self, learner: Learner) -> None:
        """`learner` reflects the whole ledger."""
        self.learner, self._learned = learner, len(self.ledger.calls)
        self.ledger.touched = self.ledger.size

    def _is_new(self, learner: Learner) -> bool:
        return not self.ledger.calls or learner.setup is not self.ledger.setup

    def _deployed(self, policy: Policy, setup: Setup, used: bool) -> Learner:
        model = model_of(policy)
        waits = any(isinstance(p, Policy | Belief) and p.waits_for_features for p in policy.parts())
        waits = waits or (model is not None and model.takes_features)
        deployment: Any = None
        if used or setup.features or self.ledger.size or not waits:
            deployment = Deployment(policy, self.space, setup)
            setup = setup._replace(sites=deployment.sites)
        if self.file is not None:
            parts = {"space": self.space, "policy": policy}
            setup = setup._replace(
                identity=identity.identity(parts, deployment.bindings if deployment else [])
            )
        return Learner(
            policy,
            setup,
            deployment,
            deployment and deployment.start,
            model.wanted if model else EVERYTHING,
        )

    def _reopen(self, policy: Policy, given: Setup, refit: bool) -> None:
        assert self.file is not None
        stored, where = self.ledger.setup, f"The experiment in {self.file.path}"
        if given.seed != stored.seed:
            raise ValueError(f"{where} has seed={stored.seed}. Pass that, or use another path.")
        is_earlier = any(given.labels == setup.labels for setup in self.ledger.setups.values())
        if not is_earlier and not (refit and given.labels[: len(stored.labels)] == stored.labels):
            raise ValueError(
                f"{where} has the arms {checks.brief(list(stored.labels))}, not "
                f"{checks.brief(list(given.labels))}. Open it with those, and then use add_arm or "
                "remove_arm. For a new experiment, use another path."
            )
        setup = stored._replace(horizon=given.horizon)
        try:
            if not is_earlier:
                raise _Mismatch("it had fewer arms")
            if refit:
                policy = self._recognised(policy).policy
            elif given.horizon != stored.horizon:
                raise _Mismatch(f"horizon was {stored.horizon}, and is now {given.horizon}")
            else:
                self._resume()
        except _Mismatch as difference:
            if not refit:
                raise ValueError(
                    f"{where} was last run with another policy: {difference}. Open it with that "
                    "one, or pass refit=True to switch to this one and refit the history."
                ) from None
            setup = setup._replace(labels=stored.labels if is_earlier else given.labels, priors=())
        if refit:
            self.commit(self.refitted(policy, setup))

    def _recognised(self, policy: Policy) -> Learner:
        """The learner before any rows, if this is the policy that the ledger was last run with."""
        setup = self.ledger.setup
        try:
            policy = grown(policy, setup)
        except ValueError:
            raise _Mismatch(f"its model had all {len(setup.labels)} arms") from None
        learner = self._deployed(policy, setup, used=False)
        stored, given = setup.identity or {}, learner.setup.identity or {}
        found = identity.difference(stored, given)
        if found and identity.is_first_release(stored):
            earlier = self._deployed(identity.as_first_read(policy), setup, used=False)
            found = identity.difference(stored, earlier.setup.identity or {})
        if found:
            raise _Mismatch(found)
        return learner._replace(setup=setup)

    def _catch_up(self) -> None:
        try:
            self._resume()
        except _Mismatch as difference:
            raise ValueError(
                f"This experiment's policy was switched elsewhere: here {difference}. Open "
                "it again with the new policy."
            ) from None

    def _resume(self) -> None:
        """Bring the state up to the ledger, by the very steps that first led there."""
        ledger, learner, done = self.ledger, self.learner, self._learned
        since = max(ledger.setups)
        if is_restart := done < since:
            learner, done = self._recognised(learner.policy), since
        if learner.deployment is not None:
            saved = self.journal.snapshot(done - is_restart)
            if saved and saved.code == learner.deployment.code:
                counts, *arrays = saved.arrays
                learner = learner._replace(state=PolicyState(arrays, int(counts[0]), counts[1]))
                done = saved.call
            elif is_restart:
                # After an upgrade or an edit, one fit takes the place of repeating every call.
                done = saved.call if saved else done
                learner = self.learned(learner, ledger.rewarded(before=done + 1))
            rows = ledger.rewarded(after=done, first=0 if is_restart else ledger.touched)
            rows = rows[rows["rewarded"].argsort(kind="stable")]
            for piece in np.split(rows, np.flatnonzero(np.diff(rows["rewarded"])) + 1):
                learner = self.learned(learner, piece)
        self._keep(learner)


class _Mismatch(Exception):
    """The stored policy is not the one given."""


def _check_indices(deployment: Deployment, x: np.ndarray) -> None:
    if deployment.binding is not None:
        observations.check_indices(deployment.binding.program, np.zeros(len(x)), x)


def _snapshot(call: int, learner: Learner) -> Snapshot | None:
    arrays, *counts = learner.state
    if any(map(identity.is_key, arrays)):
        return None  # NumPy cannot hold them
    arrays = [np.array(counts), *map(np.asarray, arrays)]
    return Snapshot(call, learner.deployment.code, arrays)


def _check_rewards(deployment: Deployment, rows: np.ndarray) -> None:
    """Refuse a policy that cannot take the rewards so far."""
    single, support = rows[rows["variance"] == 0], deployment.support
    try:
        parts = dict(zip(deployment.sites, single["reward"].T, strict=True))
        read_rewards(deployment, single, parts)
        means = rows["reward"][rows["variance"] != 0, 0]
        tables.numbers("the mean of totals", means, Support(support.low, support.high))
    except ValueError as error:
        raise ValueError(f"The new policy cannot take the rewards so far: {error}") from None


def read_rewards(deployment: Deployment, rows: np.ndarray, given: dict[str, Any]) -> np.ndarray:
    """Rewards `[N, sites]` that the policy can take."""
    binding = deployment.binding
    by_row = binding is not None and (binding.program.has_masks or binding.checked.has_row_bounds)
    if binding is None or (len(given) == 1 and not by_row):
        ((site, values),) = given.items()
        return tables.numbers(site, values, deployment.support)[:, None]
    x = None if binding.program.x_shape is None else rows["x"]
    rewards = observations.read_rewards(binding, rows["arm"].astype("int32"), x, given)
    return np.stack([*rewards.values()], axis=1)
