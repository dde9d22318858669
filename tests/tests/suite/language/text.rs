use rulebound_core::Dialect;
use rulebound_plan::{documents::Backend, logical::Case};
use rulebound_tests::{
    harness::{for_each_dialect, with_environment},
    oracle::change_case,
};

use crate::{assert_contains_all, build_copy_flow, build_flow};

#[tokio::test]
async fn case_conversion_matches_the_oracle_for_every_code_point() {
    // Each cased character also gets a short row of its own, which exercises the fast paths.
    let code_points: Vec<char> = ('\u{1}'..=char::MAX).collect();
    let cased = code_points
        .iter()
        .filter(|c| c.to_lowercase().ne([**c]) || c.to_uppercase().ne([**c]))
        .map(|c| format!("{c}{c}{c}a"));
    let texts: Vec<String> = code_points
        .chunks(500)
        .map(String::from_iter)
        .chain(cased)
        .chain(["MÜLLER Élodie ΟΔΟΣ Иванова ß İ".into()])
        .collect();
    let convert_case = |text: &str, case| text.chars().map(|c| change_case(c, case)).collect::<String>();
    let expected: Vec<String> = texts
        .iter()
        .map(|text| format!("{}|{}", convert_case(text, Case::Lower), convert_case(text, Case::Upper)))
        .collect();
    assert_eq!(expected.last().unwrap(), "müller élodie οδοσ иванова ß i|MÜLLER ÉLODIE ΟΔΟΣ ИВАНОВА ß İ");
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer, v text)").await;
        env.insert_rows(
            "raw.src",
            &texts.iter().zip(0..).map(|(text, id)| vec![Some(id.to_string()), Some(text.clone())]).collect::<Vec<_>>(),
        )
        .await;
        env.publish_flow(&build_flow(
            "id: integer, v: text",
            "id",
            "id: integer, low: text, up: text",
            "steps: [{derive: {low: lower(v), up: upper(v)}}]",
        ))
        .await;
        env.run_flow().await;
        let actual = env.execute_sql("SELECT low, up FROM clean.dst ORDER BY id").await;
        let mismatches: Vec<_> = actual
            .concat()
            .chars()
            .zip(expected.concat().chars())
            .filter(|(actual, expected)| actual != expected)
            .take(20)
            .collect();
        assert!(actual == expected, "{mismatches:?}");
    })
    .await;
}

#[tokio::test]
async fn long_text_is_sorted_grouped_and_trimmed_without_truncation() {
    for_each_dialect(async |env| {
        env.execute_sql(&format!("CREATE TABLE raw.src (id integer, v {})", env.choose_by_dialect("text", "longtext")))
            .await;
        for (id, last) in [(1, "b"), (2, "a"), (3, "b"), (4, "c")] {
            env.execute_sql(&format!(
                "INSERT INTO raw.src VALUES ({id}, 'x' || repeat('\u{a0}', 200000) || '{last}\u{a0}')"
            ))
            .await;
        }
        let steps = "{normalize_text: {column: v, trim: true}}, {deduplicate: {by: v}}, {derive: {n: length(v), k: 0}}";
        env.publish_flow(&build_flow(
            "id: integer, v: text",
            "id",
            "id: integer, n: integer",
            &format!("steps: [{steps}]"),
        ))
        .await;
        env.run_flow().await;
        assert_eq!(env.read_table("dst").await, ["1|200002", "2|200002", "4|200002"]);
        for (last_step, expected) in [
            ("{deduplicate: {by: k, order_by: v}}", "2|200002"),
            ("{aggregate: {by: k, measures: {id: max(id), n: 'cast(count(distinct v) as integer)'}}}", "4|3"),
        ] {
            env.publish_flow(&build_flow(
                "id: integer, v: text",
                "id",
                "id: integer, n: integer",
                &format!("write: replace, steps: [{steps}, {last_step}]"),
            ))
            .await;
            env.run_flow().await;
            assert_eq!(env.read_table("dst").await, [expected]);
        }
    })
    .await;
}

#[tokio::test]
async fn the_mysql_regex_time_limit_fails_only_pushdown_and_not_if_the_row_is_filtered() {
    with_environment(Dialect::Mysql, async |env| {
        env.execute_sql(
            "CREATE TABLE raw.src (id integer, v text); INSERT INTO raw.src VALUES (1, 'a@'), (2, repeat('a', 5000))",
        )
        .await;
        for step in ["{filter: \"matches(v, '[a-z]+@')\"}", "{regex_replace: {column: v, pattern: '[a-z]+@', with: x}}"]
        {
            env.execute_sql("DROP TABLE IF EXISTS clean.dst").await;
            let flow = build_copy_flow("id: integer, v: text", &format!("steps: [{step}]"));
            env.backend = None;
            env.publish_flow(&flow).await;
            assert_contains_all(env.run_flow().await, &["in=2"]);
            env.execute_sql("DELETE FROM clean.dst").await;
            env.backend = Some(Backend::Pushdown);
            env.publish_flow(&flow).await;
            assert_contains_all(env.expect_run_failure().await, &["REGEX_LIMIT"]);
            assert_eq!(env.read_table("dst").await, [""; 0]);
            env.publish_flow(&build_copy_flow(
                "id: integer, v: text",
                &format!("steps: [{{filter: length(v) < 100}}, {step}]"),
            ))
            .await;
            assert_eq!(env.run_flow().await, "in=2 filtered=1 out=1 inserted=1");
        }
    })
    .await;
}

