//! Calls of the operators, described as data with their references.

mod case;
mod composites;
mod conv;
mod gemms;
mod memory_bound;
mod msd;
mod primitives;
pub mod table;

pub use case::{Case, Exact, Results, data, parameter, random_gradient};
pub use composites::*;
pub use conv::*;
pub use gemms::*;
pub use memory_bound::*;
pub use msd::*;
pub use primitives::*;
pub use table::{row, rows};
