//! `rulebound preview`.

use rulebound_tests::harness::{TestEnvironment, for_each_dialect};

use crate::{assert_contains_all, build_copy_flow, build_flow};

async fn apply_flow(env: &TestEnvironment, flow: &str) {
    env.write_source_files(flow);
    env.run_cli("apply flow.yaml deployment.yaml --create-tables").await.expect_success();
}

#[tokio::test]
async fn a_preview_writes_nothing_and_matches_the_counts_of_the_run() {
    let steps =
        "steps: [{cast: {column: n, to: integer}, on_failure: quarantine}, {assert: n > 0, on_failure: reject}]";
    for (key, write) in [
        ("id", "write: upsert, incremental: {cursor: id}"),
        ("id", "write: deduplication_key"),
        ("id", "write: replace"),
        ("", "write: replace"),
        ("id", "write: partition_replace, partition: {by: part}"),
        (
            "id",
            "write: partition_replace, partition: {column: part, from: a, to: b}, parameters: {a: {type: integer, default: 1}, b: {type: integer, default: 2}}",
        ),
    ] {
        for_each_dialect(async |env| {
            env.execute_sql("CREATE TABLE raw.src (id integer, part integer, n text); INSERT INTO raw.src VALUES (1, 1, '1'), (2, 1, '20'), (3, 1, '3'), (4, 1, 'x'), (5, 1, '-5')").await;
            apply_flow(env, &build_flow("id: integer, part: integer, n: text", key, "id: integer, part: integer, n: integer", &format!("{write}, {steps}"))).await;
            env.execute_sql("INSERT INTO clean.dst VALUES (1, 1, 1), (2, 1, 2), (8, 1, 8), (9, 9, 9)").await;
            let (before, services) = (env.read_table("dst").await, env.start_services().await);
            let preview = env.run_remote_cli(&services, "preview d --json").await.parse_json()["previews"][0].clone();
            assert_contains_all(preview["rejections"].to_string(), &[r#"\"n\": \"x\""#, r#"\"n\": \"-5\""#]);
            let text = env.run_cli("preview d").await.expect_success();
            assert_eq!(text.contains("[2 → 20]"), !key.is_empty() && !write.contains("deduplication"), "{text}");
            assert_eq!((env.read_table("dst").await, env.read_table("quarantine").await), (before, Vec::new()));
            assert_eq!(env.execute_sql("SELECT (SELECT count(*) FROM state.ledger), (SELECT count(*) FROM state.positions)").await, ["0|0"]);

            env.run_cli("publish d").await.expect_success();
            let run = env.run_cli("run d --json").await.parse_json()["runs"][0].clone();
            assert_eq!((&preview["run"]["counts"], &preview["run"]["steps"]), (&run["counts"], &run["steps"]), "{write}");
        })
        .await;
    }
}

#[tokio::test]
async fn a_run_that_would_fail_is_previewed_with_its_cause() {
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer); INSERT INTO raw.src VALUES (1), (1), (-2)").await;
        for (rule, cause) in [
            ("steps: [{deduplicate: {by: id}}, {assert: id > 0}]", "ROWS_FAILED"),
            ("steps: [{assert: id > 0}]", "ROWS_FAILED"),
            ("steps: [{assert: id > 0, on_failure: reject}]", "DUPLICATE_KEY"),
        ] {
            apply_flow(env, &build_copy_flow("id: integer", rule)).await;
            let output = env.run_cli("preview d").await;
            assert_eq!(output.code, 1);
            assert_contains_all(output.stdout + &output.stderr, &["would fail", cause, "{\"id\": -2}"]);
        }
    })
    .await;
}

#[tokio::test]
async fn a_preview_hides_the_inputs_of_a_mask() {
    for_each_dialect(async |env| {
        env.execute_sql(
            "CREATE TABLE raw.src (id integer, card text); INSERT INTO raw.src VALUES (1, 'secret1'), (-2, 'secret2')",
        )
        .await;
        let steps =
            "steps: [{assert: id > 0, on_failure: reject}, {mask: {column: card, method: partial, keep_last: 1}}]";
        apply_flow(env, &build_copy_flow("id: integer, card: text", steps)).await;
        env.execute_sql("INSERT INTO clean.dst VALUES (1, 'secret1')").await;
        let preview = env.run_cli("preview d").await.expect_success();
        assert_contains_all(&preview, &["[(masked) → ******1]", "{\"id\": -2}"]);
        assert!(!preview.contains("secret"), "{preview}");
    })
    .await;
}
