"""A `vmap` that keeps the mapped axis last.

XLA vectorises CPU code along an array's last axis. `jax.vmap` puts the mapped axis first, which
leaves the last to a handful of arms, and is several times slower for it. Here code is still written
for one replicate or particle, and each runs in its own SIMD lane.
"""

from bayesbandit.backend.lanes.compiling import TRACING, check_not_forked, jit, on_cpu, settings
from bayesbandit.backend.lanes.mapping import vmap
from bayesbandit.backend.lanes.particles import over_keys, over_particles
from bayesbandit.backend.lanes.values import Lanes, is_lanes, one_lane, spread

__all__ = [
    "TRACING",
    "Lanes",
    "check_not_forked",
    "is_lanes",
    "jit",
    "on_cpu",
    "one_lane",
    "over_keys",
    "over_particles",
    "settings",
    "spread",
    "vmap",
]
