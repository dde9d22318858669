//! On a server outside UTC, views and column defaults use its time zone, and the rule's own values stay exact.

use rulebound_api::proto::DispatchRequest;
use rulebound_core::Dialect;
use rulebound_plan::documents::Backend;
use rulebound_tests::harness::{Database, Server, TestEnvironment, build_flow, with_environment};

use crate::{assert_contains_all, build_copy_flow};

/// Both are 01:30:00.5 in New York.
const OVERLAP: [&str; 2] = ["2024-11-03 05:30:00.5", "2024-11-03 06:30:00.5"];
/// The previous day in New York, and a local time that New York skips.
const MARCH_INSTANT: &str = "2024-03-10 02:30:00";

/// MySQL's zone tables are empty by default, so this inserts New York's transitions of 2024.
const SET_MYSQL_TIME_ZONE: &str = "INSERT INTO mysql.time_zone VALUES (1, 'N');
    INSERT INTO mysql.time_zone_name VALUES ('America/New_York', 1);
    INSERT INTO mysql.time_zone_transition_type VALUES (1, 0, -18000, 0, 'EST'), (1, 1, -14400, 1, 'EDT');
    INSERT INTO mysql.time_zone_transition VALUES (1, 1710054000, 1), (1, 1730613600, 0);
    SET GLOBAL time_zone = 'America/New_York'";

/// The test's own session stays in UTC, which the driver requests.
async fn check_server_in_new_york(dialect: Dialect) {
    let server = Server::new(dialect.as_str()).await;
    let mut admin = Database::connect(&server.url).await;
    if dialect == Dialect::Postgres {
        admin.fetch_rows("ALTER SYSTEM SET TimeZone = 'America/New_York'").await;
        admin.fetch_rows("SELECT pg_reload_conf(), pg_sleep(0.2)").await;
    } else {
        admin.fetch_rows(SET_MYSQL_TIME_ZONE).await;
    }
    check_views(&mut TestEnvironment::new(dialect, &server.url).await).await;
    for backend in Backend::ALL {
        let mut env = TestEnvironment::new(dialect, &server.url).await;
        env.backend = Some(*backend);
        check_writes(&mut env).await;
    }
}

#[tokio::test]
async fn postgres_views_and_defaults_use_the_server_time_zone() {
    check_server_in_new_york(Dialect::Postgres).await;
}

#[tokio::test]
async fn mysql_views_and_defaults_use_the_server_time_zone() {
    check_server_in_new_york(Dialect::Mysql).await;
}

async fn assert_same_rows(env: &mut TestEnvironment, columns: &str) {
    let expected = env.execute_sql(&format!("SELECT {columns} FROM raw.src ORDER BY {columns}")).await;
    let actual = env.execute_sql(&format!("SELECT {columns} FROM clean.dst ORDER BY {columns}")).await;
    assert_eq!(actual, expected, "{}", env.describe_engine());
}

async fn check_views(env: &mut TestEnvironment) {
    env.backend = Some(Backend::Arrow);
    let (instant, [first, second]) = (env.choose_by_dialect("timestamptz", "timestamp(6)"), OVERLAP);
    env.execute_sql(&format!(
        "CREATE TABLE raw.events (id {instant} PRIMARY KEY, n integer);
         CREATE VIEW raw.src AS SELECT id, n, date(id) AS day FROM raw.events;
         CREATE TABLE clean.dst (id {instant} PRIMARY KEY, n integer, day date)"
    ))
    .await;
    for options in ["write: replace", "incremental: {cursor: id, lookback: 1s}"] {
        env.execute_sql("DELETE FROM clean.dst; DELETE FROM raw.events").await;
        env.execute_sql(&format!("INSERT INTO raw.events VALUES ('{MARCH_INSTANT}', 0), ('{first}', 1)")).await;
        env.publish_flow(&build_copy_flow("id: timestamptz, n: integer, day: date", options)).await;
        assert_eq!(env.run_flow().await, "in=2 out=2 inserted=2", "{options}");
        env.execute_sql(&format!("INSERT INTO raw.events VALUES ('{second}', 2)")).await;
        let expected_input = if options.starts_with("incremental") { "in=2 " } else { "in=3 " };
        assert_contains_all(env.run_flow().await, &[expected_input, "inserted=1"]);
        assert_same_rows(env, "id, n").await;
        let days = env.execute_sql("SELECT day FROM clean.dst ORDER BY n").await;
        assert_eq!(days, ["2024-03-09", "2024-11-03", "2024-11-03"], "{options}");
    }
    env.run_cli(&env.expand_schemas("profile shop raw.src")).await.expect_success();
}

