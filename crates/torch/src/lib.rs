//! The transformer on libtorch, with LoRA.
