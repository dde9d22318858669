//! Values on which the engines' native behaviour differs. Expected results are literals, independent of the oracle.

use rulebound_tests::harness::{TestEnvironment, for_each_dialect};
use serde_json::json;

/// Returns the result of `step` for each input, or `!cause` if the row fails.
async fn evaluate_step(env: &mut TestEnvironment, step: &str, ty: &str, inputs: &[&str]) -> Vec<String> {
    env.execute_sql(
        "DROP TABLE IF EXISTS raw.src, clean.dst, clean.quarantine; CREATE TABLE raw.src (id integer, v text)",
    )
    .await;
    env.insert_rows(
        "raw.src",
        &inputs
            .iter()
            .zip(0..)
            .map(|(input, id)| vec![Some(id.to_string()), Some(input.to_string())])
            .collect::<Vec<_>>(),
    )
    .await;
    env.publish_flow(&crate::build_flow(
        "id: integer, v: text",
        "id",
        &format!("id: integer, v: \"{ty}\""),
        &format!("steps: [{{{step}, on_failure: quarantine}}]"),
    ))
    .await;
    env.run_flow().await;
    let mut rows = env.execute_sql("SELECT id, v FROM clean.dst").await;
    rows.extend(
        env.execute_sql(&format!(
            "SELECT source_row ->> '{}', '!' || cause FROM clean.quarantine",
            env.choose_by_dialect("id", "$.id")
        ))
        .await,
    );
    rows.sort_by_key(|row| row.split_once('|').unwrap().0.parse::<usize>().unwrap());
    rows.iter().map(|row| row.split_once('|').unwrap().1.into()).collect()
}

type Cases = &'static [(&'static str, &'static str)];
const INVALID: &str = "!invalid_value";

#[rustfmt::skip]
const CASTS: &[(&str, &str, Cases)] = &[
    ("integer", "", &[("42", "42"), (" 12 ", "12"), ("+5", "5"), ("12.0", "12"), ("4x", INVALID), ("", INVALID), ("1e3", INVALID), ("0x1F", INVALID), ("1_000", INVALID),
        ("3000000000", INVALID), ("12\n", INVALID), ("٣", INVALID), ("2.5", INVALID), ("1,234", INVALID)]),
    ("bigint", "", &[("9223372036854775807", "9223372036854775807"), ("-9223372036854775808", "-9223372036854775808"), ("9223372036854775808", INVALID)]),
    ("decimal(5,2)", "", &[("1.5", "1.50"), ("-.5", "-0.50"), ("1.005", INVALID), ("1000", INVALID), ("NaN", INVALID), (".", INVALID)]),
    ("decimal(5,2)", "round: true", &[("1.005", "1.01"), ("-1.005", "-1.01"), ("-0.004", "0.00"), ("999.995", INVALID)]),
    ("decimal(9,2)", "thousands: ',', null_values: [N/A, '']", &[("1,234.50", "1234.50"), ("1,23,456", "123456.00"), (" N/A", "NULL"), ("", "NULL"), ("1,5", INVALID), ("1.234,50", INVALID)]),
    ("decimal(9,2)", "thousands: '.', decimal_mark: ','", &[("1.234,50", "1234.50"), ("7,5", "7.50"), ("1.5", INVALID)]),
    ("double", "", &[("1e3", "1e3"), ("0.1", "1e-1"), ("-0", "0e0"), ("", INVALID), ("1e-400", INVALID), ("Infinity", INVALID)]),
    ("boolean", "", &[("Yes", "true"), (" f", "false"), ("0", "false"), ("on", INVALID), ("2", INVALID), ("trueȺȺȺȺ", INVALID)]),
    ("boolean", "true_values: [ja], false_values: [nein]", &[("ja", "true"), ("nein", "false"), ("yes", INVALID)]),
    ("date", "", &[("2024-02-29", "2024-02-29"), ("2023-02-30", INVALID), ("1900-02-29", INVALID), ("0000-00-00", INVALID), ("0000-01-01", INVALID), ("01/02/03", INVALID), ("today", INVALID)]),
    ("date", "formats: ['%m/%d/%y', '%d %b %Y']", &[("9/4/06", "2006-09-04"), ("1/1/69", "1969-01-01"), ("1/1/68", "2068-01-01"), ("4 SEP 2006", "2006-09-04"), ("13/1/06", INVALID)]),
    ("time", "formats: '%I:%M %p'", &[("7:10 pm", "19:10:00"), ("12:00AM", "00:00:00"), ("12:30 p.m.", "12:30:00"), ("13:00 pm", INVALID)]),
    ("timestamp", "", &[("2024-05-01T03:04:05.5", "2024-05-01 03:04:05.5"), ("2024-05-01", "2024-05-01 00:00:00"), ("2024-05-01 03:04:05+02:00", INVALID),
        ("2024-05-01T03:04:05Z", INVALID), ("2024-05-01 24:00:00", INVALID), ("2024-05-01 23:59:60", INVALID), ("2024-05-01 00:00:00.0000025", INVALID)]),
    ("timestamptz", "", &[("2024-05-01T01:04:05+02:00", "2024-04-30 23:04:05"), ("2040-07-01T12:00:00Z", "2040-07-01 12:00:00"),
        ("1960-01-01 00:00 -0030", "1960-01-01 00:30:00"), ("2024-05-01 03:04:05", INVALID)]),
    ("uuid", "", &[("550E8400-E29B-41D4-A716-446655440000", "550e8400-e29b-41d4-a716-446655440000"), ("550e8400e29b41d4a716446655440000", INVALID),
        ("{550e8400-e29b-41d4-a716-446655440000}", INVALID)]),
    ("varchar(3)", "", &[("é😀x", "é😀x"), ("abc  ", "!too_long")]),
];

