//! A checkpoint as data: Hub access, the architecture, tensors and the int8 format.
