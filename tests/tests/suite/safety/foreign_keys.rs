//! Foreign keys to and within a target.

use rulebound_core::Dialect;
use rulebound_tests::harness::{TestEnvironment, for_each_dialect, with_environment};

use crate::{assert_contains_all, build_copy_flow};

const COLUMNS: &str = "id: integer, code: integer";

async fn create_tables(env: &mut TestEnvironment) {
    env.execute_sql("CREATE TABLE raw.src (id integer, code integer); INSERT INTO raw.src VALUES (1, 10), (2, 20)")
        .await;
    env.execute_sql("CREATE TABLE clean.dst (id integer PRIMARY KEY, code integer UNIQUE); INSERT INTO clean.dst SELECT * FROM raw.src").await;
}

async fn create_child(env: &mut TestEnvironment, reference: &str, value: u32) {
    env.execute_sql(&format!("CREATE TABLE raw.child (v integer, FOREIGN KEY (v) REFERENCES clean.dst {reference})"))
        .await;
    env.execute_sql(&format!("INSERT INTO raw.child VALUES ({value})")).await;
}

async fn publish_with_cascade(env: &TestEnvironment, flow: &str) {
    let (flow, mut deployment) = env.build_source_files(flow);
    deployment.text = deployment.text.replace(".dst}", ".dst, allow_cascade: true}");
    let applied = env.clients.apply_flow(flow, deployment, false).await.unwrap();
    env.clients.compiler().unwrap().publish(applied.to_publish_request()).await.unwrap();
}

#[tokio::test]
async fn a_delete_that_would_cascade_is_refused_unless_the_binding_allows_it() {
    for (action, expected_rows) in [("CASCADE", &[][..]), ("SET NULL", &["NULL"])] {
        for_each_dialect(async |env| {
            create_tables(env).await;
            let replace = build_copy_flow(COLUMNS, "write: replace");
            env.publish_flow(&replace).await;
            create_child(env, &format!("(id) ON DELETE {action}"), 2).await;
            env.execute_sql("DELETE FROM raw.src WHERE id = 2").await;
            let expected = ["CASCADE_NOT_ALLOWED", &env.expand_schemas("raw.child"), "allow_cascade: true"];
            assert_contains_all(env.expect_run_failure().await, &expected);
            assert_contains_all(env.expect_publish_error(&replace).await, &expected);
            assert_contains_all(
                env.expect_publish_error(&build_copy_flow(COLUMNS, "write: partition_replace, partition: {by: code}"))
                    .await,
                &expected,
            );

            env.publish_flow(&build_copy_flow(COLUMNS, "write: upsert")).await;
            env.run_flow().await;
            assert_contains_all(env.run_cli("run d --rebuild").await.stderr, &expected);
            assert_eq!(env.execute_sql("SELECT v FROM raw.child").await, ["2"]);

            publish_with_cascade(env, &replace).await;
            assert_contains_all(env.run_flow().await, &["deleted=1"]);
            assert_eq!(env.execute_sql("SELECT v FROM raw.child").await, expected_rows);
        })
        .await;
    }
}

#[tokio::test]
async fn an_update_that_would_cascade_is_refused() {
    for_each_dialect(async |env| {
        create_tables(env).await;
        create_child(env, "(code) ON UPDATE CASCADE", 20).await;
        assert_contains_all(
            env.expect_publish_error(&build_copy_flow(COLUMNS, "write: upsert")).await,
            &["CASCADE_NOT_ALLOWED", "ON UPDATE"],
        );
        env.publish_flow(&build_copy_flow(COLUMNS, "write: deduplication_key")).await;
    })
    .await;
}

#[tokio::test]
async fn a_mysql_account_that_cannot_see_all_foreign_keys_does_not_delete() {
    with_environment(Dialect::Mysql, async |env| {
        create_tables(env).await;
        let replace = build_copy_flow(COLUMNS, "write: replace");
        env.publish_flow(&replace).await;
        create_child(env, "(id) ON DELETE CASCADE", 2).await;
        let user = env.prefix.clone();
        env.execute_sql(&format!(
            "DELETE FROM raw.src WHERE id = 2; CREATE USER {user} IDENTIFIED BY 'secret'; GRANT SELECT ON raw.src TO {user};
             GRANT ALL ON clean.* TO {user}; GRANT ALL ON state.* TO {user}"
        ))
        .await;
        let url = format!("mysql://{user}:secret@{}/", env.url.split(['@', '/']).nth(3).unwrap());
        env.configure_datasource(&url, "").await;
        assert_contains_all(env.expect_run_failure().await, &["MISSING_PRIVILEGE", "REFERENCES on *.*"]);
        assert_contains_all(env.expect_publish_error(&replace).await, &["MISSING_PRIVILEGE", "REFERENCES on *.*"]);
        env.execute_sql(&format!("GRANT REFERENCES ON *.* TO {user}")).await;
        env.configure_datasource(&url, "").await;
        assert_contains_all(env.expect_run_failure().await, &["CASCADE_NOT_ALLOWED"]);
        assert_eq!(env.count_rows("raw.child").await, 1);
        env.execute_sql(&format!("DROP USER {user}")).await;
    })
    .await;
}

#[tokio::test]
async fn a_target_that_references_itself_takes_rows_in_any_order() {
    for key in ["id", ""] {
        for_each_dialect(async |env| {
            env.execute_sql("CREATE TABLE raw.src (id integer, parent integer)").await;
            env.execute_sql("CREATE TABLE clean.dst (id integer PRIMARY KEY, parent integer, FOREIGN KEY (parent) REFERENCES clean.dst (id))").await;
            // A cycle in which each child comes before its parent.
            env.insert_generated_rows("raw.src", 1..=2_000, |n| format!("{n}|{}", n % 2_000 + 1)).await;
            let columns = "id: integer, parent: integer";
            env.publish_flow(&crate::build_flow(columns, key, columns, "write: replace, allow_empty: true")).await;
            assert_eq!(env.run_flow().await, "in=2000 out=2000 inserted=2000");

            env.execute_sql("INSERT INTO raw.src VALUES (3000, 3001)").await;
            assert_contains_all(env.expect_run_failure().await, &["TARGET_CONSTRAINT", "foreign key"]);
            env.execute_sql("INSERT INTO raw.src VALUES (3001, NULL)").await;
            assert_contains_all(env.run_flow().await, &["inserted=2 "]);
            if !key.is_empty() {
                // One row moves to a new parent, and the rest of the cycle is deleted.
                env.execute_sql("DELETE FROM raw.src WHERE id BETWEEN 2 AND 2000; UPDATE raw.src SET parent = 4000 WHERE id = 1").await;
                env.execute_sql("INSERT INTO raw.src VALUES (4000, 1)").await;
                assert_contains_all(env.run_flow().await, &["inserted=1 updated=1 unchanged=2 deleted=1999"]);
                assert_eq!(env.read_table("dst").await, ["1|4000", "3000|3001", "3001|NULL", "4000|1"]);
            }
            env.execute_sql("DELETE FROM raw.src WHERE id = 3001").await;
            assert_contains_all(env.expect_run_failure().await, &["TARGET_CONSTRAINT", "foreign key"]);
        })
        .await;
    }
}
