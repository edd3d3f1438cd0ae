//! The stock libmlx5, driven through plain verbs.
