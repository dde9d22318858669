//! Property test: after random source changes, incremental runs give the same result as full runs.

use rulebound_api::proto::DispatchRequest;
use rulebound_core::{
    Dialect::{Mysql, Postgres},
    time::format_utc,
};
use rulebound_tests::harness::{TestEnvironment, for_each_dialect, with_environment};

use super::with_remote_source;

const ROUND_COUNT: i64 = 12;

/// The name, target and steps of each rule. Several spellings of `code` map to one group, and some are invalid.
const RULES: [(&str, &str, &str); 5] = [
    ("plain", "key: id, columns: {id: integer, n: integer}", "{assert: n < 90, on_failure: quarantine}"),
    (
        "latest",
        "key: ref, columns: {ref: integer, n: integer}",
        "{filter: n > 9}, {cast: {column: code, to: integer}, on_failure: quarantine},
         {deduplicate: {by: code, order_by: n desc}}, {derive: {ref: code}}",
    ),
    (
        "totals",
        "key: [kind, code], columns: {kind: varchar(9), code: integer, total: bigint}",
        "{cast: {column: code, to: integer}, on_failure: warn}, {fill_null: {column: code, value: -1}},
         {deduplicate: {by: [kind, code, n]}}, {aggregate: {by: [code, kind], measures: {total: sum(n)}}},
         {assert: total < 150, on_failure: quarantine}",
    ),
    (
        "named",
        "key: [code, name], columns: {code: varchar(9), name: varchar(9), copies: bigint}",
        "{normalize_text: {column: code, trim: true}}, {lookup: {dataset: kinds, match: {kind: kind}, take: {name: name}},
         on_failure: quarantine}, {aggregate: {by: [name, code], measures: {copies: count(*)}}}",
    ),
    ("first", "key: code, columns: {code: varchar(9), id: integer}", "{deduplicate: {by: code}}"),
];

/// `named` rejects nearly half of its rows. Under the default `max_rejected`, that would force full runs.
fn build_paired_flow(incremental: &str) -> String {
    let (mut datasets, mut rules) = (String::new(), String::new());
    for (name, target, steps) in RULES {
        let write = if name == "first" { "deduplication_key" } else { "upsert" };
        for (suffix, option) in [("full", String::new()), ("incremental", format!("incremental: {incremental},"))] {
            datasets += &format!("  {name}_{suffix}: {{{target}}}\n");
            rules += &format!(
                "  {name}_{suffix}: {{from: src, into: {name}_{suffix}, write: {write}, {option} on_misfit: quarantine, max_rejected: 100%, steps: [{steps}]}}\n"
            );
        }
    }
    format!(
        "flow: f\ndatasets:\n  src: {{columns: {{id: integer, code: text, kind: text, n: integer, at: timestamp}}}}\n  kinds: {{columns: {{kind: text, name: text}}}}\n{datasets}rules:\n{rules}"
    )
}

struct ChangeGenerator {
    random: fastrand::Rng,
    /// Rows are numbered from 1.
    row_count: u32,
}

impl ChangeGenerator {
    fn generate_value(&mut self, column: &str) -> String {
        let number = self.random.u32(..60);
        match (column, self.random.u8(..12)) {
            ("n", _) => self.random.u32(..100).to_string(),
            (_, 0) => "NULL".into(),
            ("kind", _) => format!("'{}'", self.random.choice(["a", "A", "b", "z"]).unwrap()),
            (_, 1) => format!("'x{}'", number % 3),
            (_, 2) => format!("' 0{number}'"),
            _ => format!("'{number}'"),
        }
    }

    fn generate_insert(&mut self, at: &str) -> String {
        self.row_count += 1;
        let [code, kind, n] = ["code", "kind", "n"].map(|column| self.generate_value(column));
        format!("INSERT INTO raw.src VALUES ({}, {code}, {kind}, {n}, '{at}')", self.row_count)
    }

    /// The late transaction changes only odd ids, so it blocks no other.
    fn generate_change(&mut self, at: &str, is_late: bool) -> String {
        let (id, column) =
            (self.random.u32(..80) * 2 + u32::from(is_late), ["code", "kind", "n"][self.random.usize(..3)]);
        match self.random.u8(..10) {
            0..3 => self.generate_insert(at),
            3 => format!("DELETE FROM raw.src WHERE id = {id}"),
            _ => format!("UPDATE raw.src SET {column} = {}, at = '{at}' WHERE id = {id}", self.generate_value(column)),
        }
    }
}

