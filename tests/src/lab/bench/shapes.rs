//! Compares each step, strategy and check, and unusual table shapes, on both backends and as handwritten SQL. That SQL
//! writes the same rows, quarantine included. It has no guards or counts, and fails on the first invalid value.

use rulebound_core::Dialect;
use rulebound_plan::documents::Backend;

use super::{
    compute_median, measure_seconds, print_header,
    workload::{analyze_table, build_number_table, compute_table_digest, execute_generation},
};
use crate::harness::{MASKING_SECRET, TestEnvironment};

const SOURCE_COLUMNS: &str =
    "id: integer, part: integer, word: text, code: text, number: text, day: text, written: text, page: text";
/// Those that do not depend on the run.
const QUARANTINE_COLUMNS: &str =
    "deployment, rule, fingerprint, occurrence, step, column_name, reason, cause, source_row, still_failing";

struct Shape {
    name: &'static str,
    flow: String,
    /// The equivalent statements, with `«postgres¦mysql»` where the dialects differ.
    baseline_sql: String,
    /// For a rerun, the query of the rows that the target starts with.
    initial_rows: Option<&'static str>,
    supports_pushdown: bool,
}

impl Shape {
    /// The flow declares only the source columns that the rule or the target names.
    fn new(name: &'static str, key: &str, columns: &str, rule: &str, baseline_sql: &str) -> Self {
        let text = format!("{columns} {rule}");
        let words: Vec<&str> = text.split(|c: char| !c.is_alphanumeric() && c != '_').collect();
        let source: Vec<&str> =
            SOURCE_COLUMNS.split(", ").filter(|column| words.contains(&column.split(':').next().unwrap())).collect();
        let datasets = format!(
            "src: {{columns: {{{}}}}}, side: {{columns: {{word: text, code: text}}}}, dst: {{key: [{key}], columns: {{{columns}}}}}",
            source.join(", ")
        );
        let flow = format!("flow: f\ndatasets: {{{datasets}}}\nrules: {{r: {{from: src, {rule}}}}}");
        Self { name, flow, baseline_sql: baseline_sql.into(), initial_rows: None, supports_pushdown: true }
    }
}

/// A first load into a target of `id` and `columns`. `query` is a whole query, or the select list after `id`.
fn build_shape(name: &'static str, columns: &str, step: &str, query: &str) -> Shape {
    let query = if query.starts_with("SELECT") { query.into() } else { format!("SELECT id, {query} FROM raw.src") };
    let (columns, rule) = (format!("id: integer, {columns}"), format!("into: dst, steps: [{step}]"));
    Shape::new(name, "id", &columns, &rule, &format!("INSERT INTO clean.dst {query}"))
}

/// A run into a target that has the result already. In `baseline_sql`, `?` is the query of the result.
fn build_rerun_shape(name: &'static str, options: &str, baseline_sql: &str) -> Shape {
    let (columns, query) = ("id: integer, part: integer, word: text", "SELECT id, part, word FROM raw.src");
    let shape = Shape::new(name, "id", columns, &format!("into: dst, {options}"), &baseline_sql.replace('?', query));
    Shape { initial_rows: Some(query), ..shape }
}

fn build_check_shape(name: &'static str, checks: &str, baseline_sql: &str) -> Shape {
    Shape::new(name, "id", "id: integer", &format!("checks: [{checks}]"), baseline_sql)
}

fn build_upsert_clause(key: &str, columns: &[&str]) -> String {
    let [postgres, mysql] = ["excluded", "s"]
        .map(|table| columns.iter().map(|name| format!("{name} = {table}.{name}")).collect::<Vec<_>>().join(", "));
    format!("«ON CONFLICT ({key}) DO UPDATE SET {postgres}¦ON DUPLICATE KEY UPDATE {mysql}»")
}

