//! Each write strategy, where the runner compares the result with the target.

use rulebound_api::proto::DispatchRequest;
use rulebound_core::Dialect;
use rulebound_tests::harness::{TestEnvironment, for_each_dialect, with_environment};

use super::{assert_target_equals, create_numbers};
use crate::{assert_contains_all, build_copy_flow, build_flow};

const COLUMNS: &str = "id: integer, part: integer, v: text";
const BY_PART: &str = "write: partition_replace, partition: {by: part}";
const SOURCE: &str = "SELECT * FROM raw.src";

/// Creates 3,000 rows in 10 partitions.
async fn create_source(env: &mut TestEnvironment) {
    create_numbers(env, 3_000).await;
    env.execute_sql("CREATE TABLE raw.src (id integer, part integer, v text)").await;
    env.execute_sql("INSERT INTO raw.src SELECT n, n % 10, concat('v', n) FROM raw.numbers").await;
}

async fn load_target(env: &mut TestEnvironment, rule: &str) {
    create_source(env).await;
    env.publish_flow(&build_copy_flow(COLUMNS, rule)).await;
    assert_eq!(env.run_flow().await, "in=3000 out=3000 inserted=3000");
}

async fn assert_strategies_write_the_difference(key: &str, row_count: u32) {
    const COLUMNS: &str = "id: integer, code: varchar(20), part: integer, v: text";
    // The order of these codes by code point differs from that of a linguistic collation.
    const ROW: &str =
        "n - 500, concat(CASE n % 4 WHEN 0 THEN 'a' WHEN 1 THEN 'B' WHEN 2 THEN 'é' ELSE '_' END, n), n % 7";
    for_each_dialect(async |env| {
        create_numbers(env, row_count + 200).await;
        let select_rows = |value: &str, condition: &str| format!("SELECT {ROW}, {value} FROM raw.numbers WHERE {condition}");
        let (old_value, new_value) = ("concat('v', n)", "CASE WHEN n % 100 <> 1 THEN concat('v', n) END");
        let (is_old, is_new) = (format!("n <= {row_count}"), format!("n > {row_count} OR n % 100 <> 0"));
        let (changed, result_count) = (row_count / 100, row_count + 200 - row_count / 100);
        let updates = format!("updated={changed} unchanged={}", row_count - 2 * changed);
        let first_value = format!("CASE WHEN {is_old} THEN {old_value} ELSE {new_value} END");
        for (rule, expected_counts, expected_rows) in [
            ("write: upsert", updates.clone(), select_rows(new_value, "TRUE")),
            ("write: deduplication_key", format!("unchanged={}", row_count - changed), select_rows(&first_value, "TRUE")),
            ("write: replace", format!("{updates} deleted={changed}"), SOURCE.into()),
            (BY_PART, format!("{updates} deleted={changed}"), SOURCE.into()),
        ] {
            env.execute_sql("DROP TABLE IF EXISTS raw.src, clean.dst; CREATE TABLE raw.src (id integer, code varchar(20), part integer, v text)").await;
            env.execute_sql(&format!("INSERT INTO raw.src {}", select_rows(old_value, &is_old))).await;
            env.publish_flow(&build_flow(COLUMNS, key, COLUMNS, rule)).await;
            let run = env.run_request(env.build_request()).await;
            assert_eq!((run.rows_read, run.rows_written), (row_count.into(), row_count.into()), "{rule}");
            assert_target_equals(env, SOURCE).await;

            env.execute_sql(&format!("DELETE FROM raw.src; INSERT INTO raw.src {}", select_rows(new_value, &is_new))).await;
            let counts = format!("in={result_count} out={result_count}");
            assert_eq!(env.run_flow().await, format!("{counts} inserted=200 {expected_counts}"), "{rule}");
            let run = env.run_request(env.build_request()).await;
            assert_eq!(TestEnvironment::format_counts(&run), format!("{counts} unchanged={result_count}"), "{rule}");
            assert_eq!((run.rows_read, run.rows_written), (result_count.into(), 0), "{rule}");
            assert_target_equals(env, &expected_rows).await;
        }
    })
    .await;
}

#[tokio::test]
async fn each_strategy_writes_the_difference_with_an_integer_key() {
    assert_strategies_write_the_difference("id", 9_000).await;
}

#[tokio::test]
async fn each_strategy_writes_the_difference_with_a_text_key() {
    assert_strategies_write_the_difference("code", 2_000).await;
}

#[tokio::test]
async fn each_strategy_writes_the_difference_with_a_composite_key() {
    assert_strategies_write_the_difference("part, id", 2_000).await;
}

#[tokio::test]
async fn a_key_that_moves_between_partitions_is_updated() {
    for_each_dialect(async |env| {
        load_target(env, BY_PART).await;
        env.execute_sql("UPDATE raw.src SET part = 1 WHERE id IN (2, 2000); DELETE FROM raw.src WHERE part = 0").await;
        assert_eq!(env.run_flow().await, "in=2701 out=2701 updated=2 unchanged=2699");
        let absent_partition = "SELECT n, 0, concat('v', n) FROM raw.numbers WHERE n % 10 = 0 AND n <> 2000";
        assert_target_equals(env, &format!("{SOURCE} UNION ALL {absent_partition}")).await;
    })
    .await;
}

