//! The runner: verifies signed plans and executes them. It does not depend on the compiler, and trusts no stored document
//! that it has not verified.

mod admission;
mod backend;
mod commit;
mod datasources;
mod deployments;
mod execute;
mod grpc;
mod maintenance;
mod masks;
mod observability;
mod profiling;
mod report;
mod runner;
mod runs;
mod trial_results;
mod trials;
mod verify;

pub use grpc::RunnerService;
pub use verify::{VerifiedPlan, verify_plan};
