"""How JAX is run: mapping and compiling, random bits, and the machine's limits."""
