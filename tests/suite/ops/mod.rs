//! What is particular to each operator.

mod msd;
