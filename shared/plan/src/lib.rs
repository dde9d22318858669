//! The logical plan, the signed documents and their envelope. No I/O.

pub mod documents;
mod index;
pub mod logical;
mod relations;
pub mod signing;
mod sql_text;
pub mod unicode;

pub use index::{InputIndex, NodeIndex, StageIndex, StepIndex};
pub use relations::PlanRelations;
pub use sql_text::{Param, Sql};
