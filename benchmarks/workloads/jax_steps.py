import jax
import numpy as np

from step_log import repeat

jax.distributed.initialize()
reduce = jax.pmap(lambda matrix: jax.lax.psum(matrix @ matrix, "ranks"), "ranks")


@repeat
def step():
    reduce(np.ones((1, 256, 256))).block_until_ready()
    return jax.process_index()
