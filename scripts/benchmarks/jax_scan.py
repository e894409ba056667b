"""SGD and UPGD on the short permuted MNIST network as a JAX scan, on one core. It needs `jax`, and Linux.

`python -m benchmarks.jax_scan sgd` prints the seconds a step, without compilation and with no time for the data.
"""

import os
import sys
import time
from itertools import pairwise

os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # Before JAX sizes its thread pool.

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402

SIZES, LR, DECAY, SIGMA, SHRINK = (784, 300, 150, 10), 0.01, 0.9999, 0.1, 0.01


def loss(parameters, x, y):
    for weights, bias in parameters:
        sums = x @ weights + bias
        x = jax.nn.relu(sums)
    return -jax.nn.log_softmax(sums)[y], sums.argmax() == y


def sgd(parameters, example):
    gradients, right = jax.grad(loss, has_aux=True)(parameters, *example)
    return jax.tree.map(lambda w, g: w - LR * g, parameters, gradients), right


def upgd(state, example):
    parameters, traces, step, key = state
    gradients, right = jax.grad(loss, has_aux=True)(parameters, *example)
    traces = jax.tree.map(lambda u, w, g: DECAY * u - (1 - DECAY) * w * g, traces, parameters, gradients)
    leaves, structure = jax.tree.flatten(traces)
    scale = (1 - DECAY**step) * jnp.stack([trace.max() for trace in leaves]).max()
    key, *keys = jax.random.split(key, 1 + len(leaves))

    def moved(w, g, u, own):
        return (1 - LR * SHRINK) * w - LR * (g + SIGMA * jax.random.normal(own, w.shape)) * jax.nn.sigmoid(-u / scale)

    return (jax.tree.map(moved, parameters, gradients, traces, structure.unflatten(keys)), traces, step + 1, key), right


def seconds_a_step(method: str) -> float:
    key, steps = jax.random.key(0), 5000 if method == "sgd" else 500
    state = [
        (jax.random.uniform(key, shape, minval=-1) / shape[0] ** 0.5, jnp.zeros(shape[1])) for shape in pairwise(SIZES)
    ]
    if method == "upgd":
        state = state, jax.tree.map(jnp.zeros_like, state), 1.0, key
    examples = jax.random.uniform(key, (steps, SIZES[0]), minval=-1), jax.random.randint(key, (steps,), 0, SIZES[-1])
    scan = jax.jit(lambda state: jax.lax.scan({"sgd": sgd, "upgd": upgd}[method], state, examples))
    jax.block_until_ready(scan(state))
    began = time.perf_counter()
    jax.block_until_ready(scan(state))
    return (time.perf_counter() - began) / steps


if __name__ == "__main__":
    print(seconds_a_step(sys.argv[1]))
