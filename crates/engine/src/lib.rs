//! Generation: the scheduler, the prefix cache, the sampler and the CPU backend.
