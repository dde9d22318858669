use rulebound_core::Dialect;
use rulebound_tests::harness::{CUSTOMERS_CSV, CUSTOMERS_FLOW, for_each_dialect, with_environment};

use crate::{assert_contains_all, build_copy_flow};

#[tokio::test]
async fn exit_codes_and_json_report_the_outcome() {
    with_environment(Dialect::Postgres, async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer); INSERT INTO raw.src VALUES (1), (-1)").await;
        env.publish_flow(&build_copy_flow(
            "id: integer",
            "parameters: {least: integer}, steps: [{assert: 'id >= :least', name: in_range}]",
        ))
        .await;
        for (arguments, code, reason) in [
            ("run d --param least=0", 1, "ROWS_FAILED"),
            ("run d", 2, "INVALID_REQUEST"),
            ("run d --param least=x", 2, "INVALID_REQUEST"),
            ("run d --param least=0 --param most=1", 2, "INVALID_REQUEST"),
            ("run d --rule other", 2, "NOT_FOUND"),
            ("run other", 3, "NOT_PUBLISHED"),
            ("run d --runner http://runner.invalid", 2, "INVALID_REQUEST"),
        ] {
            let output = env.run_cli(&format!("{arguments} --json")).await;
            let run = &output.parse_json()["runs"][0];
            assert_eq!(
                (output.code, &run["error"]["reason"], &run["commit"]),
                (code, &reason.into(), &"not_committed".into()),
                "{arguments}"
            );
        }
        assert_contains_all(env.run_cli("run d --param least=0").await.stderr, &["1 row failed step `in_range`"]);
        assert_contains_all(
            env.run_cli("run d --param least=-1").await.expect_success(),
            &["r: succeeded, committed", "2 inserted"],
        );
        assert_contains_all(env.run_cli("runs d").await.expect_success(), &["succeeded", "failed"]);

        let mut services = env.start_services().await;
        services.runner.send_signal("KILL");
        services.runner.wait_for_exit().await;
        assert_contains_all(
            env.run_remote_cli(&services, "run d").await.expect_exit_code(75),
            &["SERVICE_UNAVAILABLE"],
        );
    })
    .await;
}

#[tokio::test]
async fn concurrent_commands_initialize_a_new_project() {
    for_each_dialect(async |env| {
        env.load_csv("raw.raw_customers", CUSTOMERS_CSV).await;
        env.write_source_files(CUSTOMERS_FLOW);
        std::fs::remove_dir_all(env.resolve_path(".rulebound")).unwrap();
        for arguments in ["apply flow.yaml deployment.yaml --create-tables", "publish d", "run d"] {
            let outputs = futures_util::future::join_all([(); 4].map(|()| env.run_cli(arguments))).await;
            // A concurrent publication may fail with a retryable error.
            assert!(
                outputs.iter().all(|output| output.code == 0 || arguments == "publish d" && output.code == 75),
                "{outputs:?}"
            );
        }
        assert_eq!(env.read_table("customers").await.len(), 7);
    })
    .await;
}

#[tokio::test]
async fn rules_run_in_dependency_order_and_skip_dependents_of_a_failure() {
    const FLOW: &str = "flow: f
datasets:
  src: &shape {key: id, columns: {id: integer}}
  middle: *shape
  last: *shape
  aside: *shape
rules:
  second: {from: middle, into: last}
  first: {from: src, into: middle, steps: [{assert: id > 0}]}
  apart: {from: src, into: aside}";
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer); INSERT INTO raw.src VALUES (1), (0)").await;
        env.publish_flow(FLOW).await;
        let output = env.run_cli("run d --json").await;
        let get_state = |rule: &str| {
            output.parse_json()["runs"].as_array().unwrap().iter().find(|run| run["rule"] == rule).unwrap()["state"]
                .clone()
        };
        assert_eq!(
            (output.code, ["first", "second", "apart"].map(get_state)),
            (1, ["failed", "skipped", "succeeded"].map(Into::into))
        );
        env.execute_sql("DELETE FROM raw.src WHERE id = 0").await;
        env.run_cli("run d").await.expect_success();
        assert_eq!(env.read_table("last").await, ["1"]);
    })
    .await;
}

#[tokio::test]
async fn control_characters_in_row_values_are_escaped() {
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (id text); INSERT INTO raw.src VALUES ('\u{1b}[2Jx'), ('N/A'), ('N/A')")
            .await;
        env.publish_flow(&crate::build_flow(
            "id: text",
            "id",
            "id: integer",
            "steps: [{cast: {column: id, to: integer}, on_failure: quarantine}]",
        ))
        .await;
        env.run_flow().await;
        assert_contains_all(
            env.run_cli("quarantine d").await.expect_success(),
            &["invalid_value in id (3)", "2     N/A", "\u{fffd}[2Jx"],
        );
    })
    .await;
}
