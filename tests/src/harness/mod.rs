//! Each test gets a [`TestEnvironment`]: its own database schemas and a temporary directory with its configuration.

mod database;
mod environment;
mod flows;
mod offline;
mod processes;
mod proxy;
mod store_access;

pub use database::{Database, get_server_url};
pub use environment::{TestEnvironment, for_each_backend, for_each_dialect, parse_backend, with_environment};
pub use flows::{build_copy_flow, build_flow, format_diagnostics};
pub use offline::{CompiledRule, OfflineDeployment};
pub use processes::{Output, Process, Server, Services, find_tool, find_workspace_binary};
pub use proxy::{CommitFault, FaultProxy};
pub use store_access::{PlanMutation, StoreAccess, get_accounting_mut};

pub const MASKING_SECRET: &str = "sixteen bytes or more";
pub const CUSTOMERS_FLOW: &str = include_str!("../../../examples/customers/flow.yaml");
pub const CUSTOMERS_CSV: &str = include_str!("../../../examples/customers/customers.csv");

/// Polls `condition` every 20 ms, and panics after 1,500 attempts.
pub async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    for _ in 0..1_500 {
        if condition().await {
            return;
        }
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    }
    panic!("timed out waiting until {description}");
}

#[track_caller]
pub fn assert_contains_all(text: impl AsRef<str>, expected_substrings: &[&str]) {
    for expected in expected_substrings {
        assert!(text.as_ref().contains(expected), "expected substring `{expected}` in: {}", text.as_ref());
    }
}
