use rulebound_core::{Dialect, Reason};
use rulebound_plan::documents::PlanBody;
use rulebound_tests::harness::{StoreAccess, TestEnvironment, for_each_backend, with_environment};

use crate::assert_contains_all;

fn build_check_flow(checks: &str) -> String {
    format!(
        "flow: f\ndatasets:\n  src: {{columns: {{k: integer, live: boolean, t: text, at: timestamp}}}}\n  side: {{columns: {{k: bigint}}}}\nrules:\n  r: {{from: src, checks: [{checks}]}}"
    )
}

async fn create_sources(env: &mut TestEnvironment) {
    env.execute_sql(
        "CREATE TABLE raw.src (k integer, live boolean, t text, at TIMESTAMP(6)); CREATE TABLE raw.side (k bigint)",
    )
    .await;
    env.execute_sql("INSERT INTO raw.src VALUES (5, true, '1', '2020-01-01'), (5, true, 'x', NULL), (5, false, 'X', NULL), (6, true, NULL, NULL), (6, false, '2', NULL), (NULL, NULL, '3', NULL)").await;
    env.execute_sql("INSERT INTO raw.side VALUES (5), (5), (NULL)").await;
}

#[tokio::test]
async fn every_kind_of_check_is_measured_in_one_scan() {
    let cases = [
        ("row_count: {}", "passed 6"),
        ("row_count: {}, when: live, warn: {below: 4}, fail: {below: 2}", "warned 3"),
        ("not_null: [k, t]", "failed 2"),
        ("not_null: k, fail: 20%", "passed 1"),
        ("assert: cast(t as integer) > 1, warn: 0", "warned 4"),
        ("unique: k, when: live", "failed 2"),
        ("unique: k, warn: 0, fail: 5", "warned 5"),
        ("unique: t", "passed 0"),
        ("references: {dataset: side, match: {k: k}}", "failed 2"),
        ("references: {dataset: side, match: {k: k}}, when: k < 6", "passed 0"),
        ("measure: 'avg(k, 2)', fail: {below: 5, above: 5.4}", "passed 5.40"),
        ("measure: sum(cast(t as integer)), warn: {above: 99}", "warned "),
        ("measure: sum(cast(t as integer)), when: k = 6, fail: {above: 1}", "failed 2"),
        ("freshness: at, when: k = 6, fail: 1d", "failed "),
    ];
    for_each_backend(async |env| {
        create_sources(env).await;
        env.publish_flow(&build_check_flow(&cases.map(|(check, _)| format!("{{{check}}}")).join(", "))).await;
        let run = env.dispatch_and_wait(env.build_request()).await.unwrap();
        assert_eq!(
            run.checks.iter().map(|check| format!("{} {}", check.verdict, check.value)).collect::<Vec<_>>(),
            cases.map(|(_, result)| result)
        );
        assert_eq!(run.get_error().unwrap().reason, Reason::CheckFailed);
        assert_contains_all(
            env.run_cli(&format!("runs --id {}", run.id)).await.expect_success(),
            &["unique_6", "failed"],
        );
        let plan = StoreAccess::new(env).await.load_published_plan().await;
        assert_eq!(plan.queries.iter().map(|query| query.text.matches("src").count()).sum::<usize>(), 1);
    })
    .await;
}

#[tokio::test]
async fn a_misfit_number_equals_no_other_value() {
    with_environment(Dialect::Postgres, async |env| {
        env.execute_sql(
            "CREATE TABLE raw.src (k numeric, live boolean, t text, at timestamp); CREATE TABLE raw.side (k numeric)",
        )
        .await;
        env.execute_sql("INSERT INTO raw.src (k) VALUES (1), (1.4); INSERT INTO raw.side VALUES (1.4)").await;
        env.publish_flow(&build_check_flow("{unique: k}, {references: {dataset: side, match: {k: k}}}")).await;
        let checks = env.dispatch_and_wait(env.build_request()).await.unwrap().checks;
        assert_eq!(checks.iter().map(|check| &check.value).collect::<Vec<_>>(), ["1", "2"]);
    })
    .await;
}

