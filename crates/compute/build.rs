//! Links to libtorch.

fn main() {
    troupe_libtorch::link();
}
