"""`simulate`: check a study, run it, and label its results."""

import dataclasses
import math
import warnings
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

from bayesbandit.backend import lanes
from bayesbandit.core import Environment, Policy, Problem, as_environment, total_cost
from bayesbandit.data import checks
from bayesbandit.designs.stopping import StopRule
from bayesbandit.inference import FitWarning
from bayesbandit.models import Model
from bayesbandit.policies.learning import models_of
from bayesbandit.simulation import pilot, runner, sizing, watching
from bayesbandit.simulation.devices import Devices, gathered, share, together
from bayesbandit.simulation.precision import needs_float64
from bayesbandit.simulation.result import Result
from bayesbandit.storage import checkpoints, identity
from bayesbandit.tracing import ModelError

MOST_ROUNDS = MOST_REPLICATES = 10**9
_REFIT_CELLS = 2**22  # room for one replicate's draws on a chunk of its rows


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
    devices: Any = None,
    checkpoint: Any = None,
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
    devices
        The JAX devices to use. The default is all of this process's. Under `jax.distributed`,
        processes share the replicates, and each gets the whole result.
    checkpoint
        A folder to save progress in. The same call then resumes, with the same results.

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
    workers = None if workers is None else checks.count("workers", workers, most=4096)
    if precision not in ("auto", "float64"):
        raise ValueError(f"precision must be 'auto' or 'float64', but it is {precision!r}.")
    named, environment = _named(policies), as_environment(environment)
    if is_first_release := checkpoints.is_from_first_release(checkpoint):
        named = {name: identity.as_first_read(policy) for name, policy in named.items()}
        environment = identity.as_first_read(environment)
    problem = dataclasses.replace(environment.problem(), horizon=rounds, batch=batch)
    marks = _marks(record, rounds, batch)
    _check_memory(problem, len(named), replicates, marks.size, batch, log)
    rule = None if stop is None else watching.fitted_rule(stop, problem)

    with lanes.settings():
        world = environment.prepare(replicates, rounds).as_arrays()
        prepared = {name: _prepared(name, policy, problem) for name, policy in named.items()}
    checks.memory(
        "The environment's buffers", 24.0 * total_cost(world).stored, "Lower rounds or the delay."
    )
    if not is_first_release:
        pilot.check_scales(named.values(), environment, world, problem, replicates)
    own = share(replicates)
    study = runner.Study(
        world, problem.space.as_arrays(), seed, rounds, own, marks, Devices(devices, len(own))
    )
    with jax.default_device(study.devices.first):
        workers = workers or sizing.count_workers(study.devices.count)
    settings: dict[str, Any] = {"seed": seed, "rounds": rounds, "replicates": replicates}
    settings |= {"batch": batch, "record": marks, "log": bool(log)}
    settings |= {"the policies' names": repr([*named]), "stop": stop, "environment": environment}
    settings |= {f"policies[{name!r}]": policy for name, policy in named.items()}

    def played(precision: str, folder: Any) -> list[runner.Run]:
        with jax.default_device(study.devices.first):
            runs = _runs(prepared, rule, study, problem, workers, bool(log), precision)
        about = settings | {"float64": runs[0].plan.float64}
        try:
            with together(lambda: int(identity.digest(repr(identity.identity(about, []))), 16)):
                if folder is not None:
                    _resume(runs, folder, identity.identity(about, _bindings(named, problem)))
                runner.play(runs, workers, progress)
        except (ModelError, runner.SimulationError):
            if runs[0].plan.float64 or jax.process_count() > 1:
                raise
        else:
            return runs
        # A number that is not finite may only have left float32's range.
        return played("float64", folder and Path(folder, "float64"))

    runs = played(precision, checkpoint)
    outputs = {
        run.name: {
            name: gathered(run.outputs.pop(name), replicates) for name in sorted(run.outputs)
        }
        for run in runs
    }
    _warn_of_poor_fits(outputs)
    return Result(outputs, problem, marks, environment, rule, runs[0].plan)


def _runs(
    policies: dict[Hashable, Policy],
    rule: StopRule | None,
    study: runner.Study,
    problem: Problem,
    workers: int,
    log: bool,
    precision: str,
) -> list[runner.Run]:
    costs = {name: total_cost(policy, problem.space) for name, policy in policies.items()}
    numbers = study.environment, list(policies.values())
    float64 = (
        precision == "float64"
        or jax.enable_x64.value
        or any(cost.needs_float64 for cost in costs.values())
        or needs_float64(
            problem, study.rounds, numbers, any(cost.is_iterative for cost in costs.values())
        )
    )
    runs = []
    for number, (name, policy) in enumerate(policies.items()):
        state = max(np.size(leaf) for leaf in jax.tree.leaves((policy, 0)))
        work = max(math.prod(problem.x_shape or ()), costs[name].work)
        width, stored = problem.arms * work, total_cost(study.environment).stored
        if is_iterative := costs[name].is_iterative:
            stored += _REFIT_CELLS + 16 * state
        else:
            width = max(width, state)
        shape = sizing.Shape(
            len(study.replicates), problem.batch, problem.arms, width, stored, is_iterative
        )
        plan = sizing.make_plan(shape, workers * study.devices.count, log, float64)
        watches = None if rule is None else watching.watches(rule, policy, problem)
        runs.append(runner.Run(number, name, policy, watches, study, plan))
    return runs


def _bindings(policies: dict[Hashable, Policy], problem: Problem) -> list[Any]:
    # A player's model sees none of the environment's features.
    seen = problem.with_schema(None) if problem.players else problem
    return [model.binding(seen) for policy in policies.values() for model in models_of(policy)]


def _resume(runs: list[runner.Run], folder: Any, settings: dict[str, Any]) -> None:
    programs = {f"policy {run.name!r} or its environment": run.program() for run in runs}
    checkpoint = checkpoints.Checkpoint(folder, settings, programs)
    for run in runs:
        run.resume(checkpoint)
    if checkpoint.has_old_rule and any(run.blocks() for run in runs):
        finished = min(run.finished_replicates for run in runs)
        load = (
            f"Its first {finished:,} replicates load with replicates={finished}. "
            if finished
            else ""
        )
        raise ValueError(
            f"{checkpoint.folder} holds an unfinished study with the stopping rule of 0.1.0, whose "
            f"results must not be mixed with this one's. {load}To play it again, give a new folder."
        )


def _warn_of_poor_fits(outputs: dict[Hashable, dict[str, np.ndarray]]) -> None:
    for name, found in outputs.items():
        poor = found.get("diagnostics/poor_fits", np.zeros(1))
        if poor.any():
            refits = found["diagnostics/refits"].sum()
            warnings.warn(
                f"Policy {name!r} had poor fits in {np.count_nonzero(poor):,} of {poor.size:,} "
                f"replicates ({poor.sum():,.0f} of {refits:,.0f} refits). "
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
        return even if batch == 1 else np.unique(np.minimum(-(-even // batch) * batch, rounds))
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
