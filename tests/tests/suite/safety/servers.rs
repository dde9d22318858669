//! Common server configurations: search paths, read-only accounts, standbys, timeouts and packet limits.

use rulebound_core::Dialect;
use rulebound_tests::harness::{Database, Server, TestEnvironment, for_each_dialect, get_server_url, with_environment};

use super::build_rule_request;
use crate::{assert_contains_all, build_copy_flow};

fn build_account_url(url: &str, user: &str) -> String {
    let (scheme, address) = (url.split_once("://").unwrap().0, url.split_once('@').unwrap().1);
    format!("{scheme}://{user}:secret@{}", address.trim_end_matches("mysql"))
}

#[tokio::test]
async fn defaults_checks_and_views_may_call_unqualified_functions() {
    with_environment(Dialect::Postgres, async |env| {
        env.execute_sql(
            "CREATE FUNCTION raw.inner_value() RETURNS integer LANGUAGE sql AS 'SELECT 7';
             CREATE FUNCTION raw.outer_value() RETURNS integer LANGUAGE plpgsql AS 'BEGIN RETURN inner_value(); END';
             CREATE VIEW raw.src AS SELECT raw.outer_value() AS id, CAST('ab' AS text) AS t;
             CREATE TABLE clean.dst (id integer PRIMARY KEY CHECK (id = raw.outer_value()), t text, d integer DEFAULT raw.outer_value())",
        )
        .await;
        env.configure_datasource(&env.expand_schemas(&format!("{}?options=-csearch_path%3D{{raw}}", env.url)), "").await;
        for options in ["write: replace", "incremental: {cursor: id}"] {
            env.execute_sql("DELETE FROM clean.dst").await;
            env.publish_flow(&build_copy_flow("id: integer, t: text", &format!("{options}, steps: [{{derive: {{t: upper(t)}}}}]"))).await;
            env.run_flow().await;
            assert_eq!(env.read_table("dst").await, ["7|AB|7"]);
        }
        env.run_cli(&env.expand_schemas("profile shop raw.src")).await.expect_success();

        // An overload must never shadow a built-in function.
        env.execute_sql("CREATE FUNCTION raw.upper(varchar) RETURNS text LANGUAGE sql AS $$SELECT 'overloaded'$$").await;
        assert_contains_all(env.expect_run_failure().await, &["42883", "inner_value()", "qualify"]);
    })
    .await;
}

#[tokio::test]
async fn errors_name_their_cause() {
    with_environment(Dialect::Postgres, async |env| {
        env.execute_sql("CREATE MATERIALIZED VIEW raw.src AS SELECT 5 AS id").await;
        env.execute_sql("CREATE TABLE clean.dst (id integer PRIMARY KEY) PARTITION BY RANGE (id)").await;
        env.publish_flow(&build_copy_flow("id: integer", "write: upsert")).await;
        assert_contains_all(env.expect_run_failure().await, &["TARGET_CONSTRAINT", "no partition", "table `dst`"]);
        env.execute_sql("REFRESH MATERIALIZED VIEW raw.src WITH NO DATA").await;
        assert_contains_all(env.expect_run_failure().await, &["REFRESH MATERIALIZED VIEW", "\"src\""]);
    })
    .await;
    with_environment(Dialect::Mysql, async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer); INSERT INTO raw.src VALUES (5)").await;
        env.execute_sql("CREATE TABLE clean.dst (id integer PRIMARY KEY) PARTITION BY RANGE (id) (PARTITION p VALUES LESS THAN (1))").await;
        env.publish_flow(&build_copy_flow("id: integer", "write: upsert")).await;
        assert_contains_all(env.expect_run_failure().await, &["TARGET_CONSTRAINT", "no partition"]);
        let user = env.prefix.clone();
        env.execute_sql(&format!("CREATE USER {user} IDENTIFIED BY 'secret' ACCOUNT LOCK")).await;
        env.configure_datasource(&build_account_url(&env.url, &user), "").await;
        let failed = env.run_cli("run d").await;
        assert_eq!(failed.code, 2);
        assert_contains_all(failed.stderr, &["account is locked"]);
        env.execute_sql(&format!("DROP USER {user}")).await;
    })
    .await;
}

