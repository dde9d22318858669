//! Metrics and lineage events of runs. Neither can delay or fail a run.

pub mod lineage;
pub mod metrics;
