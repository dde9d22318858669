//! The operators that combine rows. DataFusion aggregates, and merges what a sort has spilled.
//!
//! Joins are our own: DataFusion's hash join cannot spill, or fall back to a merge once it has begun.

pub mod aggregate;
mod datafusion;
pub mod keys;
pub mod lookup;
mod memory_sort;
pub mod merge;
pub mod sort;
