//! Under default settings a run changes no value, loses no row, reports no false success and leaks nothing.

mod checkpoints;
mod foreign_keys;
mod indirect_losses;
mod mask_routes;
mod masks;
mod outcomes;
mod ownership;
mod quarantine;
mod self_references;
mod servers;
mod shared_targets;
mod thresholds;
mod time_zones;
mod transfers;

use rulebound_api::proto::DispatchRequest;
use rulebound_tests::harness::TestEnvironment;

const WINDOW_PARAMETERS: &str = "parameters: {since: date, until: date}";
const WINDOW: &str = "write: partition_replace, partition: {column: day, from: since, to: until}";

/// A request for the days of May 2024 from `since` up to, but not including, `until`.
fn build_window_request(env: &TestEnvironment, since: u32, until: u32) -> DispatchRequest {
    let parameters = [("since", since), ("until", until)].map(|(name, day)| (name.into(), format!("2024-05-{day:02}")));
    DispatchRequest { parameters: parameters.into(), ..env.build_request() }
}

/// Publishes `flow` with each `(old, new)` pair replaced in its generated deployment file.
async fn publish_with_bindings(env: &TestEnvironment, flow: &str, replacements: &[(&str, &str)]) {
    env.write_source_files(flow);
    let text = std::fs::read_to_string(env.resolve_path("deployment.yaml")).unwrap();
    let text = replacements.iter().fold(text, |text, (old, new)| text.replace(old, new));
    std::fs::write(env.resolve_path("deployment.yaml"), text).unwrap();
    env.run_cli("apply flow.yaml deployment.yaml --create-tables --publish").await.expect_success();
}

fn build_rule_request(env: &TestEnvironment, rule: &str) -> DispatchRequest {
    DispatchRequest { rule: rule.into(), ..env.build_request() }
}
