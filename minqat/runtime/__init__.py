"""Running graphs fast: back ends, plans and their memory, splitting a batch, recomputation and MPI."""
