"""Turn a method's weights into an architecture, asking `feasible` about as few as possible."""

from collections.abc import Callable, Collection

import numpy as np

from bayesbandit.spaces import Product

Options = tuple[int, ...]

_MOST_RANKED = 2**18
_PATIENCE, _MOST_DRAWS = 300, 20_000


class Exhausted(ValueError):
    """No feasible architecture is left to try."""


class Proposer:
    """Finds the best open architecture, and remembers which are feasible."""

    def __init__(self, space: Product) -> None:
        self.space = space
        self._feasible: dict[Options, bool] = {}

    def best(
        self, weights: np.ndarray, tried: Collection[Options], rng: np.random.Generator
    ) -> Options:
        """The feasible architecture with the largest total that is not `tried`.

        It is exact where the space is small enough to rank, and otherwise a local optimum.
        """
        space = self.space

        def is_open(options: Options) -> bool:
            if options not in tried and options not in self._feasible:
                self._feasible[options] = space.is_feasible(options)
            return options not in tried and self._feasible[options]

        if space.size <= _MOST_RANKED:
            totals, order = space.totals(weights), rng.permutation(space.size)
            for row in order[np.argsort(-totals[order], kind="stable")]:
                if is_open(options := tuple(map(int, np.unravel_index(row, space.sizes)))):
                    return options
            if any(self._feasible.values()) or space.choices.feasible is None:
                raise Exhausted("Every feasible architecture has been tried.")
            raise ValueError("No architecture is feasible. Loosen the constraint.")

        # Draws go from nearly greedy to uniform, until one is open. Single changes then improve it.
        slot = np.repeat(np.arange(space.slots), space.sizes)
        for draw in range(_MOST_DRAWS):
            noise = (np.ptp(weights) or 1) * (0.01 * 1.05 ** min(draw, 200) if draw else 1e-9)
            ranked = np.lexsort((-(weights + noise * rng.gumbel(size=slot.size)), slot))
            if is_open(options := tuple((ranked[space.starts] - space.starts).tolist())):
                break
            if draw == _PATIENCE and (options := self._neighbour(weights, tried, is_open)):
                break
        else:
            raise (Exhausted if tried else ValueError)(
                f"No new, feasible architecture was found in {_MOST_DRAWS:,} draws. Loosen the "
                "constraint, or drop the options that it rules out."
            )
        gains = weights - weights[space.starts + options][slot]
        for arm in np.argsort(-gains, kind="stable")[: np.count_nonzero(gains > 0)]:
            where, first = slot[arm], space.starts[slot[arm]]
            changed = (*options[:where], int(arm - first), *options[where + 1 :])
            if weights[arm] > weights[first + options[where]] and is_open(changed):
                options = changed
        return options

    def _neighbour(
        self, weights: np.ndarray, tried: Collection[Options], is_open: Callable[[Options], bool]
    ) -> Options:
        """An open architecture that is one change from a good one already tried, or else ()."""
        space = self.space
        for near in sorted(tried, key=lambda near: (-weights[space.starts + near].sum(), near)):
            for where, size in enumerate(space.sizes):
                for option in range(size):
                    if is_open(changed := (*near[:where], option, *near[where + 1 :])):
                        return changed
        return ()
