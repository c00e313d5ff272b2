"""`simulate`: check a study, run it, and label its results."""

import dataclasses
import math
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np

from bayesbandit import checks
from bayesbandit.analysis.anytime import StopRule, watched
from bayesbandit.core import Belief, Environment, Policy, Problem
from bayesbandit.inference import FitWarning
from bayesbandit.models import Model
from bayesbandit.simulation import runner
from bayesbandit.simulation.precision import needs_float64
from bayesbandit.simulation.result import Result

MOST_ROUNDS = MOST_REPLICATES = 10**9


def simulate(
    policies: Policy | Mapping[Any, Policy],
    environment: Environment | Model,
    *,
    rounds: int,
    replicates: int,
    batch: int = 1,
    seed: int,
    record: int | Sequence[int] = 100,
    log: bool = False,
    stop: StopRule | None = None,
    precision: Literal["auto", "float64"] = "auto",
    progress: bool | None = None,
    workers: int | None = None,
) -> Result:
    """Play policies against an environment, all on the same random numbers.

    Parameters
    ----------
    policies
        One policy, or a dict of them by name.
    environment
        An environment, or a model, whose latents are then drawn anew for each replicate.
    rounds, replicates
        The length of a run, and the number of independent runs.
    batch
        The number of rounds between updates.
    seed
        Draws depend only on the seed, the replicate and the round.
    record
        How many evenly spaced rounds to record, or a list of rounds. The last is always recorded.
    log
        Keep every row, for `Result.log`. Memory then grows with rounds x replicates.
    stop
        A stopping rule to check after every batch, for `Result.stopping`. Play goes on regardless.
    precision
        "auto" uses float32 where that is accurate, unless JAX is in 64-bit mode.
    progress
        Whether to show a progress bar. The default shows one on runs of over 3 seconds.
    workers
        The number of threads. The default is one for each core.

    Examples
    --------
    >>> import bayesbandit as bb
    >>> result = bb.simulate(bb.Uniform(), bb.envs.Bernoulli([0.6, 0.5]), rounds=1000,
    ...                      replicates=200, seed=0)
    >>> round(result.summary().regret.item())
    50
    """
    rounds = checks.count("rounds", rounds, most=MOST_ROUNDS)
    replicates = checks.count("replicates", replicates, most=MOST_REPLICATES)
    batch = min(checks.count("batch", batch), rounds)
    seed = checks.count("seed", seed, least=0)
    workers = (
        runner.count_workers() if workers is None else checks.count("workers", workers, most=4096)
    )
    if precision not in ("auto", "float64"):
        raise ValueError(f"precision must be 'auto' or 'float64', but it is {precision!r}.")
    named, environment = _named(policies), _as_environment(environment)
    problem = dataclasses.replace(environment.problem(), horizon=rounds)
    marks = _marks(record, rounds, batch)
    _check_memory(problem, len(named), replicates, marks.size, batch, log)

    with jax.enable_x64(True):
        world = environment.prepare(replicates, rounds).as_arrays()
        prepared = {
            name: _prepared(name, watched(policy, stop), problem) for name, policy in named.items()
        }
    checks.memory("The environment's buffers", 24.0 * world.stored, "Lower rounds or the delay.")
    parts = {name: [*policy.parts(), *problem.space.parts()] for name, policy in prepared.items()}
    iterative = {
        name: any(isinstance(p, Belief) and p.iterative for p in parts[name]) for name in named
    }
    float64 = (
        precision == "float64"
        or jax.enable_x64.value
        or any(part.needs_float64 for name in named for part in parts[name])
        or needs_float64(problem, rounds, (world, list(prepared.values())), any(iterative.values()))
    )
    study = runner.Study(world, problem.space.as_arrays(), seed, rounds, replicates, marks)
    runs = []
    for name, policy in prepared.items():
        state = max(np.size(leaf) for leaf in jax.tree.leaves((policy, 0)))
        width = max(
            problem.arms * math.prod(problem.x_shape or ()),
            problem.arms * max(part.work for part in parts[name]),
            0 if iterative[name] else state,
        )
        shape = runner.Shape(width, replicates, batch, iterative[name], world.stored)
        runs.append(
            runner.Run(name, policy, study, runner.make_plan(shape, workers, bool(log), float64))
        )
    runner.play(runs, workers, progress)
    result = Result(runs, problem, marks, environment, stop)
    _warn_of_poor_fits(runs)
    return result


