//! A column that is the input of any mask in a flow is never shown or stored, even if the mask is added later.

use rulebound_tests::harness::{TestEnvironment, for_each_dialect};

use super::build_rule_request;
use crate::{assert_contains_all, build_flow};

/// Every `ssn` starts with it.
const SECRET: &str = "98765";
const PEOPLE: &str = "id: integer, ssn: text, age: text";
const CAST: &str = "{cast: {column: age, to: integer}, on_failure: quarantine}";

async fn create_people(env: &mut TestEnvironment, table: &str) {
    env.execute_sql(&format!("CREATE TABLE raw.{table} (id integer, ssn text, age text)")).await;
    env.insert_generated_rows(&format!("raw.{table}"), 1..=6, |n| {
        format!("{n}|{SECRET}{n}|{}", if n % 3 == 0 { "old" } else { "30" })
    })
    .await;
}

async fn assert_not_shown(env: &TestEnvironment, commands: &[&str]) {
    for command in commands {
        let output = env.run_cli(command).await;
        // Empty output would hide nothing. A preview that predicts a failure exits with 1.
        let has_result =
            !output.stdout.is_empty() && (output.code == 0 || output.code == 1 && command.starts_with("preview"));
        assert!(
            has_result && !output.stdout.contains(SECRET) && !output.stderr.contains(SECRET),
            "{command}: {output:?}"
        );
    }
}

async fn assert_not_stored(env: &mut TestEnvironment) {
    for table in ["clean.quarantine", "state.positions", "state.source_groups"] {
        let rows = env.execute_sql(&format!("SELECT * FROM {table}")).await.concat();
        assert!(!rows.contains(SECRET), "{table}: {rows}");
    }
}