#[rustfmt::skip]
const EXPRESSIONS: &[(&str, Cases)] = &[
    ("v = 'a'", &[("a", "true"), ("A", "false"), ("á", "false"), ("a ", "false")]),
    ("v < 'a' and 'B' < 'a' and 'a' <> 'A'", &[("Z", "true"), ("é", "false")]),
    ("length(v)", &[("é😀", "2"), ("e\u{301}", "2")]),
    ("trim(v)", &[("\u{a0}\t a b\u{3000}\n", "a b")]),
    ("substring('abcde', cast(v as integer), 2)", &[("2", "bc"), ("9", ""), ("0", "!invalid_argument"), ("-2", "!invalid_argument")]),
    ("split_part(v, ',', 3)", &[("a,b,c,d", "c"), ("a,b", "")]),
    ("substring(nullif(v, 'a'), length(v) - 1)", &[("a", "NULL"), ("b", "!invalid_argument")]),
    ("substring(v, length(v) - 1, length(nullif(v, 'a')))", &[("a", "NULL"), ("b", "!invalid_argument")]),
    ("split_part(nullif(v, ''), v, length(v))", &[("", "NULL")]),
    ("v || null is null", &[("a", "true")]),
    ("greatest(cast(v as integer), null)", &[("1", "NULL")]),
    ("cast(v as integer) not in (2, null)", &[("1", "NULL"), ("2", "false")]),
    ("v is distinct from 'a' and false", &[("b", "false")]),
    ("not v is not distinct from 'a' or true", &[("a", "true")]),
    ("v = 'b' and v is distinct from 'a' or v = 'a'", &[("a", "true")]),
    ("cast(v as integer) + 1", &[("2147483647", "2147483648")]),
    ("cast(v as bigint) * 2", &[("9223372036854775807", "!overflow")]),
    ("- cast(v as bigint)", &[("-9223372036854775808", "!overflow")]),
    ("cast(v as integer) % 3", &[("-7", "-1")]),
    ("divide(7, cast(v as integer), 0)", &[("2", "4"), ("-2", "-4"), ("0", "!division_by_zero")]),
    ("divide(cast(v as decimal(25,0)), 7, 6)", &[("1234567890123456789012345", "176366841446208112716049.285714")]),
    ("round(cast(v as decimal(3,1)))", &[("2.5", "3"), ("-2.5", "-3")]),
    ("case when v = 'x' then 0 else cast(v as integer) end", &[("x", "0"), ("y", "!invalid_value")]),
    ("days_between('2023-02-28', cast(v as date))", &[("2023-03-01", "1")]),
    ("cast(cast(v as timestamp) as date)", &[("1999-12-31 23:59:59.5", "1999-12-31")]),
    ("make_date(2023, 2, cast(v as integer))", &[("28", "2023-02-28"), ("29", "!invalid_date")]),
    ("add_days(cast(v as date), 1)", &[("2024-02-28", "2024-02-29"), ("9999-12-31", "!invalid_date")]),
    (r"matches(v, '^[\d\s\w]+$')", &[("a 1_", "true"), ("٣", "false"), ("é", "false"), ("\u{a0}", "false")]),
    ("matches(v, '^[0-9]+$')", &[("12", "true"), ("12\n", "false")]),
    ("matches(v, '^a.b$')", &[("a\nb", "true"), ("a😀b", "true"), ("A.b", "false")]),
    ("matches(v, '^.{4}$')", &[("a\r\nb", "true")]),
    (r"regex_extract(v, '\n([^\n]*)', 1)", &[("Ann\r\n12 High St\r\n", "12 High St\r")]),
    (r"regex_extract(v, '^(.*)\n', 1)", &[("Ann\r\n12 High St", "Ann\r")]),
    (r"regex_extract(v, 'n\r', 0)", &[("Ann\r\n12 High St", "n\r")]),
    ("matches(v, '')", &[("", "true")]),
    (r"matches(v, '(?i)^[\w.+-]+@[a-z\d-]+(\.[a-z\d-]+)*\.[a-z]{2,}$')", &[("Ana+x@Mail.Example.COM", "true"), ("ana@example", "false")]),
    (r"regex_extract(v, '^([A-Z]{1,2}\d[A-Z\d]?) ?(\d[A-Z]{2})$', 2)", &[("SW1A 1AA", "1AA"), ("none", "NULL")]),
    (r"regex_extract(v, '(?i)(\d+(?:\.\d+)?)\s*(kg|lbs?|oz)', 2)", &[("about 12.5 LBS each", "LBS")]),
];

