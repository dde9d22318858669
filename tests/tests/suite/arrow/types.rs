//! Edge values of every type survive the bulk scan and the bulk insert.

use rulebound_core::Dialect;
use rulebound_tests::harness::{TestEnvironment, for_each_dialect, with_environment};

use super::{assert_same_rows, assert_target_equals, create_numbers};
use crate::{assert_contains_all, build_copy_flow};

/// The native type, the declared type, and SQL literals.
type ColumnCase = (&'static str, &'static str, &'static [&'static str]);

#[rustfmt::skip]
const COMMON_CASES: &[ColumnCase] = &[
    ("boolean", "boolean", &["TRUE", "FALSE"]),
    ("smallint", "smallint", &["-32768", "32767"]),
    ("bigint", "bigint", &["-9223372036854775808", "9223372036854775807", "0"]),
    ("decimal(65,0)", "decimal(65,0)", &["99999999999999999999999999999999999999999999999999999999999999999", "-99999999999999999999999999999999999999999999999999999999999999999", "10000"]),
    ("decimal(65,30)", "decimal(65,30)", &["-0.000000000000000000000000000001", "12345678901234567890123456789012345.123456789012345678901234567891", "0"]),
    ("decimal(9,2)", "decimal(9,2)", &["-0.01", "9999999.99", "-10000.10"]),
    ("double precision", "double", &["1e23", "-1.7976931348623157e308", "5e-324", "0.30000000000000004"]),
    ("date", "date", &["'0001-01-01'", "'9999-12-31'", "'1969-12-31'", "'1582-10-10'"]),
    ("time(6)", "time", &["'00:00:00'", "'23:59:59.999999'"]),
    ("TIMESTAMP(6)", "timestamp", &["'0001-01-01 00:00:00'", "'9999-12-31 23:59:59.999999'", "'1969-12-31 23:59:59.000001'"]),
    ("text", "text", &["''", "'it''s \\ \"q\" ? $1 \\N'", "'é😀\t\n\r '", "'NULL'"]),
    ("char(5)", "text", &["'ab'", "''", "' é'"]),
];

#[rustfmt::skip]
const POSTGRES_CASES: &[ColumnCase] = &[
    ("real", "double", &["0.1", "3.4028235e38", "1e-45", "16777216"]),
    ("numeric", "decimal(20,4)", &["1.5000", "-100000000.0001"]),
    ("timestamptz", "timestamptz", &["'0001-01-01 00:00:00+00'", "'9999-12-31 23:59:59.999999+00'"]),
    ("raw.size", "text", &["'small'", "'é'"]),
    ("raw.quantity", "integer", &["1", "2147483647"]),
    ("json", "json", &["'{\"a\": [1, \"é\"]}'", "'null'"]),
    ("jsonb", "json", &["'{\"a\": 1.50, \"b\": 1e30}'", "'\"\\n\"'", "'null'"]),
    ("uuid", "uuid", &["'00000000-0000-0000-0000-000000000000'", "'ffffffff-0123-4567-89ab-cdefffffffff'"]),
    ("bytea", "binary", &["''", "'\\x00ff5c27'"]),
];

#[rustfmt::skip]
const MYSQL_CASES: &[ColumnCase] = &[
    ("float", "double", &["0.1", "3.40282e38", "1e-30"]),
    ("bigint unsigned", "decimal(20,0)", &["0", "18446744073709551615"]),
    ("int unsigned", "bigint", &["4294967295"]),
    ("mediumint", "integer", &["-8388608", "8388607"]),
    ("int(6) zerofill", "bigint", &["42", "0"]),
    ("decimal(6,2) zerofill", "decimal(6,2)", &["1.5"]),
    ("timestamp(6) NULL", "timestamptz", &["'1971-01-01 00:00:01'", "'2037-12-31 23:59:59.999999'"]),
    ("enum('2', '1', 'é')", "text", &["'1'", "'2'", "'é'"]),
    ("varchar(9) COLLATE utf8mb4_general_ci", "text", &["'é€'"]),
    ("json", "json", &["'{\"a\": [1, 1.5, \"é\\n\"]}'", "'null'"]),
    ("char(36)", "uuid", &["'ffffffff-0123-4567-89ab-cdefffffffff'"]),
    ("blob", "binary", &["''", "x'00ff5c27'"]),
    ("binary(2)", "binary", &["x'0000'", "x'ff20'"]),
];

