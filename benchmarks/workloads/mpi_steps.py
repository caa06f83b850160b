import numpy as np
from mpi4py import MPI

from step_log import repeat

matrix = np.ones((256, 256))


@repeat
def step():
    MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, matrix @ matrix)
    return MPI.COMM_WORLD.rank
