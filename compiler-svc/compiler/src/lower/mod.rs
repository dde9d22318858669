//! Lowers a logical plan to SQL queries that raise no error on any row.

mod casts;
mod constraints;
mod dialect;
mod expression;
mod fallible;
mod graph;
mod grouping;
mod layers;
mod logic;
mod numbers;
mod pipeline;
mod quality;
mod scan;
mod source;
mod stage_builder;
mod support;
mod text;
mod time;
mod transfer;

pub use pipeline::lower_pipeline;
pub use quality::lower_measurements;
pub use scan::lower_scans;
pub use support::{check_pushdown_support, is_portable, uses_pattern};