#[tokio::test]
async fn no_other_rule_exposes_a_masked_column() {
    for_each_dialect(async |env| {
        create_people(env, "people").await;
        let flow = format!(
            "flow: f
datasets:
  people: {{columns: {{{PEOPLE}}}}}
  alias: {{columns: {{{PEOPLE}}}}}
  staged: {{key: number, columns: {{number: integer, age: integer}}}}
  masked: {{key: number, columns: {{number: varchar(64)}}}}
  ages: {{key: id, columns: {{id: integer, age: integer}}}}
  copied: {{key: id, columns: {{id: integer, tax_id: text, age: text}}}}
  copied_ages: {{key: id, columns: {{id: integer, age: integer}}}}
  groups: {{key: age, columns: {{age: varchar(9)}}}}
  joined: {{key: id, columns: {{id: integer}}}}
rules:
  upstream:
    from: people
    into: staged
    incremental: {{cursor: id}}
    steps: [{{derive: {{number: cast(ssn as integer)}}}}, {CAST}]
  mask: {{from: staged, into: masked, steps: [{{mask: {{column: number, method: hash}}}}]}}
  sibling: {{from: alias, into: ages, steps: [{CAST}]}}
  copy: {{from: people, into: copied, steps: [{{derive: {{tax_id: \"'#' || ssn\"}}}}]}}
  downstream: {{from: copied, into: copied_ages, steps: [{CAST}]}}
  grouping:
    from: people
    into: groups
    steps: [{{aggregate: {{by: age, measures: {{top: max(ssn)}}}}}}, {{assert: age = '30', on_failure: quarantine}}]
  lookup:
    from: ages
    into: joined
    steps: [{{lookup: {{dataset: people, match: {{id: id}}, steps: [{CAST}]}}}}]
"
        );
        let (flow, mut deployment) = env.build_source_files(&flow);
        deployment.text = deployment.text.replace(".alias}", ".people}");
        let applied = env.clients.apply_flow(flow, deployment, true).await.unwrap();
        assert_not_shown(env, &["preview d", "preview d --json"]).await;
        env.clients.compiler().unwrap().publish(applied.to_publish_request()).await.unwrap();
        for _ in 0..2 {
            env.run_cli("run d").await.expect_success();
            assert_eq!(env.count_rows("clean.quarantine WHERE still_failing").await, 9);
            assert_eq!(env.count_rows("clean.quarantine").await, 9);
        }
        assert_not_stored(env).await;
        env.execute_sql("UPDATE raw.people SET ssn = concat(ssn, '0')").await;
        let profiles = ["raw.people", "clean.copied", "clean.staged"]
            .map(|table| env.expand_schemas(&format!("profile shop {table}")));
        assert_not_shown(env, &profiles.each_ref().map(String::as_str)).await;
        assert_not_shown(env, &["preview d", "preview d --rule downstream", "quarantine d", "report d --json"]).await;
        assert_contains_all(env.run_cli("quarantine d").await.expect_success(), &["old"]);
    })
    .await;
}

fn build_masked_flow(strategy: &str, mask: &str) -> String {
    build_flow(
        PEOPLE,
        "id",
        "id: integer, ssn: text, age: integer",
        &format!("write: {strategy}, steps: [{CAST}, {mask}]"),
    )
}

const UNMASKED: &str = "{filter: id > 0}";
const REDACT: &str = "{mask: {column: ssn, method: redact}}";

#[tokio::test]
async fn a_mask_that_is_added_later_scrubs_the_quarantine_and_needs_a_rebuild() {
    for (strategy, stale_rows) in
        [("upsert", "1 row "), ("deduplication_key", "4 rows "), ("partition_replace, partition: {by: id}", "1 row ")]
    {
        for_each_dialect(async |env| {
            create_people(env, "src").await;
            env.publish_flow(&build_masked_flow(strategy, UNMASKED)).await;
            env.run_flow().await;
            let fingerprints = env.execute_sql("SELECT fingerprint FROM clean.quarantine").await;
            env.execute_sql("DELETE FROM raw.src WHERE id IN (1, 3)").await;
            env.publish_flow(&build_masked_flow(strategy, REDACT)).await;
            assert_not_shown(env, &["quarantine d", "report d --json", "preview d"]).await;
            assert_contains_all(env.run_cli("preview d").await.stderr, &["MASK_CHANGED"]);

            let failed = env.run_cli("run d").await;
            assert_eq!(failed.code, 1);
            assert_contains_all(
                failed.stderr,
                &["MASK_CHANGED", "`ssn`", stale_rows, "rulebound run d --rule r --rebuild"],
            );
            assert_not_stored(env).await;
            let scrubbed = env.execute_sql("SELECT fingerprint FROM clean.quarantine").await;
            assert!(scrubbed.len() == 2 && scrubbed.iter().all(|fingerprint| !fingerprints.contains(fingerprint)));

            env.run_cli("run d --rebuild").await.expect_success();
            assert_eq!(env.read_table("dst").await, ["2|***|30", "4|***|30", "5|***|30"]);
            assert_eq!(
                env.execute_sql("SELECT still_failing FROM clean.quarantine ORDER BY 1").await,
                ["false", "true"]
            );
            // Stale rows under an unchanged mask do not fail the run.
            env.execute_sql("DELETE FROM raw.src WHERE id = 2").await;
            env.run_flow().await;
            env.publish_flow(&build_masked_flow(strategy, "{mask: {column: ssn, method: partial, keep_last: 1}}"))
                .await;
            assert_contains_all(env.expect_run_failure().await, &["MASK_CHANGED"]);
        })
        .await;
    }
}

#[tokio::test]
async fn a_run_that_rewrites_every_row_needs_no_rebuild() {
    for strategy in ["upsert", "replace"] {
        for_each_dialect(async |env| {
            create_people(env, "src").await;
            env.publish_flow(&build_masked_flow(strategy, UNMASKED)).await;
            env.run_flow().await;
            env.publish_flow(&build_masked_flow(strategy, REDACT)).await;
            assert_contains_all(env.run_flow().await, &["updated=4"]);
            assert_eq!(env.count_rows("clean.quarantine").await, 2);
        })
        .await;
    }
}

#[tokio::test]
async fn a_new_secret_duplicates_no_rows_in_a_target_or_its_copy() {
    for_each_dialect(async |env| {
        create_people(env, "src").await;
        env.publish_flow(
            "flow: f
datasets: {src: {columns: {ssn: text}}, a: {key: ssn, columns: {ssn: varchar(64)}}, b: {key: ssn, columns: {ssn: varchar(64)}}}
rules: {mask: {from: src, into: a, steps: [{mask: {column: ssn, method: hash}}]}, copy: {from: a, into: b}}",
        )
        .await;
        env.run_cli("run d").await.expect_success();
        let before = env.read_table("b").await;
        let run_with_new_secret = async |arguments: &str| {
            let mut command = env.build_cli_command(arguments);
            command.env("RULEBOUND__MASKING__SECRET", "another secret of sixteen bytes");
            rulebound_tests::harness::Output::capture(command).await
        };
        assert_contains_all(run_with_new_secret("run d").await.stderr, &["MASK_CHANGED", "6 rows", "--rule mask"]);
        run_with_new_secret("run d --rule mask --rebuild").await.expect_success();
        assert_contains_all(run_with_new_secret("run d").await.stderr, &["MASK_CHANGED", "--rule copy"]);
        run_with_new_secret("run d --rebuild").await.expect_success();
        let after = env.read_table("b").await;
        assert!(after.len() == 6 && after.iter().all(|hash| !before.contains(hash)));
        assert_contains_all(env.expect_request_failure(build_rule_request(env, "mask")).await, &["MASK_CHANGED"]);
    })
    .await;
}

#[tokio::test]
async fn the_quarantine_of_a_renamed_rule_is_scrubbed_too() {
    for_each_dialect(async |env| {
        create_people(env, "src").await;
        env.publish_flow(&build_masked_flow("upsert", UNMASKED)).await;
        env.run_flow().await;
        // The new rule no longer quarantines, so it is not bound to the quarantine table.
        env.publish_flow(
            &build_masked_flow("upsert", REDACT)
                .replace("on_failure: quarantine", "on_failure: reject")
                .replace("  r:", "  renamed:"),
        )
        .await;
        env.run_flow().await;
        assert_eq!(env.count_rows("clean.quarantine").await, 2);
        assert_not_stored(env).await;
    })
    .await;
}
