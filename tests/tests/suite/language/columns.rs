//! Native column types as sources and targets.

use rulebound_core::{
    Dialect,
    Dialect::{Mysql, Postgres},
};
use rulebound_tests::harness::{TestEnvironment, for_each_dialect, with_environment};

use crate::{assert_contains_all, build_copy_flow, build_flow};

/// The dialect, native type, declared type, SQL literals and expected target values. The other values are misfits.
type ColumnCase = (Dialect, &'static str, &'static str, &'static [&'static str], &'static [&'static str]);

#[rustfmt::skip]
const SOURCE_CASES: &[ColumnCase] = &[
    (Mysql, "bigint unsigned", "bigint", &["1", "18446744073709551615"], &["1"]),
    (Mysql, "bigint unsigned", "decimal(20,0)", &["18446744073709551615"], &["18446744073709551615"]),
    (Mysql, "int unsigned", "bigint", &["4294967295"], &["4294967295"]),
    (Mysql, "tinyint(1)", "boolean", &["0", "1", "2", "-1", "NULL"], &["false", "true", "NULL"]),
    (Mysql, "float(7,2)", "double", &["19.99", "-0.01"], &["1.999e1", "-1e-2"]),
    (Mysql, "double(5,2)", "double", &["1.14", "-0.01", "-999.99"], &["1.14e0", "-1e-2", "-9.9999e2"]),
    (Mysql, "double(30,10)", "double", &["1234567.8901234567"], &["1.2345678901234567e6"]),
    (Mysql, "double unsigned", "double", &["0.30000000000000004"], &["3.0000000000000004e-1"]),
    (Postgres, "real", "double", &["19.99", "'NaN'", "'Infinity'", "'-0'"], &["1.999e1", "0e0"]),
    (Mysql, "tinyint(1)", "smallint", &["2"], &["2"]),
    (Mysql, "int(5) zerofill", "varchar(5)", &["2134", "123456"], &["02134"]),
    (Mysql, "int(5) zerofill", "integer", &["2134"], &["2134"]),
    (Mysql, "char(5)", "text", &["'a '"], &["a"]),
    (Mysql, "enum('b','a')", "text", &["'a'"], &["a"]),
    (Mysql, "varchar(9) CHARSET latin1", "text", &["'Müller €'"], &["Müller €"]),
    (Mysql, "varchar(9) CHARSET utf8mb3", "varchar(2)", &["'é'", "'abc'"], &["é"]),
    (Mysql, "date", "date", &["'2024-02-29'", "'0000-00-00'", "'2024-00-05'", "'2023-02-30'", "NULL"], &["2024-02-29", "NULL"]),
    (Mysql, "timestamp NULL", "timestamp", &["'2024-01-31 10:00:00'", "'0000-00-00 00:00:00'", "NULL"], &["2024-01-31 10:00:00", "NULL"]),
    (Mysql, "datetime NOT NULL", "timestamp", &["'2024-01-31 10:00:00'", "'0000-00-00 00:00:00'"], &["2024-01-31 10:00:00"]),
    (Mysql, "timestamp NULL", "timestamptz", &["'2024-10-27 00:30:00'", "0"], &["2024-10-27 00:30:00"]),
    (Mysql, "time", "time", &["'10:00:00'", "'25:00:00'", "'-01:00:00'"], &["10:00:00"]),
    (Mysql, "char(36)", "uuid", &["'550E8400-e29b-41d4-a716-446655440000'", "'x'"], &["550e8400-e29b-41d4-a716-446655440000"]),
    (Mysql, "decimal(5,1) unsigned", "decimal(9,3)", &["1.5"], &["1.500"]),
    (Mysql, "json", "json", &["'{\"a\":[1,2.50]}'", "'null'"], &["{\"a\": [1, 2.5]}", "null"]),
    (Mysql, "varbinary(4)", "binary", &["x'4100'"], &["A\0"]),
    (Postgres, "char(5)", "text", &["'a '"], &["a"]),
    (Postgres, "raw.mood", "text", &["'a'"], &["a"]),
    (Postgres, "raw.nested", "decimal(5,2)", &["1.5", "'NaN'"], &["1.50"]),
    (Postgres, "numeric", "decimal(5,2)", &["1.5", "1.005", "1000", "'NaN'", "'Infinity'"], &["1.50"]),
    (Postgres, "double precision", "double", &["0.5", "'NaN'", "'-Infinity'"], &["5e-1"]),
    (Postgres, "date", "date", &["'2024-02-29'", "'infinity'", "'0044-03-15 BC'", "'10000-01-01'"], &["2024-02-29"]),
    (Postgres, "time", "time", &["'10:00'", "'24:00'"], &["10:00:00"]),
    (Postgres, "smallint", "bigint not null", &["7", "NULL"], &["7"]),
    (Postgres, "json", "json", &["'{\"a\":[1,2.5]}'", "'null'"], &["{\"a\": [1, 2.5]}", "null"]),
    (Postgres, "bytea", "binary", &["'\\x4100'"], &["\\x4100"]),
];

