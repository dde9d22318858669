//! `TARGET_SHARED` across metadata stores, and between a partitioned table and its partitions.

use rulebound_core::Dialect;
use rulebound_tests::harness::{TestEnvironment, for_each_dialect, with_environment};

use super::publish_with_bindings;
use crate::{assert_contains_all, build_copy_flow};

async fn publish_writer(env: &TestEnvironment, name: &str, strategy: &str, table: &str) {
    let replacements = [("deployment: d", &*format!("deployment: {name}")), (".dst}", &*format!(".{table}}}"))];
    publish_with_bindings(env, &build_copy_flow("id: integer", &format!("write: {strategy}")), &replacements).await;
}

async fn assert_target_shared(env: &TestEnvironment, arguments: &str, other: &str) {
    let output = env.run_cli(&format!("run {arguments}")).await;
    assert_eq!(output.code, 3, "{output:?}");
    assert_contains_all(output.stderr, &["TARGET_SHARED", &format!("rulebound revoke {other}")]);
}

#[tokio::test]
async fn a_deployment_of_another_store_does_not_delete_rows_of_a_shared_target() {
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer); INSERT INTO raw.src VALUES (1)").await;
        publish_writer(env, "first", "upsert", "dst").await;
        env.run_cli("run first").await.expect_success();
        env.execute_sql("UPDATE raw.src SET id = 2").await;
        let other_store = TestEnvironment::attach(env.dialect, &env.url, env.prefix.clone()).await;
        publish_writer(&other_store, "second", "replace", "dst").await;
        assert_target_shared(&other_store, "second", "first").await;
        assert_target_shared(&other_store, "second --allow-deletes", "first").await;
        assert_eq!(env.read_table("dst").await, ["1"]);

        // A dispatched revocation releases the table.
        env.run_cli("revoke first").await.expect_success();
        assert_eq!(env.run_cli("run first").await.code, 3);
        other_store.run_cli("run second").await.expect_success();

        // A takeover excludes the earlier writer.
        publish_writer(env, "third", "upsert", "dst").await;
        assert_target_shared(env, "third", "second").await;
        env.run_cli("run third --rebuild --allow-deletes").await.expect_success();
        assert_target_shared(&other_store, "second", "third").await;

        // Renaming within one store needs no dispatch, and moving to another table releases the old one.
        env.run_cli("revoke third").await.expect_success();
        for table in ["dst", "moved"] {
            publish_writer(env, "renamed", "replace", table).await;
            env.run_cli("run renamed").await.expect_success();
        }
        other_store.run_cli("run second").await.expect_success();
    })
    .await;
}

#[tokio::test]
async fn a_partition_and_its_parent_are_one_target() {
    for [kept_table, replaced_table] in [["part", "dst"], ["dst", "part"]] {
        with_environment(Dialect::Postgres, async |env| {
            env.execute_sql(
                "CREATE TABLE raw.src (id integer); INSERT INTO raw.src VALUES (1);
                 CREATE TABLE clean.dst (id integer PRIMARY KEY) PARTITION BY RANGE (id);
                 CREATE TABLE clean.part PARTITION OF clean.dst DEFAULT",
            )
            .await;
            publish_writer(env, "first", "upsert", kept_table).await;
            env.run_cli("run first").await.expect_success();
            env.execute_sql("UPDATE raw.src SET id = 2").await;
            let other_store = TestEnvironment::attach(env.dialect, &env.url, env.prefix.clone()).await;
            for (store, name) in [(&*env, "second"), (&other_store, "third")] {
                publish_writer(store, name, "replace", replaced_table).await;
                assert_target_shared(store, name, "first").await;
            }
            env.run_cli("run first").await.expect_success();
            assert_eq!(env.read_table("dst").await, ["1", "2"]);
        })
        .await;
    }
}

#[tokio::test]
async fn a_run_of_an_unpublished_deployment_names_the_deployment() {
    for_each_dialect(async |env| {
        assert_contains_all(env.run_cli("run d").await.stdout, &["d: failed, not committed"]);
    })
    .await;
}
