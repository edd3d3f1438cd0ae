//! Working beside a program that uses verbs.

mod adopt;

mod lookalike;

mod table;

pub(crate) use table::{CQS, QPS, SRQS};
