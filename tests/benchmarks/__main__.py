"""`python -m tests.benchmarks [word ...]` runs the benchmarks whose names hold any of the words.

With no words it runs all but those with "long" in their names.
"""

import importlib
import platform
import sys

import jax

from bayesbandit.simulation.sizing import count_workers

MODULES = "accelerator catalogue conjugate custom evidence fits live sizes structured trends"

print(
    f"Python {platform.python_version()}, JAX {jax.__version__}, "
    f"{jax.devices()[0].device_kind}, {count_workers()} thread(s)"
)
missed = 0
for module in MODULES.split():
    for benchmark in importlib.import_module(f"tests.benchmarks.{module}").BENCHMARKS:
        name = f"{module}.{benchmark.__name__}"
        if any(word in name for word in sys.argv[1:]) or not (sys.argv[1:] or "long" in name):
            print(f"\n{name}")
            for row in benchmark():
                print(row, flush=True)
                missed += not row.met
sys.exit(f"\n{missed} target(s) missed" if missed else 0)