async fn assert_matches_full_runs(
    remote: Option<&TestEnvironment>,
    env: &mut TestEnvironment,
    incremental: &str,
    seed: u64,
) {
    let source = remote.unwrap_or(env);
    let (schema, mut database, mut late) =
        (source.expand_schemas("raw."), source.open_connection().await, source.open_connection().await);
    let expand_schema = |sql: &str| sql.replace("raw.", &schema);
    let format_minutes = |minutes: i64| format_utc((1_700_000_000 + minutes * 60) * 1_000_000);
    let mut changes = ChangeGenerator { random: fastrand::Rng::with_seed(seed), row_count: 0 };
    let tables = "CREATE TABLE raw.src (id integer PRIMARY KEY, code varchar(9), kind varchar(9), n integer, at timestamp(6));
        CREATE TABLE raw.kinds (kind text, name text); INSERT INTO raw.kinds VALUES ('a', 'one'), ('A', 'two'), ('b', 'one')";
    let initial_inserts: Vec<String> =
        (-160..0).map(|minutes| changes.generate_insert(&format_minutes(10 * minutes))).collect();
    database.fetch_rows(&expand_schema(&format!("{tables}; {}", initial_inserts.join("; ")))).await;
    env.publish_flow(&build_paired_flow(incremental)).await;

    let (mut incremental_rows_read, mut full_rows_read) = (0, 0);
    for round in 0..ROUND_COUNT {
        late.fetch_rows(&expand_schema(&format!(
            "BEGIN; {}",
            changes.generate_change(&format_minutes(60 * round - 9), true)
        )))
        .await;
        for _ in 0..changes.random.u8(..5) {
            database.fetch_rows(&expand_schema(&changes.generate_change(&format_minutes(60 * round), false))).await;
        }
        if round == 7 {
            database.fetch_rows(&expand_schema("UPDATE raw.kinds SET kind = 'z' WHERE kind = 'b'")).await;
        }
        for (name, ..) in RULES {
            let mut results = Vec::new();
            for (suffix, rows_read) in [("full", &mut full_rows_read), ("incremental", &mut incremental_rows_read)] {
                let rule = format!("{name}_{suffix}");
                let run = env.run_request(DispatchRequest { rule: rule.clone(), ..env.build_request() }).await;
                assert_eq!(
                    run.incremental,
                    suffix == "incremental" && round > 0 && (name, round) != ("named", 7),
                    "{run:?}"
                );
                *rows_read += run.counts.unwrap().rows_in;
                let quarantine_query = format!(
                    "SELECT fingerprint, occurrence, still_failing FROM clean.quarantine WHERE rule = '{rule}' ORDER BY 1, 2"
                );
                results.push((env.read_table(&rule).await, env.execute_sql(&quarantine_query).await));
            }
            assert_eq!(results[1], results[0], "seed {seed}, round {round}, rule {name}");
        }
        late.fetch_rows("COMMIT").await;
    }
    // An open transaction of another test holds back the server's xmin, so `changes` may read more rows.
    assert!(
        incremental == "changes" || incremental_rows_read < full_rows_read / 3,
        "{incremental_rows_read} of {full_rows_read}"
    );
}

const BY_CURSOR: &str = "{cursor: at, lookback: 10m}";

/// `RULEBOUND_SEEDS` sets the number of seeds.
fn get_seeds() -> std::ops::Range<u64> {
    0..std::env::var("RULEBOUND_SEEDS").map_or(1, |count| count.parse().unwrap())
}

#[tokio::test]
async fn cursor_runs_match_full_runs() {
    for seed in get_seeds() {
        for_each_dialect(async |env| assert_matches_full_runs(None, env, BY_CURSOR, seed).await).await;
    }
}

#[tokio::test]
async fn change_tracking_runs_match_full_runs() {
    for seed in get_seeds() {
        with_environment(Postgres, async |env| assert_matches_full_runs(None, env, "changes", 1_000 + seed).await)
            .await;
    }
}

#[tokio::test]
async fn remote_incremental_runs_match_full_runs() {
    for seed in get_seeds() {
        for (from, to, incremental) in [(Mysql, Postgres, BY_CURSOR), (Postgres, Mysql, "changes")] {
            with_remote_source(from, to, async |source, target| {
                assert_matches_full_runs(Some(source), target, incremental, 2_000 + seed).await
            })
            .await;
        }
    }
}
