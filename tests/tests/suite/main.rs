//! Black-box tests against real databases and processes. They share one binary to keep link time low.
#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    clippy::indexing_slicing,
    reason = "a test fails by panicking"
)]

mod arrow;
mod authoring;
mod exactly_once;
mod language;
mod pipelines;
mod safety;
mod trust;
mod upgrade;
mod workflow;

use rulebound_tests::harness::{assert_contains_all, build_copy_flow, build_flow};
