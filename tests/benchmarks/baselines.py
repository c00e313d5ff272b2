"""What an expert would write by hand instead of using bayesbandit.

The Numba loops return mean pseudo-regret and run on one thread.
"""

import numba
import numpy as np


@numba.njit(fastmath=True)
def beta_thompson(means, rounds, replicates, rng):
    regret, best = 0.0, means.max()
    for _ in range(replicates):
        wins, losses = np.ones(means.size), np.ones(means.size)
        for _ in range(rounds):
            top, arm = -1.0, 0
            for k in range(means.size):
                draw = rng.beta(wins[k], losses[k])
                if draw > top:
                    top, arm = draw, k
            if rng.random() < means[arm]:
                wins[arm] += 1
            else:
                losses[arm] += 1
            regret += best - means[arm]
    return regret / replicates


@numba.njit(fastmath=True)
def gaussian_thompson(means, rounds, replicates, rng):
    """N(0, 1) prior, unit noise."""
    regret, best = 0.0, means.max()
    for _ in range(replicates):
        total, precision = np.zeros(means.size), np.ones(means.size)
        centre, spread = np.zeros(means.size), np.ones(means.size)
        for _ in range(rounds):
            top, arm = -1e30, 0
            for k in range(means.size):
                draw = centre[k] + spread[k] * rng.standard_normal()
                if draw > top:
                    top, arm = draw, k
            total[arm] += means[arm] + rng.standard_normal()
            precision[arm] += 1
            centre[arm], spread[arm] = total[arm] / precision[arm], precision[arm] ** -0.5
            regret += best - means[arm]
    return regret / replicates


@numba.njit(fastmath=True)
def ucb1(means, rounds, replicates, rng):
    """Bernoulli rewards."""
    regret, best = 0.0, means.max()
    for _ in range(replicates):
        total, count = np.zeros(means.size), np.zeros(means.size)
        centre, spread = np.zeros(means.size), np.zeros(means.size)
        for t in range(rounds):
            arm = t
            if t >= means.size:
                top, width = -1.0, np.sqrt(2 * np.log(t))
                for k in range(means.size):
                    index = centre[k] + width * spread[k]
                    if index > top:
                        top, arm = index, k
            total[arm] += rng.random() < means[arm]
            count[arm] += 1
            centre[arm], spread[arm] = total[arm] / count[arm], count[arm] ** -0.5
            regret += best - means[arm]
    return regret / replicates


@numba.njit(fastmath=True)
def linear_thompson(arms, dim, rounds, replicates, rng):
    """Shared N(0, I) weights, fresh N(0, I/dim) features per arm and round, unit noise."""
    regret = 0.0
    for _ in range(replicates):
        truth, factor, moment = rng.standard_normal(dim), np.eye(dim), np.zeros(dim)
        draw, features = np.empty(dim), np.empty((arms, dim))
        for _ in range(rounds):
            for i in range(dim):  # precision = factor @ factor.T
                value = moment[i]
                for j in range(i):
                    value -= factor[i, j] * draw[j]
                draw[i] = value / factor[i, i]
            for i in range(dim - 1, -1, -1):
                value = draw[i] + rng.standard_normal()
                for j in range(i + 1, dim):
                    value -= factor[j, i] * draw[j]
                draw[i] = value / factor[i, i]
            top, best, arm, earned = -1e30, -1e30, 0, 0.0
            for k in range(arms):
                score = mean = 0.0
                for i in range(dim):
                    features[k, i] = rng.standard_normal() / np.sqrt(dim)
                    score += features[k, i] * draw[i]
                    mean += features[k, i] * truth[i]
                best = max(best, mean)
                if score > top:
                    top, arm, earned = score, k, mean
            regret += best - earned
            reward, x = earned + rng.standard_normal(), features[arm]
            for i in range(dim):
                moment[i] += reward * x[i]
            for i in range(dim):  # rank-one Cholesky update
                root = np.sqrt(factor[i, i] ** 2 + x[i] ** 2)
                c, s = root / factor[i, i], x[i] / factor[i, i]
                factor[i, i] = root
                for j in range(i + 1, dim):
                    factor[j, i] = (factor[j, i] + s * x[j]) / c
                    x[j] = c * x[j] - s * factor[j, i]
    return regret / replicates
