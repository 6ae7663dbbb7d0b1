//! Lends groups to actors, trains on their episodes and publishes the weights.
