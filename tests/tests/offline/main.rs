//! Tests that need no database server.
#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    clippy::indexing_slicing,
    clippy::string_slice,
    reason = "a test fails by panicking"
)]

mod accounting;
mod backend_settings;
mod check_bounds;
mod configuration;
mod diagnostics;
mod error_reference;
mod golden;
mod hints;
mod kernels;
mod logical_plan;
mod malformed_input;
mod patterns;
mod signed_rule;
mod verifier;
