"""Plain NumPy and SciPy loops for the structured problems. Each plays one replicate."""

import collections

import numpy as np
from scipy import optimize, special, stats


def top_three(means, rounds, rng):
    wins, losses, regret = np.ones(means.size), np.ones(means.size), 0.0
    best = np.sort(means)[-3:].sum()
    for _ in range(rounds):
        arms = rng.beta(wins, losses).argpartition(-3)[-3:]
        rewards = rng.random(3) < means[arms]
        wins[arms] += rewards
        losses[arms] += ~rewards
        regret += best - means[arms].sum()
    return regret


def bipartite(means, rounds, rng):
    wins, losses, regret = np.ones(means.shape), np.ones(means.shape), 0.0
    best = means[optimize.linear_sum_assignment(means, maximize=True)].sum()
    for _ in range(rounds):
        arms = optimize.linear_sum_assignment(rng.beta(wins, losses), maximize=True)
        rewards = rng.random(len(means)) < means[arms]
        wins[arms] += rewards
        losses[arms] += ~rewards
        regret += best - means[arms].sum()
    return regret


def rank_one(qualities, rounds, rng):
    size, ranked = qualities.size, np.sort(qualities)
    first, second = np.triu_indices(size, 1)
    wins, losses = np.zeros((2, size, size), int)
    u, best, regret = rng.random(size), ranked[::2] @ ranked[1::2], 0.0
    for _ in range(rounds):
        low, high = np.sort(u.argsort().reshape(-1, 2)).T
        means = qualities[low] * qualities[high]
        rewards = rng.random(size // 2) < means
        wins[low, high] += rewards
        losses[low, high] += ~rewards
        regret += best - means.sum()
        failures, coins = losses[first, second], np.zeros((size, size))
        ours = rng.binomial(failures, u[first] * (1 - u[second]) / (1 - u[first] * u[second]))
        coins[first, second], coins[second, first] = ours, rng.binomial(failures - ours, u[second])
        u = rng.beta(1 + (wins + wins.T + coins).sum(1), 1 + (losses + losses.T - coins).sum(1))
    return regret


def selfish_players(means, rounds, rng):
    wins, losses = np.ones((2, 3, means.size))
    players, best, regret = np.arange(3), np.sort(means)[-3:].sum(), 0.0
    for _ in range(rounds):
        arms = rng.beta(wins, losses).argmax(axis=1)
        earned = means[arms] * (np.bincount(arms)[arms] == 1)
        rewards = rng.random(3) < earned
        wins[players, arms] += rewards
        losses[players, arms] += ~rewards
        regret += best - earned.sum()
    return regret


def selfish_queues(arrivals, service, rounds, rng):
    """EXP3.P.1 in each queue. It gives the mean backlog."""
    count, size = arrivals.size, service.size
    queues, log_weights = [collections.deque() for _ in arrivals], np.zeros((count, size))
    epoch, plays = np.full((count, 1), 2.0), np.zeros((count, 1))
    for round in range(rounds):
        fresh, picks, lots, luck = rng.random((4, count))
        gamma = np.minimum(0.6, 2 * np.sqrt(0.6 * size * np.log(size) / 2**epoch))
        weights = np.exp(log_weights - log_weights.max(axis=1, keepdims=True))
        probs = (1 - gamma) * weights / weights.sum(axis=1, keepdims=True) + gamma / size
        arms, offers = (probs.cumsum(axis=1)[:, :-1] < picks[:, None]).sum(axis=1), {}
        for number, queue in enumerate(queues):
            if fresh[number] < arrivals[number]:
                queue.append(round)
            if queue:
                offer = queue[0] + lots[number], number
                offers[arms[number]] = min(offers.get(arms[number], offer), offer)
        sent, gains = np.array([[bool(queue)] for queue in queues]), np.zeros((count, size))
        for server, (_, number) in offers.items():
            if luck[number] < service[server]:
                gains[number, server] = 1
                queues[number].popleft()
        plan = size * 2**epoch
        bonus = 2 * np.sqrt(np.log(plan * (epoch + 1) * (epoch + 2) / 0.05) / plan)
        log_weights += sent * gamma / (3 * size) * (gains + bonus) / probs
        plays += sent
        if (ended := plays[:, 0] >= 2 ** epoch[:, 0]).any():
            log_weights[ended], plays[ended], epoch[ended] = 0, 0, epoch[ended] + 1
    return np.mean([len(queue) for queue in queues])


def additive_search(scores, rounds, rng):
    """On 8 slots of 3 options. It gives the shortfall."""
    options = np.stack(np.unravel_index(np.arange(3**8), [3] * 8), axis=1)
    features = np.c_[np.eye(3)[options].reshape(-1, 24), np.ones(3**8)]
    precision, rows, seen = np.diag([8.0] * 24 + [1]), [], []
    for round in range(rounds):
        totals = rng.random(3**8) if round < 5 else None
        if totals is None:
            root = np.linalg.cholesky(precision)
            pull = features[rows].T @ special.ndtri((stats.rankdata(seen) - 0.5) / round) / 0.25
            totals = features @ np.linalg.solve(precision, pull + root @ rng.normal(size=25))
        totals[rows] = -np.inf
        rows.append(totals.argmax())
        seen.append(scores[rows[-1], rng.integers(scores.shape[1])])
        precision += np.outer(features[rows[-1]], features[rows[-1]]) / 0.25
    return scores.mean(axis=1).max() - scores[rows].mean(axis=1).max()