#[tokio::test]
async fn a_measure_keeps_every_digit_of_a_double() {
    for_each_backend(async |env| {
        env.execute_sql(
            "CREATE TABLE raw.src (v double precision); INSERT INTO raw.src VALUES (-2.5273342275205574e-13), (10)",
        )
        .await;
        let checks = "[{measure: min(v), fail: {above: 0}}, {measure: max(v), fail: {below: 0}}]";
        env.publish_flow(&format!(
            "flow: f\ndatasets: {{src: {{columns: {{v: double}}}}}}\nrules: {{r: {{from: src, checks: {checks}}}}}"
        ))
        .await;
        let checks = env.run_request(env.build_request()).await.checks;
        assert_eq!(
            checks.iter().map(|check| &check.value).collect::<Vec<_>>(),
            ["-0.00000000000025273342275205574", "10"]
        );
    })
    .await;
}

#[tokio::test]
async fn freshness_is_the_age_of_the_latest_value() {
    for_each_backend(async |env| {
        create_sources(env).await;
        env.publish_flow(&build_check_flow("{freshness: at, warn: 1h, fail: 3h}")).await;
        env.execute_sql("INSERT INTO raw.src (at) VALUES ('9999-12-31')").await;
        assert_contains_all(env.run_cli("run d").await.expect_exit_code(1), &["CHECK_FAILED"]);
        let two_hours_ago =
            rulebound_core::time::format_utc(rulebound_core::time::get_current_microseconds() - 7_200_000_000);
        env.execute_sql(&format!("UPDATE raw.src SET at = '{two_hours_ago}' WHERE k = 6")).await;
        let check = env.run_request(env.build_request()).await.checks.remove(0);
        assert!(check.verdict == "warned" && (7_200..7_300).contains(&check.value.parse().unwrap()), "{check:?}");
    })
    .await;
}

#[tokio::test]
async fn a_quality_rule_can_never_write() {
    for_each_backend(async |env| {
        env.execute_sql("CREATE TABLE raw.base (k integer, live boolean, t text, at TIMESTAMP(6)); INSERT INTO raw.base (k) VALUES (1)").await;
        env.execute_sql(env.choose_by_dialect(
            "CREATE FUNCTION raw.wipe() RETURNS integer LANGUAGE sql AS 'DELETE FROM raw.side; SELECT 1'",
            "CREATE FUNCTION raw.wipe() RETURNS integer DETERMINISTIC BEGIN DELETE FROM raw.side; RETURN 1; END",
        ).replace("CREATE FUNCTION", "CREATE TABLE raw.side (k bigint); INSERT INTO raw.side VALUES (1); CREATE FUNCTION").as_str())
        .await;
        env.execute_sql("CREATE VIEW raw.src AS SELECT * FROM raw.base WHERE raw.wipe() = k").await;
        // Each code is the server's for a write in a read-only transaction. MySQL reports it in the preflight.
        let flow = build_check_flow("{row_count: {}}");
        match env.dialect {
            Dialect::Postgres => {
                env.publish_flow(&flow).await;
                assert_contains_all(env.expect_run_failure().await, &["error 25006"]);
            }
            Dialect::Mysql => assert_contains_all(env.expect_publish_error(&flow).await, &["error 1792"]),
        }
        assert_eq!(env.execute_sql("SELECT k FROM raw.side").await, ["1"]);

        env.execute_sql("CREATE OR REPLACE VIEW raw.src AS SELECT * FROM raw.base").await;
        env.publish_flow(&build_check_flow("{row_count: {}}")).await;
        let store_access = StoreAccess::new(env).await;
        let mut plan = store_access.load_published_plan().await;
        plan.queries[0].text = env.expand_schemas("DELETE FROM raw.base");
        assert_eq!(store_access.publish_plan(env, &plan).await.unwrap_err().reason, Reason::SqlRefused);
        plan.body = PlanBody::Write(rulebound_plan::documents::Pipeline { steps: Vec::new(), stages: Vec::new() });
        assert_eq!(store_access.publish_plan(env, &plan).await.unwrap_err().reason, Reason::SqlRefused);
    })
    .await;
}
