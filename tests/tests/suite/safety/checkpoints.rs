//! An incremental run is full whenever its checkpoint no longer describes the source or the target.

use rulebound_tests::harness::{TestEnvironment, for_each_dialect};

use crate::{assert_contains_all, build_copy_flow};

const COLUMNS: &str = "id: integer, v: text, version: integer";

/// Creates backups of both tables after the first run. The last change reverts one row to its backed-up value.
async fn run_three_times(env: &mut TestEnvironment, incremental: &str) {
    env.execute_sql("CREATE TABLE raw.src (id integer, v text, version integer)").await;
    env.insert_generated_rows("raw.src", 1..=1_000, |n| format!("{n}|old|{n}")).await;
    env.publish_flow(&build_copy_flow("id: integer, v: text", &format!("incremental: {incremental}")).replacen(
        "id: integer, v: text",
        COLUMNS,
        1,
    ))
    .await;
    env.run_flow().await;
    let like = env.choose_by_dialect("(LIKE clean.dst INCLUDING ALL)", "LIKE clean.dst");
    env.execute_sql(&format!("CREATE TABLE clean.backup {like}; INSERT INTO clean.backup SELECT * FROM clean.dst"))
        .await;
    env.execute_sql("CREATE TABLE raw.backup AS SELECT * FROM raw.src").await;
    for change in ["v = 'new', version = 2000 + id WHERE id IN (500, 501)", "v = 'old', version = 3000 WHERE id = 501"]
    {
        env.execute_sql(&format!("UPDATE raw.src SET {change}")).await;
        assert!(env.run_request(env.build_request()).await.incremental);
    }
}

async fn assert_full_run(env: &mut TestEnvironment, reason: &str) {
    assert_contains_all(env.run_request(env.build_request()).await.full_because, &[reason]);
    assert_eq!(
        env.execute_sql("SELECT id, v FROM clean.dst ORDER BY id").await,
        env.execute_sql("SELECT id, v FROM raw.src ORDER BY id").await
    );
    assert!(env.run_request(env.build_request()).await.incremental);
}

#[tokio::test]
async fn a_target_restored_from_an_older_copy_gets_a_full_run() {
    for restore in [
        "DROP TABLE clean.dst; ALTER TABLE clean.backup RENAME TO {schema}dst",
        "TRUNCATE clean.dst; INSERT INTO clean.dst SELECT * FROM clean.backup",
        "DELETE FROM clean.dst; INSERT INTO clean.dst SELECT * FROM clean.backup",
    ] {
        for_each_dialect(async |env| {
            run_three_times(env, "{cursor: version}").await;
            env.execute_sql(&restore.replace("{schema}", env.choose_by_dialect("", "clean."))).await;
            assert_full_run(env, "the target was replaced").await;
        })
        .await;
    }
}

#[tokio::test]
async fn a_source_that_was_created_again_gets_a_full_run() {
    for_each_dialect(async |env| {
        run_three_times(env, "{cursor: version}").await;
        for value in ["first", "second"] {
            env.execute_sql(&format!(
                "CREATE TABLE raw.copy AS SELECT * FROM raw.src; UPDATE raw.copy SET v = '{value}'; DROP TABLE raw.src;
                 CREATE TABLE raw.src AS SELECT * FROM raw.copy; DROP TABLE raw.copy"
            ))
            .await;
            assert_full_run(env, "the source or a column of it was replaced").await;
        }
    })
    .await;
}

#[tokio::test]
async fn source_rows_restored_from_an_older_copy_are_read_again() {
    for_each_dialect(async |env| {
        run_three_times(env, "{cursor: version}").await;
        env.execute_sql("DELETE FROM raw.src; INSERT INTO raw.src SELECT * FROM raw.backup").await;
        assert_contains_all(env.run_flow().await, &["updated=1 "]);
        assert_eq!(env.count_rows("clean.dst WHERE v = 'old'").await, 1_000);
    })
    .await;
}

#[tokio::test]
async fn a_table_under_a_source_view_that_was_created_again_gets_a_full_run() {
    for_each_dialect(async |env| {
        for (value, reason) in [("first", "the target has no position"), ("second", "was replaced")] {
            env.execute_sql("DROP VIEW IF EXISTS raw.src; DROP TABLE IF EXISTS raw.base").await;
            env.execute_sql("CREATE TABLE raw.base (id integer, v text, version integer); CREATE VIEW raw.src AS SELECT * FROM raw.base").await;
            env.insert_generated_rows("raw.base", 1..=10, |n| format!("{n}|{value}|{n}")).await;
            env.publish_flow(&build_copy_flow(COLUMNS, "incremental: {cursor: version}")).await;
            assert_full_run(env, reason).await;
        }
    })
    .await;
}
