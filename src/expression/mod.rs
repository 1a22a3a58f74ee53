//! The language of `map`: its parser, its graphs and their derivatives.

mod graph;
mod parser;
mod program;

pub use graph::{Graph, Id, Op};
pub use program::{Form, Program, Recipe, Reduction};