#[rustfmt::skip]
const TARGET_CASES: &[ColumnCase] = &[
    (Mysql, "varchar(3)", "text", &["'é😀x'", "'abc  '"], &["é😀x"]),
    (Mysql, "tinytext", "text", &["'a'", "repeat('é', 128)"], &["a"]),
    (Mysql, "char(3)", "text", &["'a'", "'a '"], &["a"]),
    (Mysql, "enum('x','it''s')", "text", &["'it''s'", "'2'", "'X'"], &["it's"]),
    (Mysql, "tinyint unsigned", "smallint", &["255", "256", "-1"], &["255"]),
    (Mysql, "mediumint", "integer", &["8388607", "8388608"], &["8388607"]),
    (Mysql, "decimal(5,2) unsigned", "decimal(5,2)", &["1", "-1"], &["1.00"]),
    (Mysql, "datetime", "timestamp", &["'1999-12-31 23:59:59'", "'1999-12-31 23:59:59.5'"], &["1999-12-31 23:59:59"]),
    (Mysql, "timestamp NULL", "timestamptz", &["'2024-10-27 00:30:00'", "'1970-01-01 00:00:00'", "'2040-01-01 00:00:00'"], &["2024-10-27 00:30:00"]),
    (Mysql, "float unsigned", "double", &["19.99", "-1"], &["19.99"]),
    (Mysql, "double unsigned", "double", &["0.30000000000000004", "-1"], &["3.0000000000000004e-1"]),
    (Mysql, "integer NOT NULL", "integer", &["1", "NULL"], &["1"]),
    (Postgres, "varchar(3)", "text", &["'é😀x'", "'abc  '"], &["é😀x"]),
    (Postgres, "char(3)", "text", &["'a'", "'a '"], &["a  "]),
    (Postgres, "raw.mood", "text", &["'a'", "'A'"], &["a"]),
    (Postgres, "raw.nested", "decimal(5,2)", &["1.5"], &["1.50"]),
    (Postgres, "timestamp(0)", "timestamp", &["'1999-12-31 23:59:59'", "'1999-12-31 23:59:59.5'"], &["1999-12-31 23:59:59"]),
    (Postgres, "json", "json", &["'{\"a\": 1}'"], &["{\"a\": 1}"]),
    (Postgres, "bigint", "integer", &["1"], &["1"]),
];

async fn assert_column_cases(cases: &[ColumnCase], build_ddl: fn(&str, &str) -> String) {
    for_each_dialect(async |env| {
        if env.dialect == Postgres {
            env.execute_sql("CREATE TYPE raw.mood AS ENUM ('b', 'a'); CREATE DOMAIN raw.price AS numeric(5,2); CREATE DOMAIN raw.nested AS raw.price").await;
        }
        for (_, native_type, declared_type, values, expected) in cases.iter().filter(|case| case.0 == env.dialect).collect::<Vec<_>>() {
            let default_type = match *declared_type {
                "timestamp" | "timestamptz" => "TIMESTAMP(6)",
                "double" => "double precision",
                other => other,
            };
            env.execute_sql(&format!("DROP TABLE IF EXISTS raw.src, clean.dst; {}", build_ddl(native_type, default_type))).await;
            for (id, value) in values.iter().enumerate() {
                env.execute_sql(&format!("INSERT INTO raw.src VALUES ({id}, {value})")).await;
            }
            for strategy in ["upsert", "replace"] {
                let rule = build_copy_flow(&format!("id: integer, v: '{declared_type}'"), &format!("on_misfit: quarantine, write: {strategy}"));
                env.publish_flow(&if strategy == "replace" { rule.replace("key: [id], ", "") } else { rule }).await;
                for _ in 0..2 {
                    let counts = env.run_request(env.build_request()).await.counts.unwrap();
                    assert_eq!((counts.rows_quarantined as usize, counts.rows_updated + counts.rows_deleted), (values.len() - expected.len(), 0), "{native_type}");
                    assert_eq!(env.execute_sql("SELECT v FROM clean.dst ORDER BY id").await, *expected, "{native_type}");
                }
            }
        }
    })
    .await;
}