/// Recreates the target with `columns`, and a default of the local time.
async fn create_target(env: &mut TestEnvironment, columns: &str) {
    let local_time = env.choose_by_dialect("timestamp", "datetime");
    env.execute_sql(&format!(
        "DROP TABLE IF EXISTS clean.dst; CREATE TABLE clean.dst ({columns}, loaded_at {local_time} DEFAULT CURRENT_TIMESTAMP)"
    ))
    .await;
}

async fn assert_local_defaults(env: &mut TestEnvironment) {
    let utc_rows = "clean.dst WHERE loaded_at NOT BETWEEN now() - INTERVAL '6' HOUR AND now() - INTERVAL '3' HOUR";
    assert_eq!(env.count_rows(utc_rows).await, 0, "{}", env.describe_engine());
}

async fn check_writes(env: &mut TestEnvironment) {
    let (instant, [first, second]) = (env.choose_by_dialect("timestamptz", "timestamp(6)"), OVERLAP);
    let columns = "id: timestamptz, at: timestamptz, n: integer";
    env.execute_sql(&format!("CREATE TABLE raw.src (id {instant} PRIMARY KEY, at {instant}, n integer)")).await;
    for row_count in [2, 3_000] {
        create_target(env, &format!("id {instant} PRIMARY KEY, at {instant}, n integer")).await;
        // Pairs of keys that are one hour apart, and have the same local time.
        let rows = (0..row_count).map(|n| format!("('2024-11-03 0{}:30:00.{:06}', '{first}', {n})", 5 + n % 2, n / 2));
        let rows = rows.collect::<Vec<_>>().join(", ");
        env.execute_sql(&format!("DELETE FROM raw.src; INSERT INTO raw.src VALUES {rows}")).await;
        env.publish_flow(&build_copy_flow(columns, "write: replace")).await;
        env.run_flow().await;
        assert_same_rows(env, "id, at, n").await;
        env.execute_sql(&format!(
            "DELETE FROM raw.src WHERE n = 0; UPDATE raw.src SET at = '{second}' WHERE n = 1;
             INSERT INTO raw.src VALUES ('{MARCH_INSTANT}', NULL, -1)"
        ))
        .await;
        assert_contains_all(env.run_flow().await, &["inserted=1", "updated=1", "deleted=1"]);
        assert_same_rows(env, "id, at, n").await;
        assert_local_defaults(env).await;
    }

    // The window holds only the second instant of the overlap.
    let window = "write: partition_replace, parameters: {a: timestamptz, b: timestamptz}, partition: {column: at, from: a, to: b}";
    for (key, constraint) in [("", ""), ("id", "PRIMARY KEY")] {
        create_target(env, &format!("id {instant} {constraint}, at {instant}, n integer")).await;
        env.execute_sql(&format!(
            "DELETE FROM raw.src; INSERT INTO raw.src VALUES ('{first}', '{first}', 1), ('{second}', '{second}', 2);
             INSERT INTO clean.dst (id, at, n) VALUES ('{first}', '{first}', 1), ('{MARCH_INSTANT}', '{second}', 3)"
        ))
        .await;
        env.publish_flow(&build_flow(columns, key, columns, window)).await;
        let parameters = [("a", 6), ("b", 7)].map(|(name, hour)| (name.into(), format!("2024-11-03T0{hour}:00:00Z")));
        env.run_request(DispatchRequest { parameters: parameters.into(), ..env.build_request() }).await;
        assert_same_rows(env, "id, at, n").await;
    }

    create_target(env, "n integer PRIMARY KEY").await;
    env.publish_flow(&build_flow("n: integer", "n", "n: integer", "write: upsert")).await;
    assert_eq!(env.run_flow().await, "in=2 out=2 inserted=2");
    assert_local_defaults(env).await;
}

#[tokio::test]
async fn an_unprivileged_role_gets_its_own_time_zone() {
    with_environment(Dialect::Postgres, async |env| {
        let role = format!("{}_role", env.prefix);
        env.execute_sql(&format!(
            "CREATE TABLE raw.src AS SELECT 1 AS id;
             CREATE TABLE clean.dst (id integer PRIMARY KEY, zone text DEFAULT current_setting('TimeZone'));
             CREATE ROLE {role} LOGIN PASSWORD 'p@ss/word'; ALTER ROLE {role} SET TimeZone = 'Asia/Tokyo';
             GRANT pg_read_all_data, pg_write_all_data TO {role}; CREATE SCHEMA {}_state AUTHORIZATION {role}",
            env.prefix
        ))
        .await;
        let url = format!("postgres://{role}:p%40ss%2Fword@{}", env.url.split_once('@').unwrap().1);
        env.configure_datasource(&url, "").await;
        env.publish_flow(&build_copy_flow("id: integer", "write: upsert")).await;
        env.run_flow().await;
        assert_eq!(env.read_table("dst").await, ["1|Asia/Tokyo"]);
        env.execute_sql(&format!("DROP OWNED BY {role} CASCADE; DROP ROLE {role}")).await;
    })
    .await;
}
