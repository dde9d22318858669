//! The subcommands of `rulebound-lab`: demo, benchmarks, soak test and differential test.

pub mod bench;
pub mod demo;
pub mod differential;
pub mod soak;