fn build_quarantine_shape() -> Shape {
    let step = "{assert: part < 50, on_failure: quarantine, name: low}";
    let shape =
        build_shape("half the rows quarantined", "part: integer", step, "SELECT id, part FROM raw.src WHERE part < 50");
    let (prefix, run_id) =
        (r#"'(Some("low"), Some("part"), "assertion_failed")'"#, "'00000000-0000-7000-8000-000000000000'");
    let baseline_sql = format!(
        "BEGIN; {}; INSERT INTO clean.quarantine ({QUARANTINE_COLUMNS}, first_run_id, run_id, first_seen_at, last_seen_at) \
         SELECT 'd', 'r', «encode(sha256(textsend({prefix} || CAST(source_row AS text))), 'hex')¦sha2(concat({prefix}, source_row), 256)», \
           1, 'low', 'part', 'low', 'assertion_failed', source_row, TRUE, {run_id}, {run_id}, now(), now() \
         FROM (SELECT «jsonb_build_object¦json_object»('id', id, 'part', part) AS source_row FROM raw.src WHERE part >= 50) AS failed; COMMIT",
        shape.baseline_sql
    );
    Shape { baseline_sql, ..shape }
}

fn build_hash_shape() -> Shape {
    let [inner, outer] = [0x36, 0x5c].map(|pad| {
        let key = MASKING_SECRET.bytes().chain(std::iter::repeat(0)).take(64);
        key.map(|byte| format!("{:02x}", byte ^ pad)).collect::<String>()
    });
    let hmac = format!(
        "«encode(sha256(decode('{outer}', 'hex') || sha256(decode('{inner}', 'hex') || textsend(word))), 'hex')\
         ¦sha2(concat(x'{outer}', unhex(sha2(concat(x'{inner}', CAST(word AS binary)), 256))), 256)»"
    );
    Shape {
        supports_pushdown: false,
        ..build_shape("mask: hash", "word: text", "{mask: {column: word, method: hash}}", &hmac)
    }
}

fn build_wide_shape() -> Shape {
    let [source, target] = ["text", "'decimal(9,2)'"]
        .map(|ty| format!("id: integer, {}", repeat_template(200, ", ", &format!("c#: {ty}"))));
    let flow = format!(
        "flow: f\ndatasets: {{wide: {{columns: {{{source}}}}}, dst: {{key: id, columns: {{{target}}}}}}}\n\
         rules: {{r: {{from: wide, into: dst, steps: [{{cast: {{columns: [{}], to: 'decimal(9,2)'}}}}]}}}}",
        repeat_template(200, ", ", "c#")
    );
    let baseline_sql = format!(
        "INSERT INTO clean.dst SELECT id, {} FROM raw.wide",
        repeat_template(200, ", ", "CAST(c# AS decimal(9,2))")
    );
    Shape {
        name: "200 columns, a fiftieth of the rows",
        flow,
        baseline_sql,
        initial_rows: None,
        supports_pushdown: true,
    }
}

fn build_text_key_shape() -> Shape {
    Shape::new(
        "text key",
        "word",
        "word: varchar(60), id: integer",
        "into: dst",
        "INSERT INTO clean.dst SELECT word, id FROM raw.src",
    )
}

fn build_small_change_shape() -> Shape {
    Shape {
        name: "rerun: 200 rows into a large target",
        flow: build_text_key_shape().flow.replace("src", "few"),
        baseline_sql: format!(
            "INSERT INTO clean.dst SELECT word, id FROM raw.few AS s {}",
            build_upsert_clause("word", &["id"])
        ),
        initial_rows: Some("SELECT word, id FROM raw.src"),
        supports_pushdown: true,
    }
}

fn repeat_template(count: usize, separator: &str, template: &str) -> String {
    (0..count).map(|n| template.replace('#', &n.to_string())).collect::<Vec<_>>().join(separator)
}

#[rustfmt::skip]
fn list_shapes() -> Vec<Shape> {
    let replace_sql = "BEGIN; DELETE FROM clean.dst; INSERT INTO clean.dst ?; COMMIT";
    vec![
        build_shape("copy", "word: text", "", "word"),
        build_shape("filter, derive", "part: bigint", "{filter: part > 9}, {derive: {part: part * 2}}", "SELECT id, part * 2 FROM raw.src WHERE part > 9"),
        build_shape("cast to decimal", "number: 'decimal(9,2)'", "{cast: {column: number, to: 'decimal(9,2)'}}", "CAST(number AS decimal(9,2))"),
        build_shape("cast to date", "day: date", "{cast: {column: day, to: date}}", "CAST(day AS date)"),
        build_shape("cast with a format", "written: date", "{cast: {column: written, to: date, formats: '%d/%m/%Y'}}", "«to_date(written, 'DD/MM/YYYY')¦str_to_date(written, '%d/%m/%Y')»"),
        build_shape("trim, lower", "word: text", "{normalize_text: {column: word, trim: true, case: lower}}", "lower(trim(word))"),
        build_shape("regex_replace", "word: text", "{regex_replace: {column: word, pattern: '([0-9]+)', with: '<$1>'}}", r"regexp_replace(word, '([0-9]+)', «'<\1>', 'g'¦'<$1>'»)"),
        build_shape("5,000 mappings", "code: text", &format!("{{map_values: {{column: code, values: {{{}}}}}}}", repeat_template(5_000, ", ", "k#: v#")),
            "SELECT id, coalesce(mapped, s.code) FROM raw.src AS s LEFT JOIN raw.mapping AS m ON m.code = s.code"),
        build_quarantine_shape(),
        build_shape("heavy duplication", "word: text", "{deduplicate: {by: part, order_by: id desc}}",
            "SELECT id, word FROM (SELECT id, word, row_number() OVER (PARTITION BY part ORDER BY id DESC) AS row_rank FROM raw.src) AS ranked WHERE row_rank = 1"),
        build_shape("aggregate", "total: bigint", "{aggregate: {by: code, measures: {id: min(id), total: sum(part)}}}", "SELECT min(id), sum(part) FROM raw.src GROUP BY code"),
        build_shape("lookup as large as the source", "other: text", "{lookup: {dataset: side, match: {word: word}, take: {other: code}}}",
            "SELECT s.id, j.code FROM raw.src AS s JOIN raw.side AS j ON j.word = s.word"),
        build_shape("long text", "page: text", "{normalize_text: {column: page, trim: true}}", "trim(page)"),
        build_text_key_shape(),
        build_wide_shape(),
        build_rerun_shape("rerun: upsert", "write: upsert", &format!("INSERT INTO clean.dst ? AS s {}", build_upsert_clause("id", &["part", "word"]))),
        build_rerun_shape("rerun: deduplication_key", "write: deduplication_key", "INSERT «¦IGNORE» INTO clean.dst ? «ON CONFLICT DO NOTHING¦»"),
        build_rerun_shape("rerun: replace", "write: replace", replace_sql),
        build_rerun_shape("rerun: partition_replace", "write: partition_replace, partition: {by: part}", replace_sql),
        build_small_change_shape(),
        build_check_shape("checks: count, nulls, predicate, sum", "{row_count: {}}, {not_null: word}, {assert: part < 100}, {measure: sum(part), warn: 0}",
            "SELECT count(*), count(word), count(CASE WHEN part >= 100 THEN 1 END), sum(part) FROM raw.src"),
        build_check_shape("check: unique", "{unique: word}", "SELECT count(*) FROM (SELECT 1 FROM raw.src GROUP BY word HAVING count(*) > 1) AS repeated"),
        build_check_shape("check: references", "{references: {dataset: side, match: {word: word}}}",
            "SELECT count(*) FROM raw.src AS s WHERE NOT EXISTS (SELECT 1 FROM raw.side AS j WHERE j.word = s.word)"),
        // Last, because a rerun would fail on the record of this mask.
        build_hash_shape(),
    ]
}

fn select_dialect_sql(env: &TestEnvironment, sql: &str) -> String {
    regex::Regex::new("«(.*?)¦(.*?)»").unwrap().replace_all(sql, env.choose_by_dialect("${1}", "${2}")).into()
}

/// Creates `raw.src`, and those of the other tables that `shapes` read.
async fn generate_tables(env: &mut TestEnvironment, row_count: usize, shapes: &[Shape]) {
    let source_sql = format!(
        "(id integer, part integer, word varchar(60), code varchar(9), number varchar(20), day varchar(20), written varchar(20), page text); \
         INSERT INTO raw.src SELECT id, id * 31 % 100, \
           concat(CASE WHEN id % 4 = 0 THEN ' Müller ' ELSE ' Miller ' END, id * 7919 % {}, ' '), concat('k', id * 13 % 5000), \
           concat(id % 9999, '.', id % 100), concat('2024-', lpad(concat(1 + id % 12), 2, '0'), '-', lpad(concat(1 + id % 28), 2, '0')), \
           concat(1 + id % 28, '/', 1 + id % 12, '/2024'), CASE WHEN id % 100 = 0 THEN repeat('Lorem ipsum. ', 800) ELSE '' END \
         FROM (SELECT n - 1 AS id FROM {}) AS ids",
        // A prime above `row_count` keeps the words unique.
        if row_count <= 1_000_003 { 1_000_003 } else { 2_147_483_647 },
        build_number_table(env, row_count)
    );
    let mapping_sql = format!(
        "(code varchar(9) PRIMARY KEY, mapped text); INSERT INTO raw.mapping SELECT concat('k', n - 1), concat('v', n - 1) FROM {}",
        build_number_table(env, 5_000)
    );
    let wide_columns = repeat_template(200, ", ", "CAST(number AS «text¦char(7)») AS c#");
    for (table, definition) in [
        ("raw.src", source_sql),
        ("raw.mapping", mapping_sql),
        ("raw.side", "AS SELECT word, code FROM raw.src; CREATE UNIQUE INDEX by_word ON raw.side (word)".into()),
        ("raw.wide", format!("AS SELECT id, {wide_columns} FROM raw.src WHERE id < {}", row_count / 50)),
        ("raw.few", "AS SELECT word, id FROM raw.src WHERE id < 200".into()),
    ] {
        if table == "raw.src" || shapes.iter().any(|shape| shape.baseline_sql.contains(table)) {
            execute_generation(env, &select_dialect_sql(env, &format!("CREATE TABLE {table} {definition}"))).await;
            analyze_table(env, table).await;
        }
    }
}

/// Returns each table that the shape writes, with the columns that every implementation must fill identically.
async fn list_written_tables(env: &mut TestEnvironment, shape: &Shape) -> Vec<(&'static str, String)> {
    let query =
        "SELECT column_name FROM information_schema.columns WHERE table_schema = '{clean}' AND table_name = 'dst'";
    let tables =
        [("clean.dst", env.execute_sql(query).await.join(", ")), ("clean.quarantine", QUARANTINE_COLUMNS.into())];
    tables.into_iter().filter(|(table, _)| shape.baseline_sql.contains(table)).collect()
}

async fn measure_shape(env: &mut TestEnvironment, shape: &Shape, rounds: usize) {
    env.execute_sql("DROP TABLE IF EXISTS clean.dst").await;
    env.backend = None;
    let (flow, deployment) = env.build_source_files(&shape.flow);
    let auto_backend = env.clients.apply_flow(flow, deployment, true).await.unwrap().plans.remove(0).backend;
    let (tables, baseline_sql) = (list_written_tables(env, shape).await, select_dialect_sql(env, &shape.baseline_sql));
    // `None` is the handwritten SQL.
    let implementations = [Some(Backend::Arrow), Some(Backend::Pushdown), None];
    let (mut samples, mut expected_digests) = ([const { Vec::new() }; 3], None);
    for round in 0..rounds {
        for (index, backend) in implementations.into_iter().enumerate() {
            if backend == Some(Backend::Pushdown) && !shape.supports_pushdown {
                continue;
            }
            if backend.is_some() {
                env.backend = backend;
                env.publish_flow(&shape.flow).await;
            }
            // In a rerun, only the handwritten SQL writes, and it is the last of a round.
            if shape.initial_rows.is_none() || index == 0 {
                reset_tables(env, shape, &tables).await;
            }
            samples[index].push(match backend {
                Some(_) => measure_seconds(env.run_flow()).await.0,
                None => measure_seconds(env.execute_sql(&baseline_sql)).await.0,
            });
            if round == 0 {
                let mut digests = Vec::new();
                for (table, columns) in &tables {
                    digests.push(compute_table_digest(env, table, columns).await);
                }
                let expected = expected_digests.get_or_insert_with(|| digests.clone());
                assert_eq!(
                    &digests,
                    expected,
                    "{}: {} wrote other rows than arrow",
                    shape.name,
                    backend.map_or("the SQL by hand", Backend::as_str)
                );
            }
        }
    }
    let arrow = compute_median(&samples[0]);
    let (pushdown, by_hand) =
        (shape.supports_pushdown.then(|| compute_median(&samples[1])), compute_median(&samples[2]));
    // `auto` compiles the same plan as the backend that it chooses.
    let auto = pushdown.filter(|_| auto_backend == Backend::Pushdown.as_str()).unwrap_or(arrow);
    println!(
        "| {} | {arrow:.3} | {} | {auto_backend} | {by_hand:.3} | {:.2} | {:.2} |",
        shape.name,
        pushdown.map_or(String::new(), |seconds| format!("{seconds:.3}")),
        auto / by_hand,
        auto / pushdown.map_or(arrow, |pushdown| pushdown.min(arrow))
    );
}

async fn reset_tables(env: &mut TestEnvironment, shape: &Shape, tables: &[(&str, String)]) {
    for (table, _) in tables {
        env.execute_sql(&format!("TRUNCATE {table}")).await;
    }
    if let Some(query) = shape.initial_rows {
        execute_generation(env, &format!("INSERT INTO clean.dst {query}")).await;
        analyze_table(env, "clean.dst").await;
    }
    if env.dialect == Dialect::Postgres {
        env.execute_sql("CHECKPOINT").await;
    }
}

/// Runs the shapes whose name contains one of `name_filters`, or all if it is empty. Rulebound is timed over gRPC.
pub async fn run_shape_benchmarks(env: &mut TestEnvironment, row_count: usize, rounds: usize, name_filters: &[String]) {
    let mut shapes = list_shapes();
    shapes.retain(|shape| name_filters.is_empty() || name_filters.iter().any(|filter| shape.name.contains(filter)));
    assert!(!shapes.is_empty(), "no shape's name contains one of {name_filters:?}");
    generate_tables(env, row_count, &shapes).await;
    let _services = env.start_services().await;
    let title = format!("{}, {row_count} rows", env.dialect);
    print_header(&[
        &title,
        "arrow, s",
        "pushdown, s",
        "auto chose",
        "By hand, s",
        "auto / by hand",
        "auto / faster backend",
    ]);
    for shape in &shapes {
        measure_shape(env, shape, rounds).await;
    }
}
