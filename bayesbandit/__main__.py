"""`python -m bayesbandit`: run a small study, print its table and save its plot."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

import bayesbandit as bb


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m bayesbandit", description="Compare four policies on Bernoulli arms."
    )
    parser.add_argument("--means", type=float, nargs="+", default=[0.7, 0.6, 0.5])
    parser.add_argument("--rounds", type=int, default=2000)
    parser.add_argument("--replicates", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("regret.png"), help="the file to write")
    options = parser.parse_args(arguments)
    policies = {
        "Thompson": bb.Thompson(bb.models.BetaBernoulli()),
        "KL-UCB": bb.KLUCB(),
        "UCB1": bb.UCB(),
        "Epsilon-greedy 0.1": bb.EpsilonGreedy(0.1),
    }
    try:
        result = bb.simulate(
            policies,
            bb.envs.Bernoulli(options.means),
            rounds=options.rounds,
            replicates=options.replicates,
            seed=options.seed,
        )
        print(f"Bernoulli arms with means {options.means}\n{result}")
        figure = Figure(figsize=(7.5, 4.2), layout="constrained")
        result.plot(lai_robbins=True, ax=figure.subplots())
        figure.savefig(options.plot, dpi=150)
    except (ValueError, MemoryError, OSError) as error:
        parser.error(str(error))
    print(f"Saved the plot to {options.plot}")


if __name__ == "__main__":
    main()