const LOAD_AND_CHECK: &str = "flow: f
datasets: {src: {columns: {id: integer}}, a: {key: id, columns: {id: integer}}, b: {key: id, columns: {id: integer}}}
rules:
  full: {from: src, into: a}
  incremental: {from: src, into: b, incremental: {cursor: id}}
  quality: {from: src, checks: [{row_count: {}}]}";

#[tokio::test]
async fn a_read_only_account_needs_no_state_schema() {
    for_each_dialect(async |env| {
        let mut source = TestEnvironment::new(env.dialect, &get_server_url(env.dialect)).await;
        let user = source.prefix.clone();
        source.execute_sql("CREATE TABLE raw.src (id integer); INSERT INTO raw.src VALUES (1)").await;
        source
            .execute_sql(&env.choose_by_dialect(
                format!("CREATE ROLE {user} LOGIN PASSWORD 'secret'; GRANT USAGE ON SCHEMA {{raw}} TO {user}"),
                format!("CREATE USER {user} IDENTIFIED BY 'secret'"),
            ))
            .await;
        source.execute_sql(&format!("GRANT SELECT ON raw.src TO {user}")).await;
        source.url = build_account_url(&env.url, &user);
        env.use_remote_source(&source).await;
        env.publish_flow(LOAD_AND_CHECK).await;
        for command in ["run d --request-id first", "run d --request-id first", "preview d", "prune d"] {
            env.run_cli(command).await.expect_success();
        }
        assert_eq!(
            (env.read_table("a").await, env.read_table("b").await),
            (vec!["1".to_owned()], vec!["1".to_owned()])
        );
        let schemas = "information_schema.schemata WHERE schema_name = '{state}'";
        assert_eq!(source.count_rows(schemas).await, 0);

        let other_server = Server::new(env.dialect.as_str()).await;
        source.url.clone_from(&other_server.url);
        env.use_remote_source(&source).await;
        assert_contains_all(
            env.expect_request_failure(build_rule_request(env, "quality")).await,
            &["WRONG_DATASOURCE"],
        );
        source.drop_schemas().await;
        env.execute_sql(&format!("DROP USER {user}")).await;
    })
    .await;
}

#[tokio::test]
async fn a_standby_is_a_source_and_its_promotion_gets_a_full_run() {
    let primary = Server::new("postgres").await;
    let mut source = TestEnvironment::new(Dialect::Postgres, &primary.url).await;
    source.execute_sql("CREATE TABLE raw.src (id integer); INSERT INTO raw.src VALUES (1)").await;
    source.publish_flow(&build_copy_flow("id: integer", "write: upsert")).await;
    // Delays the PostgreSQL checkpoint that follows the promotion.
    source.execute_sql("ALTER SYSTEM SET checkpoint_timeout = '1d'").await;
    let standby = primary.create_standby().await;
    source.configure_datasource(&standby.url, "").await;
    assert_contains_all(source.expect_run_failure().await, &["DATASOURCE_UNAVAILABLE", "standby"]);
    source.url.clone_from(&standby.url);

    with_environment(Dialect::Postgres, async |env| {
        env.use_remote_source(&source).await;
        env.publish_flow(&LOAD_AND_CHECK.replace("into: a}", "into: a, incremental: changes}")).await;
        env.run_cli("run d").await.expect_success();
        for rule in ["full", "incremental"] {
            assert!(env.run_request(build_rule_request(env, rule)).await.incremental, "{rule}");
        }
        let mut promoted = Database::connect(&standby.url).await;
        promoted.fetch_rows("SELECT pg_promote()").await;
        for rule in ["full", "incremental"] {
            assert_contains_all(env.run_request(build_rule_request(env, rule)).await.full_because, &["replaced"]);
        }
    })
    .await;
}

