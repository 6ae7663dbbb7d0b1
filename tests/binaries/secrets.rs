//! Where secrets go, and where they do not.