#[tokio::test]
async fn a_key_that_leaves_the_window_is_deleted_and_one_that_enters_it_is_updated() {
    let rule =
        "write: partition_replace, parameters: {a: integer, b: integer}, partition: {column: part, from: a, to: b}";
    for_each_dialect(async |env| {
        create_source(env).await;
        env.publish_flow(&build_copy_flow(COLUMNS, rule)).await;
        env.execute_sql("INSERT INTO clean.dst SELECT * FROM raw.src").await;
        env.execute_sql("UPDATE raw.src SET part = 8 WHERE id = 2001; UPDATE raw.src SET part = 1 WHERE id = 2009")
            .await;
        let parameters = [("a", "1"), ("b", "8")].map(|(name, value)| (name.into(), value.into()));
        let run = env.run_request(DispatchRequest { parameters: parameters.into(), ..env.build_request() }).await;
        assert_eq!(
            TestEnvironment::format_counts(&run),
            "in=3000 filtered=900 out=2100 updated=1 unchanged=2099 deleted=1"
        );
        assert_target_equals(env, &format!("{SOURCE} WHERE id <> 2001")).await;
    })
    .await;
}

#[tokio::test]
async fn target_rows_that_do_not_fit_the_declared_types_are_updated_or_deleted() {
    for_each_dialect(async |env| {
        create_source(env).await;
        env.execute_sql("UPDATE raw.src SET part = NULL WHERE id = 2001").await;
        env.execute_sql("CREATE TABLE clean.dst (id bigint PRIMARY KEY, part bigint, v text)").await;
        env.publish_flow(&build_copy_flow("id: integer, part: integer, v: varchar(5)", "write: replace")).await;
        env.run_flow().await;
        env.execute_sql("UPDATE clean.dst SET part = 4294967298 WHERE id IN (2001, 2002)").await;
        env.execute_sql("UPDATE clean.dst SET v = concat(v, ' ') WHERE id = 2003").await;
        assert_eq!(env.run_flow().await, "in=3000 out=3000 updated=3 unchanged=2997");
        env.execute_sql("INSERT INTO clean.dst VALUES (4294967297, 1, 'v1')").await;
        assert_eq!(env.run_flow().await, "in=3000 out=3000 unchanged=3000 deleted=1");
        assert_target_equals(env, SOURCE).await;
    })
    .await;
}

#[tokio::test]
async fn keys_that_collide_under_a_case_insensitive_collation_fail_the_run() {
    with_environment(Dialect::Mysql, async |env| {
        create_source(env).await;
        env.execute_sql(
            "CREATE TABLE clean.dst (id integer, part integer, v varchar(9) COLLATE utf8mb4_0900_ai_ci PRIMARY KEY)",
        )
        .await;
        env.publish_flow(&build_flow(COLUMNS, "v", "id: integer, part: integer, v: varchar(9)", "")).await;
        let collision = "INSERT INTO raw.src VALUES (0, 0, 'V2999')";
        env.execute_sql(collision).await;
        assert_contains_all(env.expect_run_failure().await, &["TARGET_CONSTRAINT"]);
        assert_eq!(env.count_rows("clean.dst").await, 0);
        env.execute_sql("DELETE FROM raw.src WHERE id = 0").await;
        env.run_flow().await;
        env.execute_sql(collision).await;
        assert_contains_all(env.expect_run_failure().await, &["TARGET_CONSTRAINT"]);
        assert_target_equals(env, &format!("{SOURCE} WHERE id > 0")).await;
    })
    .await;
}

#[tokio::test]
async fn max_deleted_applies_to_the_scope_and_to_each_partition() {
    for (rule, deleted_rows) in [("write: replace", "id > 1400"), (BY_PART, "part = 3 AND id > 1000")] {
        for_each_dialect(async |env| {
            load_target(env, rule).await;
            env.execute_sql(&format!("DELETE FROM raw.src WHERE {deleted_rows}")).await;
            assert_contains_all(env.expect_run_failure().await, &["TOO_MANY_DELETED"]);
            assert_eq!(env.count_rows("clean.dst").await, 3_000);
            env.run_cli("run d --allow-deletes").await.expect_success();
            assert_target_equals(env, SOURCE).await;
        })
        .await;
    }
}

#[tokio::test]
async fn a_rebuild_removes_the_rows_that_the_source_lacks() {
    for rule in ["write: upsert", "write: deduplication_key", BY_PART] {
        for_each_dialect(async |env| {
            load_target(env, rule).await;
            env.execute_sql("DELETE FROM raw.src WHERE part = 3; UPDATE raw.src SET v = 'new' WHERE id = 2001").await;
            env.run_request(DispatchRequest { rebuild: true, ..env.build_request() }).await;
            assert_target_equals(env, SOURCE).await;
        })
        .await;
    }
}

#[tokio::test]
async fn a_trigger_on_the_target_fires_once_for_each_inserted_row() {
    for_each_dialect(async |env| {
        create_source(env).await;
        env.execute_sql("CREATE TABLE clean.dst (id integer PRIMARY KEY, part integer, v text); CREATE TABLE clean.log (id integer)").await;
        env.execute_sql(env.choose_by_dialect(
            "CREATE FUNCTION clean.log_row() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO clean.log VALUES (NEW.id); RETURN NEW; END';
             CREATE TRIGGER log_row AFTER INSERT ON clean.dst FOR EACH ROW EXECUTE FUNCTION clean.log_row()",
            "CREATE TRIGGER clean.log_row AFTER INSERT ON clean.dst FOR EACH ROW INSERT INTO clean.log VALUES (NEW.id)",
        ))
        .await;
        env.publish_flow(&build_copy_flow(COLUMNS, "")).await;
        assert_eq!(env.run_flow().await, "in=3000 out=3000 inserted=3000");
        env.execute_sql("INSERT INTO raw.src SELECT -n, 0, 'new' FROM raw.numbers WHERE n <= 200").await;
        assert_eq!(env.run_flow().await, "in=3200 out=3200 inserted=200 unchanged=3000");
        assert_eq!(env.count_rows("clean.log").await, 3_200);
        assert_target_equals(env, SOURCE).await;
    })
    .await;
}