#[tokio::test]
async fn edge_values_of_every_type_are_copied_and_compared_exactly() {
    for_each_dialect(async |env| {
        create_numbers(env, 1).await;
        if env.dialect == Dialect::Postgres {
            env.execute_sql("CREATE TYPE raw.size AS ENUM ('small', 'é'); CREATE DOMAIN raw.quantity AS integer").await;
        }
        let cases = [COMMON_CASES, env.choose_by_dialect(POSTGRES_CASES, MYSQL_CASES)].concat();
        let (mut native_columns, mut declared_columns) = (String::new(), String::from("id: integer"));
        let mut projection = String::new();
        for (index, (native, declared, _)) in cases.iter().enumerate() {
            // MySQL returns binary values as bytes, which need not be UTF-8.
            let function = if *declared == "binary" && env.dialect == Dialect::Mysql { "hex" } else { "" };
            projection += &format!(", {function}(v{index})");
            native_columns += &format!(", v{index} {native}");
            declared_columns += &format!(", v{index}: '{declared}'");
        }
        for table in ["raw.src", "clean.dst"] {
            env.execute_sql(&format!("CREATE TABLE {table} (id integer PRIMARY KEY{native_columns})")).await;
        }
        env.publish_flow(&build_copy_flow(&declared_columns, "")).await;
        for (offset, expected_counts) in [(0, "inserted=1200"), (0, "unchanged=1200"), (1, "updated=1200")] {
            let format_row = |id: usize| {
                let values = cases
                    .iter()
                    .map(|(_, _, values)| *values.get((id + offset) % (values.len() + 1)).unwrap_or(&"NULL"));
                format!("({id}, {})", values.collect::<Vec<_>>().join(", "))
            };
            let rows: Vec<String> = (0..1_200).map(format_row).collect();
            env.execute_sql(&format!("DELETE FROM raw.src; INSERT INTO raw.src VALUES {}", rows.join(", "))).await;
            assert_eq!(env.run_flow().await, format!("in=1200 out=1200 {expected_counts}"));
            let actual_rows = env.execute_sql(&format!("SELECT id{projection} FROM clean.dst ORDER BY id")).await;
            let expected_rows = env.execute_sql(&format!("SELECT id{projection} FROM raw.src ORDER BY id")).await;
            assert_same_rows(&actual_rows, &expected_rows, expected_counts);
        }
    })
    .await;
}

async fn publish_text_flow(env: &mut TestEnvironment) {
    create_numbers(env, 1_200).await;
    let text_type = env.choose_by_dialect("text", "longtext");
    env.execute_sql(&format!(
        "CREATE TABLE raw.src (id integer, v {text_type}); INSERT INTO raw.src SELECT n, 'v' FROM raw.numbers"
    ))
    .await;
    env.execute_sql(&format!("CREATE TABLE clean.dst (id integer PRIMARY KEY, v {text_type})")).await;
    env.publish_flow(&build_copy_flow("id: integer, v: text", "")).await;
}

#[tokio::test]
async fn values_of_several_megabytes_are_copied_and_compared_exactly() {
    for_each_dialect(async |env| {
        publish_text_flow(env).await;
        env.execute_sql("UPDATE raw.src SET v = repeat('é''\\x', 1000000) WHERE id IN (1100, 1101)").await;
        assert_eq!(env.run_flow().await, "in=1200 out=1200 inserted=1200");
        env.execute_sql("UPDATE raw.src SET v = concat(v, 'y') WHERE id = 1101").await;
        assert_eq!(env.run_flow().await, "in=1200 out=1200 updated=1 unchanged=1199");
        assert_target_equals(env, "SELECT * FROM raw.src").await;
    })
    .await;
}

#[tokio::test]
async fn a_result_larger_than_max_allowed_packet_is_split_into_statements() {
    with_environment(Dialect::Mysql, async |env| {
        publish_text_flow(env).await;
        env.execute_sql("UPDATE raw.src SET v = repeat('x', @@max_allowed_packet DIV 60) WHERE id > 1130").await;
        assert_contains_all(env.run_flow().await, &["inserted=1200"]);
        assert_eq!(
            env.count_rows("clean.dst AS t JOIN raw.src AS s ON s.id = t.id AND md5(s.v) = md5(t.v)").await,
            1_200
        );
    })
    .await;
}
