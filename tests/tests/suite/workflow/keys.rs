//! Target keys: distinct rows are never merged, and no row is written twice.

use rulebound_core::Dialect;
use rulebound_tests::harness::{for_each_dialect, with_environment};

use crate::{assert_contains_all, build_copy_flow, build_flow};

#[tokio::test]
async fn a_null_key_is_never_written() {
    for_each_dialect(async |env| {
        env.execute_sql(
            "CREATE TABLE raw.src (id varchar(5), v integer); INSERT INTO raw.src VALUES (NULL, 5), ('a', 1)",
        )
        .await;
        env.execute_sql("CREATE TABLE clean.dst (id varchar(5) UNIQUE, v integer)").await;
        env.publish_flow(&build_copy_flow("id: text, v: integer", "")).await;
        assert_contains_all(env.expect_run_failure().await, &["ROWS_FAILED", "null_value in `id`"]);
        for policy in ["reject", "warn"] {
            env.publish_flow(&build_copy_flow("id: text, v: integer", &format!("on_misfit: {policy}"))).await;
            assert_contains_all(env.run_flow().await, &["rejected=1"]);
            assert_eq!(env.read_table("dst").await, ["a|1"]);
        }
    })
    .await;
}

#[tokio::test]
async fn duplicate_keys_fail_on_an_empty_and_a_non_empty_target() {
    for_each_dialect(async |env| {
        let columns = "id: integer, v: text, t: integer";
        env.execute_sql("CREATE TABLE raw.src (id integer, v text, t integer); INSERT INTO raw.src VALUES (1, 'old', 1), (1, 'new', 2)").await;
        env.publish_flow(&build_copy_flow(columns, "")).await;
        let empty_target_error = env.expect_run_failure().await;
        env.execute_sql("INSERT INTO clean.dst VALUES (1, 'kept', 0)").await;
        assert_eq!((env.expect_run_failure().await, env.read_table("dst").await), (empty_target_error.clone(), vec!["1|kept|0".into()]));
        assert_contains_all(empty_target_error, &["DUPLICATE_KEY"]);
        env.publish_flow(&build_copy_flow(columns, "steps: [{deduplicate: {by: id, order_by: t desc}}]")).await;
        assert_eq!((env.run_flow().await, env.read_table("dst").await), ("in=2 deduplicated=1 out=1 updated=1".into(), vec!["1|new|2".into()]));
    })
    .await;
}

#[tokio::test]
async fn keys_that_collide_after_deduplication_are_detected() {
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (id text); INSERT INTO raw.src VALUES ('1'), ('01')").await;
        env.publish_flow(&build_flow(
            "id: text",
            "id",
            "id: integer",
            "steps: [{deduplicate: {by: id}}, {cast: {column: id, to: integer}}]",
        ))
        .await;
        assert_contains_all(env.expect_run_failure().await, &["DUPLICATE_KEY"]);
    })
    .await;
}

#[tokio::test]
async fn a_violation_of_a_second_unique_index_changes_no_row() {
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer, sku varchar(5)); INSERT INTO raw.src VALUES (2, 'S')").await;
        let columns = build_copy_flow("id: integer, sku: varchar(5)", "");
        env.publish_flow(&columns).await;
        env.execute_sql("INSERT INTO clean.dst VALUES (1, 'S'); CREATE UNIQUE INDEX by_sku ON clean.dst (sku)").await;
        for _compiled_before_then_after_the_index in 0..2 {
            assert_contains_all(env.expect_run_failure().await, &["TARGET_CONSTRAINT"]);
            assert_eq!(env.read_table("dst").await, ["1|S"]);
            env.publish_flow(&columns).await;
        }
    })
    .await;
}

#[tokio::test]
async fn composite_keys_compare_by_code_point() {
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (a varchar(5), b integer, v integer)").await;
        env.execute_sql("INSERT INTO raw.src VALUES ('a', 1, 0), ('A', 1, 0), ('á', 1, 0), ('a ', 1, 0), ('a', 2, 0), ('ß', 1, 0), ('ss', 1, 0)").await;
        let columns = "a: varchar(5), b: integer, v: integer";
        env.publish_flow(&build_flow(columns, "b, a", columns, "steps: [{deduplicate: {by: [a, b]}}]")).await;
        assert_eq!(env.run_flow().await, "in=7 out=7 inserted=7");
        env.execute_sql("UPDATE raw.src SET v = 1 WHERE b = 2").await;
        assert_eq!(env.run_flow().await, "in=7 out=7 updated=1 unchanged=6");
    })
    .await;
}

#[tokio::test]
async fn a_non_binary_collation_never_merges_two_keys() {
    for (dialect, ty, other) in [
        (Dialect::Mysql, "varchar(5) COLLATE utf8mb4_0900_ai_ci", "ABC"),
        (Dialect::Mysql, "varchar(5) COLLATE utf8mb4_bin", "abc "),
        (Dialect::Postgres, "varchar(5) COLLATE clean.loose", "ABC"),
    ] {
        with_environment(dialect, async |env| {
            if dialect == Dialect::Postgres {
                env.execute_sql(
                    "CREATE COLLATION clean.loose (provider = icu, locale = 'und-u-ks-level2', deterministic = false)",
                )
                .await;
            }
            env.execute_sql(&format!(
                "CREATE TABLE clean.dst (id {ty} PRIMARY KEY, v integer); INSERT INTO clean.dst VALUES ('abc', 1)"
            ))
            .await;
            env.execute_sql("CREATE TABLE raw.src (id varchar(5), v integer); INSERT INTO raw.src VALUES ('abc', 2)")
                .await;
            env.publish_flow(&build_copy_flow("id: text, v: integer", "")).await;
            assert_eq!(env.run_flow().await, "in=1 out=1 updated=1");
            env.execute_sql(&format!("UPDATE raw.src SET id = '{other}', v = 3")).await;
            assert_contains_all(env.expect_run_failure().await, &["TARGET_CONSTRAINT"]);
            assert_eq!(env.read_table("dst").await, ["abc|2"]);
        })
        .await;
    }
}

#[tokio::test]
async fn the_key_requires_a_unique_index_on_exactly_its_columns() {
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (id varchar(9), v integer)").await;
        let dialect_indexes = env.choose_by_dialect(
            &[
                "CREATE UNIQUE INDEX i ON clean.dst (id) WHERE v > 0",
                "ALTER TABLE clean.dst ADD UNIQUE (id) DEFERRABLE",
            ][..],
            &["CREATE UNIQUE INDEX i ON clean.dst (id(3))"],
        );
        let common_indexes = [
            "CREATE INDEX i ON clean.dst (id)",
            "CREATE UNIQUE INDEX i ON clean.dst (id, v)",
            "CREATE UNIQUE INDEX i ON clean.dst ((lower(id)))",
        ];
        for index in common_indexes.iter().chain(dialect_indexes) {
            env.execute_sql(&format!(
                "DROP TABLE IF EXISTS clean.dst; CREATE TABLE clean.dst (id varchar(9), v integer); {index}"
            ))
            .await;
            assert_contains_all(
                env.expect_publish_error(&build_copy_flow("id: text, v: integer", "")).await,
                &["no primary key or unique constraint on exactly `id`"],
            );
        }
        env.execute_sql("CREATE UNIQUE INDEX bare ON clean.dst (id)").await;
        env.publish_flow(&build_copy_flow("id: text, v: integer", "")).await;
    })
    .await;
}
