//! Code shared by the tests, the demo and the benchmarks: a harness for databases and processes, and the oracle.
#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    clippy::indexing_slicing,
    reason = "a harness fails by panicking"
)]

pub mod harness;
pub mod lab;
pub mod oracle;
