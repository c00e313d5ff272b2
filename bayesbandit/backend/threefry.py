"""JAX's Threefry-2x32 generator, unrolled so that XLA can fuse and vectorise it.

On a CPU, JAX lowers Threefry to a loop, which costs ten times as much a word. These functions give
the same bits as their namesakes in `jax.random`.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


def seed_key(seed: int) -> Array:
    """Make a key from a seed of any size, the same in 32-bit and 64-bit mode."""
    return wrap(key_words(seed))


def key_words(*numbers: int) -> np.ndarray:
    """The raw words of a key that depends on all the numbers, which may have any size."""
    return np.random.SeedSequence(numbers).generate_state(2)


def wrap(data: ArrayLike) -> Array:
    """Make keys from raw words `[..., 2]`, whatever JAX's default generator is."""
    return jax.random.wrap_key_data(jnp.asarray(data), impl="threefry2x32")


def words(key: Array, shape: tuple[int, ...] = ()) -> tuple[Array, Array]:
    """Two independent arrays of random 32-bit words."""
    left, right = _encrypt(key, jax.lax.iota(np.uint32, math.prod(shape)).reshape(shape))
    if left.size == 1:
        return left, right
    # A processor overlaps the iterations of two short loops better than those of one long one.
    return jax.lax.optimization_barrier(left), jax.lax.optimization_barrier(right)


def split(key: Array, shape: tuple[int, ...]) -> Array:
    """An array of new keys."""
    return wrap(jnp.stack(words(key, shape), axis=-1))


def fold_in(key: Array, data: ArrayLike) -> Array:
    """The key that `data`, a 32-bit integer, selects from the stream of `key`."""
    return wrap(jnp.stack(_encrypt(key, jnp.asarray(data).astype(np.uint32)), axis=-1))


def shifted(data: Array, number: ArrayLike) -> Array:
    """Like `fold_in` on the raw words of a random key, at the cost of two additions for each key.

    All keys share one random offset for each `number`. Threefry is a cipher, so keys that differ in
    any way give unrelated words.
    """
    zero = np.uint32(0)
    offset = jnp.stack(_rounds(zero, zero, jnp.asarray(number).astype(np.uint32)))
    return wrap(data + jax.lax.optimization_barrier(offset))


def _encrypt(key: Array, counter: Array) -> tuple[Array, Array]:
    data = jax.random.key_data(key)
    return _rounds(data[0], data[1], counter)


@jax.jit
def _rounds(first: Array, second: Array, counter: Array) -> tuple[Array, Array]:
    left, right = jnp.broadcast_arrays(first, second + counter)
    schedule = (first, second, first ^ second ^ _PARITY)
    for group in range(5):
        for distance in _ROTATIONS[group % 2]:
            left = left + right
            right = left ^ ((right << np.uint32(distance)) | (right >> np.uint32(32 - distance)))
        left = left + schedule[(group + 1) % 3]
        right = right + schedule[(group + 2) % 3] + np.uint32(group + 1)
    return left, right