#[tokio::test]
async fn a_source_value_is_read_exactly_or_is_a_misfit() {
    assert_column_cases(SOURCE_CASES, |native_type, _| format!("CREATE TABLE raw.src (id integer, v {native_type})"))
        .await;
}

#[tokio::test]
async fn a_target_gets_a_value_exactly_or_it_is_a_misfit() {
    assert_column_cases(TARGET_CASES, |native_type, default_type| format!("CREATE TABLE raw.src (id integer, v {default_type}); CREATE TABLE clean.dst (id integer PRIMARY KEY, v {native_type})")).await;
}

#[tokio::test]
async fn a_target_that_would_round_or_lose_characters_is_refused() {
    for (dialect, native_type, declared_type, expected_message) in [
        (Mysql, "varchar(9) CHARSET latin1", "text", "convert it to utf8mb4"),
        (Mysql, "varchar(9) CHARSET utf8mb3", "text", "convert it to utf8mb4"),
        (Mysql, "double(5,2)", "double precision", "double(5,2)"),
        (Mysql, "float(5,2)", "double precision", "change the column to DOUBLE, FLOAT or DECIMAL"),
        (Postgres, "json", "text", "text cannot be cast to json; change the column's type to text"),
        (Postgres, "numeric(5,2)", "decimal(5,3)", "declare it decimal(5,2)"),
        (Postgres, "integer", "decimal(2,1)", "declare it integer"),
        (Postgres, "date", "timestamp", "declare it date"),
    ] {
        with_environment(dialect, async |env| {
            env.execute_sql(&format!("CREATE TABLE raw.src (id integer, v {declared_type}); CREATE TABLE clean.dst (id integer PRIMARY KEY, v {native_type})")).await;
            assert_contains_all(env.expect_publish_error(&build_copy_flow(&format!("id: integer, v: '{declared_type}'"), "")).await, &["BINDING_MISMATCH", expected_message]);
        })
        .await;
    }
}

#[tokio::test]
async fn special_characters_in_column_names_are_quoted() {
    for_each_dialect(async |env| {
        let names = ["Body Mass (g)", "select", "it's ?", "$1; --", "outcome", "c0", "größe"];
        env.execute_sql(&format!("CREATE TABLE raw.src (id integer, {})", names.map(|name| format!("\"{name}\" integer DEFAULT 1")).join(", "))).await;
        env.execute_sql("INSERT INTO raw.src (id) VALUES (1), (2)").await;
        let columns = format!("id: integer, {}", names.map(|name| format!("\"{name}\": integer")).join(", "));
        env.publish_flow(&build_copy_flow(&columns, "steps: [{assert: '\"Body Mass (g)\" + \"select\" > id', on_failure: quarantine}, {deduplicate: {by: [id, \"it's ?\"]}}]")).await;
        assert_eq!(env.run_flow().await, "in=2 rejected=1 out=1 inserted=1 quarantined=1");
        env.execute_sql("UPDATE raw.src SET \"$1; --\" = 5").await;
        env.run_flow().await;
        assert_eq!(env.read_table("dst").await, ["1|1|1|1|5|1|1|1"]);
    })
    .await;
}

#[tokio::test]
async fn unsigned_and_latin1_columns_are_converted_before_evaluation() {
    with_environment(Mysql, async |env| {
        env.execute_sql(
            "CREATE TABLE raw.src (id int unsigned, v varchar(9) CHARSET latin1); INSERT INTO raw.src VALUES (1, 'é')",
        )
        .await;
        env.publish_flow(&build_copy_flow(
            "id: bigint, v: text",
            "steps: [{derive: {id: id - 2}}, {regex_replace: {column: v, pattern: é, with: 😀}}]",
        ))
        .await;
        env.run_flow().await;
        assert_eq!(env.read_table("dst").await, ["-1|😀"]);
    })
    .await;
}

