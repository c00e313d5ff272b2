import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bayesbandit.spaces import TopK
from tests.helpers import KEY, assert_frequencies, many


@given(st.lists(st.integers(-3, 3), min_size=5, max_size=5), st.integers(1, 5))
def test_top_k_equals_brute_force(scores, m):
    arms = TopK(m).prepare(5).best(KEY, jnp.array(scores, float)).tolist()
    assert len(set(arms)) == m
    assert sum(scores[arm] for arm in arms) == max(map(sum, itertools.combinations(scores, m)))


def test_random_actions_are_uniform_over_sets():
    first, second = np.sort(many(TopK(2).prepare(4).random, 60_000)).T
    assert_frequencies(first * 4 + second, np.triu(np.ones((4, 4)), 1).ravel() / 6)


@pytest.mark.parametrize("m", [1, 2])
def test_nan_gives_no_arm(m):
    assert -1 in TopK(m).prepare(3).best(KEY, jnp.array([1, np.nan, 2]))


def test_too_few_arms():
    with pytest.raises(ValueError, match="at most the number of arms, 2"):
        TopK(3).prepare(2)
