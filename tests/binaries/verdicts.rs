//! What a table and its verdict may claim.
