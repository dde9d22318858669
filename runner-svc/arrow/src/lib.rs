//! The `arrow` backend: evaluates a logical plan over batches of rows. It knows no database.
//!
//! `physical/` plans a rule, and `execute/` runs that plan with `operators/`, within the memory and threads of
//! `resources/`. [`compare_with_target`] then finds what must be written.

mod batches;
mod diff;
mod errors;
mod execute;
mod measure;
mod operators;
mod physical;
mod resources;

pub use batches::{BatchStream, ScanStream, build_batch};
pub use diff::{DiffOptions, DiffScope, Difference, SortedTarget, compare_with_target, sort_target};
pub use execute::{BranchOutput, LookupTables, StageReport, evaluate_lookup, evaluate_source};
pub use measure::{MeasurePlan, Measurements};
pub use operators::sort::{SortKey, sort_rows};
pub use physical::{InputOptions, PlanOptions, RulePlan};
pub use resources::{Engine, RunContext, Spool, Task};
