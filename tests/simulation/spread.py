"""One process of a study. Its arguments are a folder, its devices, and any port and number."""

import functools
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import bayesbandit as bb

BETA = bb.models.BetaBernoulli(arms=3)


def study(policies=None, environment=BETA, **options):
    options = {"rounds": 40, "replicates": 7, "seed": 0} | options
    return bb.simulate(policies or bb.Thompson(BETA), environment, **options)


def studies(**options):
    means = np.random.default_rng(0).random((70, 3))
    seven = study(log=True, batch=3, **options)
    results = {
        "seven": seven,
        "own means": study(bb.UCB(), bb.envs.Gaussian(1e6 + means), replicates=70),
        "one": study(bb.Uniform(), replicates=1),
    }
    found = {f"{name} regret": result.regret.values for name, result in results.items()}
    found |= {f"{name} pulls": result.pulls.values for name, result in results.items()}
    return found | {"log": seven.log(replicate=6).to_numpy(float)}


def join(port, number):
    """Everything listens on the loopback address only, which JAX does not do by default."""
    from jax._src.lib import _jax

    collectives = _jax.make_gloo_tcp_collectives
    _jax.make_gloo_tcp_collectives = functools.partial(collectives, hostname="127.0.0.1")
    jax.config.update("jax_enable_preemption_service", False)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, number, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )


def check_that_no_process_is_left_waiting(number):
    class Failing(bb.Environment):
        replicate: int = 0

        def problem(self):
            return BETA.environment().problem()

        def reset(self, key, replicate):
            return self.replace(replicate=replicate)

        def step(self, key, context, decision):
            rows = bb.Rows.answering(context, decision, jax.numpy.ones(1) / (self.replicate < 6))
            return self, rows, {"regret": 0.0}

    with pytest.raises(*[(RuntimeError,), (bb.SimulationError,)][number], match=r"(ss 1|te 6)"):
        study(bb.Uniform(), Failing())
    with pytest.raises(ValueError, match="ran another study"):
        study(bb.Uniform(), replicates=1, seed=number)


if __name__ == "__main__":
    folder, (devices, *network) = Path(sys.argv[1]), map(int, sys.argv[2:])
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    if network:
        join(*network)
        check_that_no_process_is_left_waiting(network[1])
    np.savez(folder / f"{jax.process_index()}.npz", **studies(checkpoint=folder / "saved"))
    blocks = [file.name.partition(".")[0] for file in (folder / "saved").glob("*.npz")]
    assert network or blocks == ["0-0-7"], "four devices play all seven replicates at once"
