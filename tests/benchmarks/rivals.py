"""One replicate in other libraries. Each `(study, arms, rounds)` gives a job, or None if it lacks
that policy. Rewards are drawn beforehand, so only the library is timed.
"""

import numpy as np

DIM = 10


def means_of(arms):
    return np.linspace(0.1, 0.9, arms)


def _rewards(study, arms, rounds):
    rng, means = np.random.default_rng(0), means_of(arms).tolist()
    if study in ("Beta Thompson", "UCB1"):
        coins = rng.random(rounds).tolist()
        return lambda t, arm: int(coins[t] < means[arm])
    noise = rng.normal(size=rounds).tolist()
    return lambda t, arm: means[arm] + noise[t]


def pymab(study, arms, rounds):
    import pymab
    from pymab import policies

    if study == "linear Thompson":
        policy = policies.LinearThompsonSamplingPolicy(n_arms=arms, n_features=DIM)
        weights = np.tile(np.random.default_rng(0).normal(size=DIM), (arms, 1))
        features = pymab.GaussianContextProvider(arms, DIM, std=DIM**-0.5)
        world = pymab.LinearContextualEnvironment(weights, features)
    else:
        kind, reward = {
            "Beta Thompson": (policies.BernoulliThompsonSamplingPolicy, pymab.BernoulliReward),
            "UCB1": (policies.UCBPolicy, pymab.BernoulliReward),
            "Gaussian Thompson": (policies.GaussianThompsonSamplingPolicy, pymab.GaussianReward),
        }[study]
        policy, world = kind(n_arms=arms), pymab.BanditEnvironment(means_of(arms), reward())
    config = pymab.ExperimentConfig(horizon=rounds, n_replicates=1, seed=0)
    return pymab.Experiment(environment=world, policies={study: policy}, config=config).run


def river(study, arms, rounds):
    from river import bandit, proba

    policies = {
        "Beta Thompson": lambda: bandit.ThompsonSampling(proba.Beta(), seed=0),
        "Gaussian Thompson": lambda: bandit.ThompsonSampling(proba.Gaussian(), burn_in=2, seed=0),
        "UCB1": lambda: bandit.UCB(delta=1, seed=0),
    }
    reward, labels = _rewards(study, arms, rounds), list(range(arms))

    def job():
        policy = policies[study]()
        for t in range(rounds):
            arm = policy.pull(labels)
            policy.update(arm, reward(t, arm))

    return job if study in policies else None


def mabwiser(study, arms, rounds):
    from mabwiser.mab import MAB, LearningPolicy

    policies = {
        "Beta Thompson": LearningPolicy.ThompsonSampling(),
        "UCB1": LearningPolicy.UCB1(),
        "linear Thompson": LearningPolicy.LinTS(),
    }
    reward, x = (
        _rewards(study, arms, rounds),
        np.random.default_rng(0).normal(size=(rounds, 1, DIM)),
    )
    contexts = [[row] if study == "linear Thompson" else [] for row in x]

    def job():
        agent = MAB(list(range(arms)), policies[study])
        agent.fit([0], [reward(0, 0)], *contexts[0])
        for t in range(rounds):
            arm = agent.predict(*contexts[t])
            agent.partial_fit([arm], [reward(t, arm)], *contexts[t])

    return job if study in policies else None


def bayesianbandits(study, arms, rounds):
    import bayesianbandits as lib

    def arm_for(label):
        if study == "Beta Thompson":
            learner = lib.DirichletClassifier({0: 1, 1: 1})
            return lib.Arm(label, reward_function=lambda p: p[..., 1], learner=learner)
        return lib.Arm(label, learner=lib.NormalRegressor(alpha=1, beta=1))

    reward, x = (
        _rewards(study, arms, rounds),
        np.random.default_rng(0).normal(size=(rounds, 1, DIM)),
    )
    kind = lib.ContextualAgent if study == "linear Thompson" else lib.Agent
    contexts = [[row] if study == "linear Thompson" else [] for row in x]

    def job():
        agent = kind([*map(arm_for, range(arms))], lib.ThompsonSampling(), random_seed=0)
        for t in range(rounds):
            (arm,) = agent.pull(*contexts[t])
            agent.update(*contexts[t], np.array([reward(t, arm)]))

    return None if study == "UCB1" else job


LIBRARIES = [pymab, river, mabwiser, bayesianbandits]