#[tokio::test]
async fn a_keyless_replace_compares_at_the_precision_of_the_target() {
    for (declared_type, native_type, stored, new) in [
        ("decimal(9,2)", "decimal(12,4)", "1.2345", "1.23"),
        ("integer", "decimal(12,2)", "1.40", "1"),
        ("decimal(4,2)", "decimal(12,2)", "12345", "1.5"),
        ("integer", "bigint", "5000000000", "1"),
        ("double", "double precision", "-1.2345678901234567e100", "-1.2345678901234569e100"),
    ] {
        for_each_dialect(async |env| {
            let source = declared_type.replace("double", native_type);
            env.execute_sql(&format!("CREATE TABLE raw.src (v {source}); INSERT INTO raw.src VALUES ({new})")).await;
            env.execute_sql(&format!(
                "CREATE TABLE clean.dst (v {native_type}); INSERT INTO clean.dst VALUES ({stored})"
            ))
            .await;
            env.publish_flow(&build_flow(
                &format!("v: '{declared_type}'"),
                "",
                &format!("v: '{declared_type}'"),
                "write: replace",
            ))
            .await;
            let runs = [env.run_flow().await, env.run_flow().await];
            assert_eq!(runs, ["in=1 out=1 inserted=1 deleted=1", "in=1 out=1 unchanged=1"], "{native_type}");
        })
        .await;
    }
}

#[tokio::test]
async fn a_key_with_a_domain_or_default_expression_is_matched_and_deleted() {
    for_each_dialect(async |env| {
        env.execute_sql(env.choose_by_dialect(
            "CREATE TYPE clean.letter AS ENUM ('a', 'b', 'c', 'd'); CREATE DOMAIN clean.grade AS clean.letter;
             CREATE DOMAIN clean.known AS integer NOT NULL DEFAULT 0;
             CREATE TABLE clean.dst (k clean.grade PRIMARY KEY, n clean.known, other clean.known)",
            "CREATE TABLE clean.dst (other char(1), k varchar(1) DEFAULT (lower(other)) PRIMARY KEY, n integer NOT NULL)",
        ))
        .await;
        env.execute_sql("INSERT INTO clean.dst (k, n) VALUES ('a', 0), ('b', 0)").await;
        env.execute_sql("CREATE TABLE raw.src (k text, n integer); INSERT INTO raw.src VALUES ('b', 1), ('c', 1), ('d', NULL)").await;
        env.publish_flow(&build_flow("k: text, n: integer", "k", "k: text, n: integer", "write: replace, on_misfit: reject")).await;
        assert_eq!(env.run_flow().await, "in=3 rejected=1 out=2 inserted=1 updated=1 deleted=1");
    })
    .await;
}

#[tokio::test]
async fn a_character_without_a_unicode_mapping_is_a_misfit() {
    for (rule, is_streamed) in [("", false), (", incremental: {cursor: id}", true)] {
        with_environment(Dialect::Mysql, async |env| {
            env.execute_sql("CREATE TABLE raw.src (id integer, a varchar(9) CHARSET sjis, b text CHARSET ucs2, c text CHARSET tis620)").await;
            env.execute_sql("INSERT INTO raw.src VALUES (1, 'あ?', '?', 'ก'), (2, x'8740', '', ''), (3, NULL, NULL, NULL), (5, '', '', x'61db')").await;
            env.publish_flow(&build_copy_flow("id: integer, a: text, b: text, c: text", &format!("on_misfit: quarantine{rule}"))).await;
            assert_eq!(env.run_flow().await, "in=4 rejected=2 out=2 inserted=2 quarantined=2");
            // MySQL warns about an unpaired surrogate, and a warning fails a streamed read.
            env.execute_sql("INSERT INTO raw.src VALUES (6, '', x'D800', '')").await;
            match is_streamed {
                true => assert_contains_all(env.expect_run_failure().await, &["not exact"]),
                false => assert_contains_all(env.run_flow().await, &["quarantined=3"]),
            }
            assert_eq!(env.read_table("dst").await, ["1|あ?|?|ก", "3|NULL|NULL|NULL"]);
        })
        .await;
    }
}