def _warn_of_poor_fits(runs: list[runner.Run]) -> None:
    for run in runs:
        poor = run.diagnostics.get("poor_fits", np.zeros(1))
        if poor.any():
            warnings.warn(
                f"Policy {run.name!r} had poor fits in {np.count_nonzero(poor):,} of {poor.size:,} "
                f"replicates ({poor.sum():,.0f} of {run.diagnostics['refits'].sum():,.0f} refits). "
                "result.diagnostics has the counts. Try more draws, or another engine.",
                FitWarning,
                stacklevel=3,
            )


def _named(policies: Any) -> dict[Hashable, Policy]:
    named = dict(policies) if isinstance(policies, Mapping) else {type(policies).__name__: policies}
    if not named:
        raise ValueError("policies is empty. Give one policy, or a dict of them by name.")
    for name, policy in named.items():
        if not isinstance(policy, Policy):
            entry = f"policies[{name!r}]" if isinstance(policies, Mapping) else "policies"
            raise TypeError(
                f"{entry} must be a policy such as UCB() or Thompson(model), or a dict of them by "
                f"name, but it is {checks.brief(policy)}."
            )
    return named


def _as_environment(environment: Any) -> Environment:
    if isinstance(environment, Model):
        return environment.environment()
    if not isinstance(environment, Environment):
        raise TypeError(
            "environment must be a Model or an environment such as envs.Bernoulli([0.1, 0.2]), but "
            f"it is {checks.brief(environment)}."
        )
    return environment


def _prepared(name: Hashable, policy: Policy, problem: Problem) -> Policy:
    try:
        prepared = policy.prepare(problem)
    except Exception as error:
        error.add_note(f"This concerns policy {name!r}.")
        raise
    if not isinstance(prepared, Policy):
        raise TypeError(
            f"{type(policy).__name__}.prepare must return the policy, as self.replace(...) does."
        )
    return prepared.as_arrays()


def _marks(record: Any, rounds: int, batch: int) -> np.ndarray:
    """The rounds at which to record. Each ends a batch."""
    if np.ndim(record) == 0:
        points = min(checks.count("record", record), -(-rounds // batch))
        checks.memory(f"Recording {points:,} rounds", 32.0 * points, "Lower record.")
        even = np.arange(1, points + 1) * rounds // points
        return np.unique(np.minimum(-(-even // batch) * batch, rounds))
    marks = checks.array("record", record, least=1, most=rounds).ravel()
    stray = marks[(marks % batch != 0) & (marks != rounds)]
    if stray.size:
        raise ValueError(f"record must list multiples of batch={batch}, but it has {stray[0]:g}.")
    return np.unique(np.append(marks, rounds)).astype(np.int64)


def _check_memory(
    problem: Problem, policies: int, replicates: int, marks: int, batch: int, log: bool
) -> None:
    assert problem.horizon is not None
    row = 8.0 * problem.space.slots * (2 + problem.arms + math.prod(problem.x_shape or ()))
    checks.memory(
        f"A batch of {batch:,} rounds on {problem.arms:,} arms", batch * row, "Lower batch."
    )
    runs = policies * replicates
    checks.memory(
        f"The results of {runs:,} runs",
        16.0 * runs * (2 * marks + problem.arms),
        "Lower replicates or record.",
    )
    if log:
        checks.memory(
            f"The log of {runs:,} runs of {problem.horizon:,} rounds",
            runs * problem.horizon * row,
            "Pass log=False, or lower replicates: a replicate is the same however many there are.",
        )