#[tokio::test]
async fn patterns_are_not_evaluated_on_filtered_rows() {
    with_environment(Dialect::Mysql, async |env| {
        env.backend = Some(Backend::Pushdown);
        env.execute_sql("CREATE TABLE raw.src (id integer, v longtext)").await;
        env.execute_sql("INSERT INTO raw.src VALUES (1, '1'), (2, repeat('ab cd  ', 300000) || '12')").await;
        env.execute_sql("INSERT INTO raw.src VALUES (3, '1' || repeat(',111', 700000))").await;
        for step in [
            r#"{derive: {v: "regex_extract(v, '[0-9]+', 0)"}}"#,
            "{regex_replace: {column: v, pattern: '[a-z]+', with: ''}}",
            "{normalize_text: {column: v, collapse_spaces: true}}",
            "{derive: {n: v}}, {cast: {column: n, to: integer, thousands: ','}}",
        ] {
            env.publish_flow(&build_copy_flow(
                "id: integer, v: text",
                &format!("steps: [{{filter: length(v) < 100}}, {step}]"),
            ))
            .await;
            env.run_flow().await;
            assert_eq!(env.read_table("dst").await, ["1|1"]);
        }
    })
    .await;
}

#[tokio::test]
async fn a_pattern_after_deduplicate_reads_the_retained_row() {
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer, v text)").await;
        let build_row = |copy: usize| vec![Some((copy % 100).to_string()), Some("x ".repeat(60) + "a@b")];
        env.insert_rows("raw.src", &(0..1_700).map(build_row).collect::<Vec<_>>()).await;
        let steps = r#"steps: [{deduplicate: {by: id}}, {derive: {v: "regex_extract(v, '([a-z]+)@', 1)"}}]"#;
        env.publish_flow(&build_copy_flow("id: integer, v: text", steps)).await;
        env.run_flow().await;
        assert_eq!(env.execute_sql("SELECT v, count(*) FROM clean.dst GROUP BY v").await, ["a|100"]);
    })
    .await;
}

#[tokio::test]
async fn key_hash_distinguishes_nulls_and_field_boundaries() {
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (a text, b text); INSERT INTO raw.src VALUES (NULL, 'k'), ('', 'k'), ('a-b', 'c'), ('a', 'b-c')").await;
        env.publish_flow(&build_flow("a: text, b: text", "id", "id: varchar(64)", "steps: [{derive: {id: 'key_hash(a, b)'}}]")).await;
        env.run_flow().await;
        let mut expected = ["-1:k", "0:1:k", "3:a-b1:c", "1:a3:b-c"].map(|fields| rulebound_plan::documents::Id::hash_bytes(fields).to_string());
        expected.sort();
        assert_eq!(env.read_table("dst").await, expected);
    })
    .await;
}

#[tokio::test]
async fn a_keyed_hash_is_hmac_sha_256() {
    for_each_dialect(async |env| {
        // The expected digest was computed with Python's `hmac`.
        env.execute_sql(
            "CREATE TABLE raw.src (id integer, v text); INSERT INTO raw.src VALUES (1, 'Hé there'), (2, NULL)",
        )
        .await;
        let flow = build_copy_flow("id: integer, v: text", "steps: [{mask: {column: v, method: hash}}]");
        env.backend = Some(Backend::Pushdown);
        assert_contains_all(env.expect_publish_error(&flow).await, &["`mask_1`", "backend: arrow"]);
        env.backend = None;
        env.publish_flow(&flow).await;
        env.run_flow().await;
        assert_eq!(
            env.read_table("dst").await,
            ["1|15587402d8823b0152e4ae71fda4f062ec9552de4980b086b208634066778ebd", "2|NULL"]
        );
        // A generated secret would differ between checkouts and change every hash, so it is required.
        let config = std::fs::read_to_string(env.resolve_path("rulebound.toml")).unwrap();
        std::fs::write(env.resolve_path("rulebound.toml"), config.replace("masking.secret", "# masking.secret"))
            .unwrap();
        crate::assert_contains_all(env.run_cli("run d").await.stderr, &["INVALID_CONFIG", "masking.secret_env"]);
    })
    .await;
}

#[tokio::test]
async fn mask_inputs_are_never_quarantined() {
    const FLOW: &str = "flow: f
datasets:
  src: {columns: {id: integer, card: text, note: text}}
  side: {columns: {id: integer, phone: text}}
  dst: {key: id, columns: {id: integer, last: text, phone: text}}
rules:
  r:
    from: src
    into: dst
    steps:
      - {assert: id <> 1, on_failure: quarantine}
      - derive: {joined: card || '!'}
      - lookup: {dataset: side, match: {id: id}, take: {phone: phone}, steps: [{assert: id <> 1, on_failure: quarantine}]}
      - aggregate: {by: [id, phone], measures: {last: max(joined), rows: count(*)}}
      - {assert: id <> 2, on_failure: quarantine}
      - mask: {column: last, method: partial, keep_last: 3}
      - mask: {column: phone, method: redact}";
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer, card text, note text); INSERT INTO raw.src VALUES (1, 'hush1', 'a'), (2, 'hush2', 'b'), (3, 'hush3', 'c')").await;
        env.execute_sql("CREATE TABLE raw.side AS SELECT id, card AS phone FROM raw.src").await;
        env.publish_flow(FLOW).await;
        env.run_flow().await;
        assert_eq!(env.read_table("dst").await, ["3|***h3!|***"]);
        let quarantine_rows = env.execute_sql("SELECT source_row FROM clean.quarantine ORDER BY step").await;
        assert_eq!(quarantine_rows, [r#"{"id": 1, "note": "a"}"#, r#"{"id": 2, "rows": 1}"#, r#"{"id": 1}"#]);
    })
    .await;
}
