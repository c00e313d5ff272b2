"""Random sequences of every call, against a few dicts."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from scipy import integrate, stats

import bayesbandit as bb

ARMS, BITS = ["a", "b"], st.integers(0, 1)


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.strength, self.added_priors = 1, {}
        self.live, self.twin = self.opened(), self.opened(stored=False)
        self.arms, self.retired = list(ARMS), set()
        self.chosen, self.rewards, self.other = {}, {}, []

    def teardown(self):
        self.folder.cleanup()

    def policy(self):
        return bb.Thompson(bb.models.BetaBernoulli(self.strength))

    def opened(self, stored=True):
        path = Path(self.folder.name) / "a.db" if stored else None
        return bb.Experiment(self.policy(), ARMS, seed=5, path=path)

    def both(self, method, *arguments, **options):
        return [getattr(live, method)(*arguments, **options) for live in (self.live, self.twin)]

    @property
    def active(self):
        return [arm for arm in self.arms if arm not in self.retired]

    @property
    def waiting(self):
        return [id for id in self.chosen if id not in self.rewards]

    def shapes(self):
        shapes = {arm: [self.added_priors.get(arm, self.strength), 1] for arm in self.arms}
        for arm, reward in [(self.chosen[i], r) for i, r in self.rewards.items()] + self.other:
            shapes[arm][1 - reward] += 1
        return shapes

    def probabilities(self, offered):
        shapes, grid = self.shapes(), np.linspace(0, 1, 2001)
        below = {arm: stats.beta.cdf(grid, *shapes[arm]) for arm in offered}
        rivals = {
            arm: np.prod([grid**0] + [below[o] for o in offered if o != arm], 0) for arm in offered
        }
        best = np.array([integrate.trapezoid(rivals[arm], below[arm]) for arm in offered])
        floor = (len(self.rewards) + len(self.other) + 1) ** -0.7 / len(offered)
        excess = np.maximum(best - floor, 0)
        probs = floor + (1 - floor * len(offered)) * excess / (excess.sum() or 1)
        return dict(zip(offered, probs, strict=True))

    @rule(n=st.integers(1, 4), data=st.data())
    def choose(self, n, data):
        offered = data.draw(
            st.none() | st.lists(st.sampled_from(self.active), min_size=1, unique=True)
        )
        visits, same = self.both("choose", n, available=offered)
        assert visits.equals(same)
        expected = self.probabilities(offered or self.active)
        for id, arm, propensity in visits.itertuples(index=False):
            assert id not in self.chosen
            assert propensity == pytest.approx(expected[arm], abs=0.01)
            self.chosen[id] = arm

    @precondition(lambda self: self.waiting)
    @rule(data=st.data())
    def observe(self, data):
        given = data.draw(st.dictionaries(st.sampled_from(self.waiting), BITS, max_size=4))
        self.both("observe", list(given), list(given.values()))
        self.rewards |= given

    @precondition(lambda self: self.waiting)
    @rule(data=st.data(), reward=st.sampled_from([2, np.nan, "yes"]))
    def fail(self, data, reward):
        good, bad = (
            self.waiting[0],
            data.draw(st.sampled_from([*self.rewards, 999, self.waiting[0]])),
        )
        for ids, rewards in ([good, bad], [1, 1]), ([good], [reward]):
            with pytest.raises(ValueError, match="row"):
                self.live.observe(ids, rewards)

    @rule(before=st.integers(0, 12))
    def close_pending(self, before):
        closed = [id for id in self.waiting if id < before]
        assert self.both("close_pending", before=before) == [len(closed)] * 2
        self.rewards |= dict.fromkeys(closed, 0)

    @rule(data=st.data(), rewards=st.lists(BITS, max_size=4), as_totals=st.booleans())
    def update(self, data, rewards, as_totals):
        arm = data.draw(st.sampled_from(self.arms))
        totals = {"trials": len(rewards), "successes": sum(rewards)}
        self.both("update", arm, **totals if as_totals else {"rewards": rewards})
        self.other += [(arm, reward) for reward in rewards]

    @rule(arm=st.sampled_from("abc"), alpha=st.sampled_from([None, 3]))
    def add_arm(self, arm, alpha):
        if arm in self.active:
            with pytest.raises(ValueError, match="already"):
                self.live.add_arm(arm)
        elif arm in self.retired:
            self.both("add_arm", arm)
            self.retired.remove(arm)
        else:
            self.both("add_arm", arm, prior=alpha and {"alpha": alpha})
            self.arms.append(arm)
            self.added_priors = {arm: alpha} if alpha else {}

    @precondition(lambda self: len(self.active) > 1)
    @rule(data=st.data())
    def remove_arm(self, data):
        arm = data.draw(st.sampled_from(self.active))
        self.both("remove_arm", arm)
        self.retired.add(arm)

    @rule(strength=st.integers(1, 3))
    def refit(self, strength):
        self.strength, self.added_priors = strength, {}
        self.both("refit", self.policy())

    @rule()
    def reopen(self):
        self.live = self.opened()

    @rule()
    def look(self):
        summary, shapes = self.live.summary(), self.shapes()
        np.testing.assert_allclose(summary["mean"], [a / (a + b) for a, b in shapes.values()])
        assert summary.pending.sum() == len(self.waiting)
        assert summary.prob_best[self.active].sum() == pytest.approx(1)
        self.live.recommend()

    @invariant()
    def the_log_is_whole(self):
        log = self.live.log(history=False).set_index("id")
        assert log.arm.to_dict() == self.chosen
        assert log.reward.dropna().to_dict() == self.rewards
        assert self.live.arms == self.active


@pytest.mark.extended
class TestMachine(Machine.TestCase):
    settings = settings(max_examples=12, stateful_step_count=25)


@pytest.mark.slow
class TestMachineAtLength(Machine.TestCase):
    settings = settings(max_examples=200, stateful_step_count=40)
