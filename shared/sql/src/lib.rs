//! The only SQL that a plan may hold.
//!
//! A query is a [`Select`]. [`parse`] accepts text only if printing the tree that it lifts gives the same
//! bytes, so whatever the tree cannot express is refused. Every other statement has a fixed shape, in [`program`].

mod ast;
pub mod floats;
mod functions;
pub mod mysql_row;
mod parser;
mod printer;
pub mod program;
mod scope;

pub use ast::*;
pub use functions::Function;
pub use parser::parse_query;
pub use scope::verify_queries;