#[tokio::test]
async fn an_escape_that_jsonb_refuses_is_a_misfit() {
    with_environment(Postgres, async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer, j json); CREATE TABLE clean.dst (id integer PRIMARY KEY, j jsonb)").await;
        env.execute_sql(r#"INSERT INTO raw.src VALUES (1, '"\ud83d\ude00 \u00e9 \\ud800\n"'), (2, '"\ud83d"'), (3, '"\uDE00"'), (4, '"\u0000"')"#).await;
        env.publish_flow(&build_copy_flow("id: integer, j: json", "on_misfit: quarantine")).await;
        assert_eq!(env.run_flow().await, "in=4 rejected=3 out=1 inserted=1 quarantined=3");
        assert_eq!(env.read_table("dst").await, [r#"1|"😀 é \\ud800\n""#]);
    })
    .await;
}

#[tokio::test]
async fn a_tinyint_that_is_not_a_boolean_is_quarantined_as_stored() {
    for target_dialect in Dialect::ALL {
        with_environment(Mysql, async |source| {
            source.execute_sql("CREATE TABLE raw.src (id integer, v tinyint(1)); INSERT INTO raw.src VALUES (1, 1), (2, 2), (3, -1), (4, 0)").await;
            let flow = build_copy_flow("id: integer, v: boolean", "on_misfit: quarantine, steps: [{assert: id > 1, on_failure: quarantine}]");
            let assert_quarantined = async |env: &mut TestEnvironment| {
                env.publish_flow(&flow).await;
                env.run_flow().await;
                assert_eq!(env.read_table("dst").await, ["4|false"]);
                let query = format!("SELECT source_row -> '{}', cause FROM clean.quarantine", env.choose_by_dialect("v", "$.v"));
                let mut rows = env.execute_sql(&query).await;
                rows.sort();
                assert_eq!(rows, ["-1|does_not_fit", "2|does_not_fit", "true|assertion_failed"]);
            };
            assert_quarantined(source).await;
            with_environment(*target_dialect, async |target| {
                target.use_remote_source(source).await;
                assert_quarantined(target).await;
            })
            .await;
        })
        .await;
    }
}

#[tokio::test]
async fn a_generated_key_column_takes_the_source_values() {
    for_each_dialect(async |env| {
        let identity = env.choose_by_dialect("GENERATED ALWAYS AS IDENTITY", "AUTO_INCREMENT");
        env.execute_sql(&format!("CREATE TABLE clean.dst (id integer {identity} PRIMARY KEY, v text)")).await;
        env.execute_sql(
            "CREATE TABLE raw.src (id integer, v text); INSERT INTO raw.src VALUES (0, 'a'), (7, 'b'), (8, 'c')",
        )
        .await;
        env.publish_flow(&build_copy_flow("id: integer, v: text", "write: replace")).await;
        env.run_flow().await;
        env.execute_sql("UPDATE raw.src SET v = 'x' WHERE id = 7; UPDATE raw.src SET id = 9 WHERE id = 8").await;
        assert_eq!(env.run_flow().await, "in=3 out=3 inserted=1 updated=1 unchanged=1 deleted=1");
        assert_eq!(env.read_table("dst").await, ["0|a", "7|x", "9|c"]);
    })
    .await;
}

#[tokio::test]
async fn an_identity_column_outside_the_key_is_refused() {
    with_environment(Postgres, async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer, n integer); CREATE TABLE clean.dst (id integer PRIMARY KEY, n integer NOT NULL)").await;
        let flow = build_copy_flow("id: integer, n: integer", "");
        env.publish_flow(&flow).await;
        env.execute_sql("ALTER TABLE clean.dst ALTER n ADD GENERATED ALWAYS AS IDENTITY").await;
        assert_contains_all(env.expect_run_failure().await, &["SCHEMA_DRIFT", "`n` is now computed"]);
        assert_contains_all(env.expect_publish_error(&flow).await, &["BINDING_MISMATCH", "cannot be updated", "GENERATED BY DEFAULT"]);
    })
    .await;
}