#[tokio::test]
async fn mysql_timeouts_and_packet_limits_are_not_reported_as_outages() {
    let server = Server::new("mysql").await;
    let mut env = TestEnvironment::new(Dialect::Mysql, &server.url).await;
    env.execute_sql("SET GLOBAL wait_timeout = 1, GLOBAL net_read_timeout = 1, GLOBAL max_allowed_packet = 65536")
        .await;
    let mut source = TestEnvironment::new(Dialect::Postgres, &get_server_url(Dialect::Postgres)).await;
    source
        .execute_sql("CREATE TABLE raw.base (id integer, t text); CREATE TABLE raw.delay AS SELECT 0 AS seconds")
        .await;
    source
        .execute_sql(
            "CREATE VIEW raw.src AS SELECT * FROM raw.base WHERE (SELECT concat(pg_sleep(seconds)) = '' FROM raw.delay)",
        )
        .await;
    source.insert_generated_rows("raw.base", 1..=20_000, |n| format!("{n}|{n:0100}")).await;
    env.use_remote_source(&source).await;
    env.publish_flow(&build_copy_flow(
        "id: integer, t: text",
        "incremental: {cursor: id, lookback: 1000000}, on_misfit: quarantine",
    ))
    .await;
    source.execute_sql("UPDATE raw.delay SET seconds = 3").await;
    assert_eq!(env.run_flow().await, "in=20000 out=20000 inserted=20000");
    // The list of changed groups is longer than a packet.
    source.execute_sql("UPDATE raw.delay SET seconds = 0; UPDATE raw.base SET id = id + 100000").await;
    assert_eq!(env.run_flow().await, "in=20000 out=20000 inserted=20000");

    source.execute_sql("INSERT INTO raw.base VALUES (200000, repeat('x', 3000000))").await;
    let failed = env.run_cli("run d").await;
    assert_eq!(failed.code, 1);
    assert_contains_all(failed.stderr, &["max_allowed_packet", "65536"]);
    source.drop_schemas().await;
}

#[tokio::test]
async fn postgres_timeouts_do_not_end_a_run() {
    with_environment(Dialect::Postgres, async |env| {
        let mut source = TestEnvironment::new(Dialect::Postgres, &env.url).await;
        source.execute_sql("CREATE TABLE raw.src (id integer); INSERT INTO raw.src VALUES (1)").await;
        env.use_remote_source(&source).await;
        env.publish_flow(&build_copy_flow("id: integer", "write: upsert")).await;
        // `transaction_timeout` exists from version 17.
        let settings = env.execute_sql("SELECT name FROM pg_settings WHERE name ~ '^(statement|transaction|idle_in_transaction_session)_timeout'").await;
        let options: Vec<String> = settings.iter().map(|name| format!("-c{name}%3D2s")).collect();
        let url = format!("{}?options={}", env.url, options.join("%20"));
        let remote = format!("[datasources.remote]\nurl = \"{url}\"\nlock_timeout = \"3m\"");
        env.configure_datasource(&url, &remote).await;

        // The target's session is idle for longer than the runner's own limit of 60 seconds.
        let lock = source.expand_schemas("BEGIN; LOCK TABLE raw.src");
        source.database.fetch_rows(&lock).await;
        let release = source.execute_sql("SELECT pg_sleep(63); COMMIT");
        assert_eq!(tokio::join!(env.run_flow(), release).0, "in=1 out=1 inserted=1");
        source.drop_schemas().await;
    })
    .await;
}

#[tokio::test]
async fn the_lineage_key_is_not_sent_in_plain_text_beyond_loopback() {
    with_environment(Dialect::Postgres, async |env| {
        let lineage = "[lineage]\nurl = \"http://lineage.invalid/api\"\napi_key = \"secret\"\n";
        std::fs::write(env.resolve_path("rulebound.toml"), lineage).unwrap();
        assert_contains_all(env.run_cli("runs").await.stderr, &["INVALID_CONFIG", "`lineage.api_key` in plain text"]);
    })
    .await;
}
