//! The reported outcome of a run matches the state of the datasource.

use rulebound_api::proto::DispatchRequest;
use rulebound_tests::harness::{StoreAccess, TestEnvironment, for_each_dialect};

use crate::{assert_contains_all, build_copy_flow};

async fn publish_copy(env: &mut TestEnvironment) -> DispatchRequest {
    env.execute_sql("CREATE TABLE raw.src (id integer); INSERT INTO raw.src VALUES (1), (2)").await;
    env.publish_flow(&build_copy_flow("id: integer", "write: upsert")).await;
    DispatchRequest { request_id: "night".into(), ..env.build_request() }
}

#[tokio::test]
async fn a_request_id_runs_again_after_its_datasource_is_restored() {
    for_each_dialect(async |env| {
        let request = publish_copy(env).await;
        let first = env.run_request(request.clone()).await;
        assert_eq!(env.run_request(request.clone()).await, first);
        env.execute_sql("DELETE FROM clean.dst; DELETE FROM state.ledger").await;
        let second = env.run_request(request.clone()).await;
        assert_ne!(second.id, first.id);
        assert_eq!(env.read_table("dst").await, ["1", "2"]);
        assert_eq!(env.run_request(request).await, second);
    })
    .await;
}

#[tokio::test]
async fn an_edited_store_cannot_mark_a_request_as_committed() {
    for_each_dialect(async |env| {
        let request = publish_copy(env).await;
        env.execute_sql("INSERT INTO raw.src VALUES (2)").await;
        assert_contains_all(env.expect_request_failure(request.clone()).await, &["DUPLICATE_KEY"]);
        let edit = "UPDATE runs SET live_key = request_key, report = json_set(report, '$.state', 2, '$.commit', 1, '$.error', NULL)";
        StoreAccess::new(env).await.execute_sql(edit, &[]).await;
        assert_contains_all(env.expect_request_failure(request).await, &["DUPLICATE_KEY"]);
    })
    .await;
}

#[tokio::test]
async fn a_dispatch_that_cannot_connect_is_a_failed_run() {
    for_each_dialect(async |env| {
        let request = publish_copy(env).await;
        env.run_flow().await;
        let url = env.url.clone();
        env.configure_datasource(&url.replace('@', "wrong@"), "").await;
        for _ in 0..3 {
            assert_contains_all(env.expect_request_failure(request.clone()).await, &["INVALID_CONFIG"]);
        }
        let runs = env.run_cli("runs d --json").await.parse_json();
        let states: Vec<_> =
            runs["runs"].as_array().unwrap().iter().map(|run| run["state"].as_str().unwrap()).collect();
        assert_eq!(states, ["failed", "failed", "failed", "succeeded"]);
        let status = env.run_cli("status d --json").await.parse_json();
        assert_eq!(status["last_runs"][0]["error"]["reason"], "INVALID_CONFIG");
        assert_eq!(env.run_cli("report d --json").await.parse_json()["runs"][0]["state"], "failed");

        // A failed dispatch does not consume its request id.
        env.configure_datasource(&url, "").await;
        let misspelled = DispatchRequest { parameters: [("typo".into(), "1".into())].into(), ..request.clone() };
        assert_contains_all(env.expect_request_failure(misspelled).await, &["INVALID_REQUEST"]);
        env.run_request(request).await;
    })
    .await;
}

#[tokio::test]
async fn a_preview_reports_that_an_upstream_rule_would_change_its_input() {
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer, v integer); INSERT INTO raw.src VALUES (1, 1)").await;
        let dataset = "{key: id, columns: {id: integer, v: integer}}";
        env.publish_flow(&format!(
            "flow: f\ndatasets: {{src: {dataset}, a: {dataset}, b: {dataset}, c: {dataset}}}\n\
             rules: {{first: {{from: src, into: a}}, second: {{from: a, into: b}}, third: {{from: b, into: c}}}}"
        ))
        .await;
        env.run_cli("run d").await.expect_success();
        assert_eq!(env.run_cli("preview d").await.expect_success().matches("0 updated").count(), 3);

        env.execute_sql("UPDATE raw.src SET v = 2").await;
        let output = env.run_cli("preview d").await.expect_success();
        assert_contains_all(
            &output,
            &["1 updated", "second: cannot be previewed", "through `first`", "third: cannot be previewed"],
        );
        assert!(!output.contains("0 updated"), "{output}");
        let second = &env.run_cli("preview d --json").await.parse_json()["previews"][1];
        assert_eq!(second["run"]["state"], "skipped");
        assert_contains_all(second["unavailable"].as_str().unwrap(), &["`first`"]);
    })
    .await;
}
