//! Refused scans, long lookup values, and target rows that are not of their declared type.

use rulebound_core::Dialect;
use rulebound_tests::harness::{for_each_dialect, with_environment};

use super::{assert_target_equals, create_numbers};
use crate::assert_contains_all;

#[tokio::test]
async fn a_refused_scan_does_not_affect_the_next_run() {
    with_environment(Dialect::Postgres, async |env| {
        let define_function = |value: &str| {
            format!("CREATE OR REPLACE FUNCTION raw.get_value() RETURNS integer IMMUTABLE LANGUAGE sql AS 'SELECT {value}'")
        };
        create_numbers(env, 10).await;
        env.execute_sql(&define_function("1")).await;
        env.execute_sql("CREATE VIEW raw.src AS SELECT n AS id, raw.get_value() AS v FROM raw.numbers").await;
        let columns = "columns: {id: integer, v: integer}";
        env.publish_flow(&format!(
            "flow: f\ndatasets: {{src: {{{columns}}}, dst: {{key: id, {columns}}}}}\nrules: {{r: {{from: src, into: dst}}}}"
        ))
        .await;
        // The planner evaluates the function, so `COPY` fails before it starts.
        env.execute_sql(&define_function("1 / 0")).await;
        for _ in 0..3 {
            assert_contains_all(env.expect_run_failure().await, &["error 22012"]);
        }
        env.execute_sql(&define_function("2")).await;
        assert_eq!(env.run_flow().await, "in=10 out=10 inserted=10");
        assert_eq!(env.run_flow().await, "in=10 out=10 unchanged=10");
    })
    .await;
}

#[tokio::test]
async fn many_rows_can_match_one_long_lookup_value() {
    for_each_dialect(async |env| {
        create_numbers(env, 3_000).await;
        env.execute_sql(
            "CREATE TABLE raw.src AS SELECT n AS id, n % 3 AS part FROM raw.numbers; CREATE TABLE raw.side (part bigint, v text); \
             INSERT INTO raw.side VALUES (0, repeat('x', 50000)), (1, 'y')",
        )
        .await;
        env.set_memory_limit(16).await;
        env.publish_flow(
            "flow: f
datasets:
  src: {columns: {id: bigint, part: bigint}}
  side: {columns: {part: bigint, v: text}}
  dst: {key: id, columns: {id: bigint, size: integer}}
rules:
  r:
    from: src
    into: dst
    steps: [{lookup: {dataset: side, match: {part: part}, take: {v: v}, optional: true}}, {derive: {size: cast(length(v) as integer)}}]",
        )
        .await;
        assert_eq!(env.run_flow().await, "in=3000 out=3000 inserted=3000");
        assert_target_equals(env, "SELECT id, length(v) FROM raw.src LEFT JOIN raw.side USING (part)").await;
    })
    .await;
}

#[tokio::test]
async fn replace_deletes_a_stored_key_that_is_not_a_uuid() {
    with_environment(Dialect::Mysql, async |env| {
        create_numbers(env, 2_000).await;
        env.execute_sql(
            "CREATE TABLE raw.src AS SELECT concat('00000000-0000-4000-8000-', lpad(n, 12, '0')) AS id FROM raw.numbers; \
             CREATE TABLE clean.dst (id varchar(64) PRIMARY KEY); INSERT INTO clean.dst VALUES (repeat('a', 40))",
        )
        .await;
        env.publish_flow(
            "flow: f\ndatasets: {src: {columns: {id: uuid}}, dst: {key: id, columns: {id: uuid}}}\n\
             rules: {r: {from: src, into: dst, write: replace}}",
        )
        .await;
        assert_eq!(env.run_flow().await, "in=2000 out=2000 inserted=2000 deleted=1");
        assert_target_equals(env, "SELECT id FROM raw.src").await;
    })
    .await;
}
