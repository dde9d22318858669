use rulebound_api::proto::DispatchRequest;
use rulebound_core::Dialect;
use rulebound_tests::harness::{Database, Server, TestEnvironment, for_each_dialect};

use crate::{assert_contains_all, build_copy_flow, build_flow};

const COLUMNS: &str = "id: integer, part: integer, v: text";

async fn prepare_source_and_target(env: &mut TestEnvironment, key: &str, rule: &str) {
    env.execute_sql("DROP TABLE IF EXISTS raw.src, clean.dst; CREATE TABLE raw.src (id integer, part integer, v text)")
        .await;
    env.publish_flow(&build_flow(COLUMNS, key, COLUMNS, rule)).await;
    env.execute_sql("INSERT INTO clean.dst VALUES (1, 1, 'same'), (2, 1, 'old'), (3, 1, 'gone'), (4, 2, 'apart')")
        .await;
    env.execute_sql("INSERT INTO raw.src VALUES (1, 1, 'same'), (2, 1, 'OLD'), (5, 1, NULL)").await;
}

#[tokio::test]
async fn each_strategy_writes_only_the_difference_and_is_idempotent() {
    let by_part = "write: partition_replace, partition: {by: part}";
    for_each_dialect(async |env| {
        for (key, rule, expected_counts, expected_rows) in [
            ("id", "write: upsert", "inserted=1 updated=1 unchanged=1", "1|1|same 2|1|OLD 3|1|gone 4|2|apart 5|1|NULL"),
            (
                "id",
                "write: deduplication_key",
                "inserted=1 unchanged=2",
                "1|1|same 2|1|old 3|1|gone 4|2|apart 5|1|NULL",
            ),
            ("id", "write: replace", "inserted=1 updated=1 unchanged=1 deleted=2", "1|1|same 2|1|OLD 5|1|NULL"),
            ("", "write: replace", "inserted=2 unchanged=1 deleted=3", "1|1|same 2|1|OLD 5|1|NULL"),
            ("id", by_part, "inserted=1 updated=1 unchanged=1 deleted=1", "1|1|same 2|1|OLD 4|2|apart 5|1|NULL"),
            ("", by_part, "inserted=2 unchanged=1 deleted=2", "1|1|same 2|1|OLD 4|2|apart 5|1|NULL"),
        ] {
            prepare_source_and_target(env, key, rule).await;
            assert_eq!(env.run_flow().await, format!("in=3 out=3 {expected_counts}"), "{rule}");
            assert_eq!(env.run_flow().await, "in=3 out=3 unchanged=3", "{rule}");
            assert_eq!(env.read_table("dst").await.join(" "), expected_rows, "{rule}");
        }
    })
    .await;
}

#[tokio::test]
async fn a_keyless_replace_preserves_duplicate_rows() {
    for_each_dialect(async |env| {
        prepare_source_and_target(env, "", "write: replace").await;
        env.execute_sql("INSERT INTO raw.src VALUES (1, 1, 'same'), (5, 1, '')").await;
        env.run_flow().await;
        assert_eq!(env.read_table("dst").await, ["1|1|same", "1|1|same", "2|1|OLD", "5|1|", "5|1|NULL"]);
    })
    .await;
}

#[tokio::test]
async fn an_empty_result_clears_the_target_only_with_allow_empty() {
    for_each_dialect(async |env| {
        prepare_source_and_target(env, "id", "write: replace, steps: [{filter: id < 0}]").await;
        assert_contains_all(env.expect_run_failure().await, &["EMPTY_RESULT", "allow_empty"]);
        assert_eq!(env.read_table("dst").await.len(), 4);
        prepare_source_and_target(env, "id", "write: replace, allow_empty: true, steps: [{filter: id < 0}]").await;
        assert_eq!(env.run_flow().await, "in=3 filtered=3 deleted=4");
    })
    .await;
}

