"""MPI through mpi4py: a way to meet under mpirun and srun, and a wire."""
