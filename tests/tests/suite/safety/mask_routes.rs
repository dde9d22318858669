//! A mask also covers downstream rules, and other names of the masked table.

use rulebound_core::Dialect;
use rulebound_tests::harness::{TestEnvironment, for_each_dialect, with_environment};

use super::{WINDOW, WINDOW_PARAMETERS, build_rule_request, build_window_request, publish_with_bindings};
use crate::{assert_contains_all, build_copy_flow};

const MASK: &str = "{mask: {column: ssn, method: hash}}";
const CREATE_SOURCE: &str = "CREATE TABLE raw.src (id integer, ssn text)";
const INSERT_ROWS: &str = "INSERT INTO raw.src VALUES (1, 'SECRET1'), (2, 'SECRET2'), (3, 'SECRET3')";
const QUARANTINE_FIRST_ROW: &str = "steps: [{assert: id <> 1, on_failure: quarantine}]";

fn build_two_rule_flow(mask: &str, second_source: &str, second_rule: &str) -> String {
    let columns = "columns: {id: integer, ssn: text}";
    let alias = if second_source == "alias" { format!(", alias: {{{columns}}}") } else { String::new() };
    format!(
        "flow: f
datasets: {{src: {{{columns}}}, a: {{key: id, {columns}}}, b: {{key: id, {columns}}}{alias}}}
rules:
  first: {{from: src, into: a, write: replace, steps: [{mask}]}}
  second: {{from: {second_source}, into: b, {second_rule}}}"
    )
}

async fn assert_secret_not_shown(env: &TestEnvironment) {
    for command in ["quarantine d", "report d --json", "preview d --rule second --json"] {
        let output = env.run_cli(command).await;
        assert!(output.code <= 1 && !output.stdout.contains("SECRET"), "{command}: {output:?}");
    }
}

async fn assert_secret_not_quarantined(env: &mut TestEnvironment) {
    let rows = env.read_table("quarantine").await;
    assert!(rows.len() == 1 && !rows[0].contains("SECRET"), "{rows:?}");
}

#[tokio::test]
async fn an_upstream_mask_scrubs_the_quarantine_of_a_downstream_rule() {
    for_each_dialect(async |env| {
        env.execute_sql(&format!("{CREATE_SOURCE}; {INSERT_ROWS}")).await;
        env.publish_flow(&build_two_rule_flow("", "a", QUARANTINE_FIRST_ROW)).await;
        env.run_cli("run d").await.expect_success();
        env.execute_sql("DELETE FROM clean.b WHERE id = 3").await;
        env.publish_flow(&build_two_rule_flow(MASK, "a", QUARANTINE_FIRST_ROW)).await;
        assert_secret_not_shown(env).await;
        for rule in ["first", "second"] {
            env.run_request(build_rule_request(env, rule)).await;
            assert_secret_not_quarantined(env).await;
        }
    })
    .await;
}

#[tokio::test]
async fn a_downstream_rule_waits_until_its_input_is_masked() {
    for rule in ["write: deduplication_key", "write: upsert", "incremental: {cursor: id}"] {
        for_each_dialect(async |env| {
            env.execute_sql(&format!("{CREATE_SOURCE}; {INSERT_ROWS}")).await;
            env.publish_flow(&build_two_rule_flow("", "a", rule)).await;
            env.run_cli("run d").await.expect_success();
            env.publish_flow(&build_two_rule_flow(MASK, "a", rule)).await;
            for rebuild in [false, true] {
                let mut request = build_rule_request(env, "second");
                request.rebuild = rebuild;
                let expected = ["MASK_CHANGED", "`ssn`", "rulebound run d --rule first` first"];
                assert_contains_all(env.expect_request_failure(request).await, &expected);
            }
            env.execute_sql("DELETE FROM raw.src WHERE id = 3").await;
            assert_contains_all(env.run_cli("run d").await.stderr, &["MASK_CHANGED", "--rule second --rebuild"]);
            env.run_cli("run d --rule second --rebuild").await.expect_success();
            assert_eq!(env.read_table("b").await, env.read_table("a").await);
        })
        .await;
    }
}

#[tokio::test]
async fn a_second_datasource_name_does_not_bypass_a_mask() {
    for_each_dialect(async |env| {
        env.execute_sql(&format!("{CREATE_SOURCE}; {INSERT_ROWS}")).await;
        env.extend_config(&format!("[datasources.other]\nurl = \"{}\"\nstate_schema = \"{{state}}\"", env.url)).await;
        let flow = build_two_rule_flow(MASK, "alias", QUARANTINE_FIRST_ROW);
        let replacements = [("alias: {datasource: shop", "alias: {datasource: other"), (".alias}", ".src}")];
        publish_with_bindings(env, &flow, &replacements).await;
        assert_secret_not_shown(env).await;
        env.run_cli("run d").await.expect_success();
        assert_secret_not_quarantined(env).await;
    })
    .await;
}

#[tokio::test]
async fn a_partition_does_not_bypass_a_mask() {
    with_environment(Dialect::Postgres, async |env| {
        let create_partition = "CREATE TABLE raw.alias PARTITION OF raw.src DEFAULT";
        env.execute_sql(&format!("{CREATE_SOURCE} PARTITION BY RANGE (id); {create_partition}; {INSERT_ROWS}")).await;
        env.publish_flow(&build_two_rule_flow(MASK, "alias", QUARANTINE_FIRST_ROW)).await;
        assert_secret_not_shown(env).await;
        env.run_cli("run d").await.expect_success();
        assert_secret_not_quarantined(env).await;
    })
    .await;
}

#[tokio::test]
async fn the_error_for_a_windowed_rule_suggests_a_wider_window() {
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer, ssn text, day date)").await;
        env.execute_sql("INSERT INTO raw.src VALUES (1, 'SECRET1', '2024-05-01'), (2, 'SECRET2', '2024-05-02')").await;
        let build_flow = |steps: &str| {
            build_copy_flow(
                "id: integer, ssn: text, day: date",
                &format!("{WINDOW}, {WINDOW_PARAMETERS}, steps: [{steps}]"),
            )
        };
        env.publish_flow(&build_flow("")).await;
        env.run_request(build_window_request(env, 1, 3)).await;
        env.publish_flow(&build_flow(MASK)).await;
        let expected = ["MASK_CHANGED", "`since` and `until` widened", "would delete the rows of all other windows"];
        assert_contains_all(env.expect_request_failure(build_window_request(env, 2, 3)).await, &expected);
        assert_eq!(env.run_request(build_window_request(env, 1, 3)).await.counts.unwrap().rows_updated, 2);
    })
    .await;
}