/// Uses dedicated servers, because it changes global settings.
#[tokio::test]
async fn a_partition_window_does_not_depend_on_server_defaults() {
    for dialect in [Dialect::Postgres, Dialect::Mysql] {
        let server = Server::new(dialect.as_str()).await;
        let mut admin = Database::connect(&server.url).await;
        let zones = if dialect == Dialect::Postgres { ["America/Chicago", "Asia/Tokyo"] } else { ["-06:00", "+09:00"] };
        for (zone, declared_type) in zones.into_iter().flat_map(|zone| [(zone, "timestamptz"), (zone, "timestamp")]) {
            admin.fetch_rows(&match dialect {
                Dialect::Postgres => format!("ALTER ROLE postgres SET TimeZone = '{zone}'; ALTER ROLE postgres SET DateStyle = 'German'"),
                Dialect::Mysql => format!("SET GLOBAL time_zone = '{zone}', GLOBAL sql_mode = 'ANSI,NO_BACKSLASH_ESCAPES,PAD_CHAR_TO_FULL_LENGTH', GLOBAL sql_require_primary_key = 1, GLOBAL default_tmp_storage_engine = MyISAM"),
            })
            .await;
            let mut env = TestEnvironment::new(dialect, &server.url).await;
            let (native_type, utc) = if declared_type == "timestamp" {
                ("TIMESTAMP(6)", "")
            } else {
                (env.choose_by_dialect("timestamptz", "timestamp"), "+00:00")
            };
            env.execute_sql(&format!("CREATE TABLE raw.src (id integer PRIMARY KEY, at {native_type}); CREATE TABLE clean.dst (id integer PRIMARY KEY, at {native_type})")).await;
            env.execute_sql(&format!(
                "INSERT INTO raw.src VALUES (1, '2024-05-01 23:30:00{utc}'), (2, '2024-05-02 00:30:00{utc}')"
            ))
            .await;
            env.execute_sql(&format!(
                "INSERT INTO clean.dst VALUES (8, '2024-05-02 00:00:00{utc}'), (9, '2024-05-03 12:00:00{utc}')"
            ))
            .await;
            let rule = format!(
                "write: partition_replace, parameters: {{a: {declared_type}, b: {declared_type}}}, partition: {{column: at, from: a, to: b}}"
            );
            env.publish_flow(&build_copy_flow(&format!("id: integer, at: {declared_type}"), &rule)).await;
            for (day, expected_ids) in [(1, "1 8 9"), (2, "1 2 9"), (3, "1 2"), (1, "1 2")] {
                let parameters = [("a", day), ("b", day + 1)]
                    .map(|(name, day)| (name.into(), format!("2024-05-0{day}T00:00:00{utc}")));
                env.run_request(DispatchRequest { parameters: parameters.into(), ..env.build_request() }).await;
                assert_eq!(
                    env.execute_sql("SELECT id FROM clean.dst ORDER BY id").await.join(" "),
                    expected_ids,
                    "{zone} {declared_type} {day}"
                );
            }
        }
        if dialect == Dialect::Mysql {
            admin.fetch_rows("SET GLOBAL binlog_format = STATEMENT").await;
            let env = TestEnvironment::new(dialect, &server.url).await;
            assert_contains_all(
                env.expect_publish_error(&build_copy_flow("id: integer", "")).await,
                &["UNSUPPORTED_DATASOURCE", "binlog_format"],
            );
        }
    }
}

#[tokio::test]
async fn a_parameter_of_each_ordered_type_bounds_a_window() {
    for (ty, [before, from, inside, to]) in [
        ("time", ["08:00:00", "09:10:05", "12:00:00.5", "19:10:05"]),
        ("date", ["2019-10-04", "2019-10-05", "2019-10-06", "2019-10-07"]),
        ("bigint", ["9007199254740992", "9007199254740993", "9007199254740994", "9007199254740995"]),
        ("decimal(30,20)", ["1", "1.00000000000000000001", "1.00000000000000000002", "1.00000000000000000003"]),
        ("double", ["0.3", "0.30000000000000004", "0.4", "1e300"]),
        ("text", ["A", "B", "a", "b"]),
    ] {
        for_each_dialect(async |env| {
            let native_type = ty.replace("time", "time(6)").replace("double", "double precision");
            env.execute_sql(&format!("CREATE TABLE raw.src (id integer, v {native_type})")).await;
            env.execute_sql(&format!("INSERT INTO raw.src VALUES (1, '{before}'), (2, '{from}'), (3, '{inside}'), (4, '{to}')")).await;
            let rule = format!("write: partition_replace, parameters: {{a: '{ty}', b: '{ty}'}}, partition: {{column: v, from: a, to: b}}");
            env.publish_flow(&build_copy_flow(&format!("id: integer, v: '{ty}'"), &rule)).await;
            env.execute_sql("INSERT INTO clean.dst SELECT id + 10, v FROM raw.src").await;
            let parameters = [("a", from), ("b", to)].map(|(name, value)| (name.into(), value.into()));
            env.run_request(DispatchRequest { parameters: parameters.into(), ..env.build_request() }).await;
            assert_eq!(env.execute_sql("SELECT id FROM clean.dst ORDER BY id").await, ["2", "3", "11", "14"], "{ty}");
        })
        .await;
    }
}