#[rustfmt::skip]
const REPLACEMENTS: &[(&str, &str, Cases)] = &[
    (r"^\(?(\d{3})\)?[ .-]?(\d{3})[ .-]?(\d{4})$", "$1-$2-$3", &[("(415) 555-0134", "415-555-0134"), ("415", "415")]),
    (r"\s*(oz\.?|ounces?)$", "", &[("12.0 oz.", "12.0"), ("1 ounce", "1")]),
    ("a", r"$$\😀", &[("banana", r"b$\😀n$\😀n$\😀"), ("", "")]),
    (".", "*", &[("a\r\nb", "****")]),
    ("ab|a", "X", &[("abca", "XcX")]),
];

async fn assert_step_results(env: &mut TestEnvironment, step: &str, ty: &str, cases: Cases) {
    let (inputs, expected): (Vec<&str>, Vec<&str>) = cases.iter().copied().unzip();
    assert_eq!(evaluate_step(env, step, ty, &inputs).await, expected, "{step} on {inputs:?}");
}

#[tokio::test]
async fn casts_parse_common_formats_and_reject_ambiguous_text() {
    for_each_dialect(async |env| {
        for (ty, options, cases) in CASTS {
            assert_step_results(env, &format!("cast: {{column: v, to: '{ty}', {options}}}"), ty, cases).await;
        }
    })
    .await;
}

#[tokio::test]
async fn expressions_give_the_same_result_on_both_engines() {
    for_each_dialect(async |env| {
        for (expression, cases) in EXPRESSIONS {
            assert_step_results(
                env,
                &format!("derive: {}", json!({"v": format!("cast(({expression}) as text)")})),
                "text",
                cases,
            )
            .await;
        }
        for (pattern, with, cases) in REPLACEMENTS {
            assert_step_results(
                env,
                &format!("regex_replace: {}", json!({"column": "v", "pattern": pattern, "with": with})),
                "text",
                cases,
            )
            .await;
        }
    })
    .await;
}

#[tokio::test]
async fn a_large_double_casts_to_its_shortest_round_trip_decimal() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut doubles = vec![1e23, 7.2057594037929e16, 1.801439850948199e16, 9007199254740992.0];
    doubles.extend((0..20_000).map(|_| random.i64(..) as f64 * 2_f64.powi(random.i32(-10..10))));
    doubles.retain(|double| double.abs() >= 9e15);
    let inputs: Vec<_> = doubles.iter().map(|double| format!("{double:e}")).collect();
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer, v double precision)").await;
        let rows = inputs.iter().zip(0..).map(|(input, id)| vec![Some(id.to_string()), Some(input.clone())]);
        env.insert_rows("raw.src", &rows.collect::<Vec<_>>()).await;
        let steps = "steps: [{cast: {column: v, to: 'decimal(30,0)', round: true}}]";
        env.publish_flow(&crate::build_flow("id: integer, v: double", "id", "id: integer, v: 'decimal(30,0)'", steps))
            .await;
        env.run_flow().await;
        let actual = env.execute_sql("SELECT v FROM clean.dst ORDER BY id").await;
        let mismatches: Vec<_> =
            actual.iter().zip(&doubles).filter(|(text, double)| **text != double.to_string()).collect();
        assert_eq!((actual.len(), mismatches), (doubles.len(), Vec::new()));
    })
    .await;
}

#[tokio::test]
async fn rule_literals_are_preserved_and_never_interpreted_as_sql() {
    for_each_dialect(async |env| {
        let mapping = r#"map_values: {column: v, values: {NO: Norway, 007: 1.10, "'; DROP TABLE x; --": 'a\b', "?": $1, "null": ~}}"#;
        assert_step_results(env, mapping, "text", &[("NO", "Norway"), ("no", "no"), ("007", "1.10"), ("'; DROP TABLE x; --", r"a\b"), ("?", "$1"), ("null", "NULL")]).await;
    })
    .await;
}

#[tokio::test]
async fn a_fractional_decimal_keeps_its_sign_and_leading_zero_as_text() {
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer, v decimal(3,3)); INSERT INTO raw.src VALUES (1, -0.004)")
            .await;
        let steps = "steps: [{cast: {column: v, to: text}}, {deduplicate: {by: id}}]";
        env.publish_flow(&crate::build_flow("id: integer, v: 'decimal(3,3)'", "id", "id: integer, v: text", steps))
            .await;
        env.run_flow().await;
        assert_eq!(env.read_table("dst").await, ["1|-0.004"]);
    })
    .await;
}
