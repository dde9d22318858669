//! The reference workload: dirty customers, and the same job as one plain query.

use rulebound_core::Dialect;

use crate::harness::{CUSTOMERS_FLOW, TestEnvironment};

const VALUE_COLUMNS: &str = "name, email, phone, country, amount, is_big, updated_at";
const COUNTRY_SQL: &str = "CASE coalesce(country, 'ZZ') WHEN 'usa' THEN 'US' WHEN 'U.S.' THEN 'US' WHEN 'Germany' THEN 'DE' ELSE coalesce(country, 'ZZ') END";

/// A variant of the customers flow and its source.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Job {
    /// An integer key, and a source nearly in key order
    Customers,
    /// A key of two integers
    CompositeKey,
    /// A text key
    TextKey,
    /// An integer key, and a source in random order
    Shuffled,
}

impl Job {
    pub fn get_key_columns(self) -> &'static str {
        if self == Self::CompositeKey { "tenant_id, customer_id" } else { "customer_id" }
    }

    fn list_columns(self) -> String {
        format!("{}, {VALUE_COLUMNS}", self.get_key_columns())
    }

    pub fn build_flow(self) -> String {
        const KEY_CAST: &str = "- cast: {column: customer_id, to: bigint}";
        let replacements: &[(&str, &str)] = match self {
            Self::Customers | Self::Shuffled => &[],
            Self::CompositeKey => &[
                ("{customer_id: text,", "{tenant_id: text, customer_id: text,"),
                ("{customer_id: bigint", "{tenant_id: bigint not null, customer_id: bigint"),
                ("[customer_id]", "[tenant_id, customer_id]"),
                (KEY_CAST, "- cast: {columns: [tenant_id, customer_id], to: bigint}"),
            ],
            Self::TextKey => &[("customer_id: bigint", "customer_id: varchar(32)"), (KEY_CAST, "")],
        };
        let without_tests = CUSTOMERS_FLOW.split("\ntests:").next().unwrap();
        replacements.iter().fold(without_tests.into(), |flow: String, (old, new)| {
            assert!(flow.contains(old), "the customers flow no longer contains `{old}`");
            flow.replace(old, new)
        })
    }
}

/// A derived table whose column `n` counts from 1 to `row_count`. On MySQL it needs [`execute_generation`].
pub fn build_number_table(env: &TestEnvironment, row_count: usize) -> String {
    env.choose_by_dialect(
        format!("generate_series(1, CAST({row_count} AS bigint)) AS numbers(n)"),
        format!("(WITH RECURSIVE r(n) AS (SELECT CAST(1 AS signed) UNION ALL SELECT n + 1 FROM r WHERE n < {row_count}) SELECT n FROM r) AS numbers"),
    )
}

/// Executes `sql`, which generates a source. On MySQL it skips the binary log, and may recurse without limit.
pub async fn execute_generation(env: &mut TestEnvironment, sql: &str) {
    let mysql_sql = format!(
        "SET sql_log_bin = 0, cte_max_recursion_depth = 4294967295, tmp_table_size = 1 << 30, sort_buffer_size = 1 << 28; \
         {sql}; SET sql_log_bin = 1, tmp_table_size = DEFAULT, sort_buffer_size = DEFAULT"
    );
    env.execute_sql(env.choose_by_dialect(sql, &mysql_sql)).await;
}

/// A pseudorandom integer below `bound` for each `n`, the same on both engines. Each `stream` is another sequence.
fn build_random_sql(stream: u64, bound: &str) -> String {
    let multiplier = fastrand::Rng::with_seed(stream).u32(1 << 29..1 << 31);
    let residue = format!("((n + 1000) * {multiplier} % 2147483647)");
    format!("({residue} * {residue} % 2147483647 % {bound})")
}

/// About 5% repeat an earlier id, 3% have a bad email, 1% a negative amount, and 2% are deleted.
pub async fn generate_customers(env: &mut TestEnvironment, job: Job, row_count: usize) {
    let choose_by_percent = |stream, percent: u8, rare: &str, common: &str| {
        format!("CASE WHEN {} < {percent} THEN {rare} ELSE {common} END", build_random_sql(stream, "100"))
    };
    let choose_uniformly = |stream, values: &[&str], bound: usize| {
        let branches: String =
            values.iter().enumerate().map(|(index, value)| format!(" WHEN {index} THEN '{value}'")).collect();
        format!("CASE {}{branches} END", build_random_sql(stream, &bound.to_string()))
    };
    let pad_random = |stream, bound, width| format!("lpad(concat({}), {width}, '0')", build_random_sql(stream, bound));
    let first_name = choose_uniformly(1, &["Élodie", "Jörg", "Ana", "Kenji", "Zoë", "Omar", "Mia", "José"], 8);
    let last_name = choose_uniformly(2, &["Martin", "Müller", "Souza", "Sato", "Clark", "Núñez", "Jensen"], 7);
    let sign = choose_by_percent(3, 1, "'-'", "''");
    let mut columns = vec![
        ("customer_id", if job == Job::TextKey { "concat('customer-', id)" } else { "concat(id)" }.to_owned()),
        ("name", format!("concat(padding, {first_name}, ' ', {last_name}, padding, padding)")),
        ("email", format!("concat('user', id, {}, 'example.com', padding)", choose_by_percent(4, 3, "' at '", "'@'"))),
        (
            "phone",
            format!("concat('(', 200 + {}, ') 555-', {})", build_random_sql(5, "800"), pad_random(6, "10000", 4)),
        ),
        // The sixth value is NULL.
        ("country", choose_uniformly(7, &["usa", "U.S.", "Germany", "FR", "JP"], 6)),
        ("amount", format!("concat({sign}, 1 + {}, '.', {})", build_random_sql(8, "9999"), pad_random(9, "100", 2))),
        ("status", choose_by_percent(10, 2, "'deleted'", "'active'")),
    ];
    if job == Job::CompositeKey {
        columns.insert(0, ("tenant_id", "concat(id % 97)".into()));
    }
    let text_type = env.choose_by_dialect("text", "varchar(255)");
    let definitions: String = columns.iter().map(|(name, _)| format!("{name} {text_type}, ")).collect();
    let values: String = columns.iter().map(|(_, value)| format!("{value}, ")).collect();
    let updated_at = format!(
        "TIMESTAMP '2023-11-14 22:13:20' + {}",
        env.choose_by_dialect("n * INTERVAL '1' SECOND", "INTERVAL n SECOND")
    );
    let id = choose_by_percent(11, 5, &format!("1 + {}", build_random_sql(12, "n")), "n");
    let order =
        if job == Job::Shuffled { format!(" ORDER BY {}", build_random_sql(13, "2147483647")) } else { String::new() };
    let sql = format!(
        "DROP TABLE IF EXISTS raw.raw_customers; CREATE TABLE raw.raw_customers ({definitions}updated_at TIMESTAMP(6));
         INSERT INTO raw.raw_customers SELECT {values}{updated_at} FROM (SELECT n, {id} AS id, {} AS padding FROM {}) AS ids{order}",
        choose_by_percent(14, 20, "' '", "''"),
        build_number_table(env, row_count),
    );
    execute_generation(env, &sql).await;
    analyze_table(env, "raw.raw_customers").await;
}

/// Finishes deferred work, so that it is not attributed to the next measurement.
pub async fn vacuum_and_checkpoint(env: &mut TestEnvironment) {
    if env.dialect == Dialect::Postgres {
        env.execute_sql("VACUUM ANALYZE").await;
        env.execute_sql("CHECKPOINT").await;
    }
}

pub async fn analyze_table(env: &mut TestEnvironment, table: &str) {
    env.execute_sql(&format!("{} {table}", env.choose_by_dialect("VACUUM ANALYZE", "ANALYZE TABLE"))).await;
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum ChangeKind {
    /// Update the rows in place
    Update,
    /// Append new rows, as in a change log
    Append,
}

/// Changes the phone of one customer in a hundred, and dates the change after every other row.
pub async fn change_customers(env: &mut TestEnvironment, job: Job, change_kind: ChangeKind, round: usize) {
    let (phone, condition) = (format!("'(100) 555-{round:04}'"), "customer_id LIKE '%07'");
    env.execute_sql(&match change_kind {
        ChangeKind::Update => format!(
            "UPDATE raw.raw_customers SET phone = {phone}, updated_at = updated_at + INTERVAL '30' DAY WHERE {condition}"
        ),
        ChangeKind::Append => format!(
            "INSERT INTO raw.raw_customers SELECT {}, name, email, {phone}, country, amount, status, \
             updated_at + INTERVAL '{}' DAY FROM raw.raw_customers WHERE {condition} AND phone NOT LIKE '(100)%'",
            job.get_key_columns(), 30 * (round + 1)
        ),
    })
    .await;
    analyze_table(env, "raw.raw_customers").await;
}

/// Has no guarded casts, counts or quarantine. `filter` is appended to the source's WHERE clause.
pub fn build_plain_query(env: &TestEnvironment, job: Job, filter: &str) -> String {
    let (global_flag, matches) = env.choose_by_dialect((", 'g'", "~"), ("", "REGEXP"));
    let key_type = match job {
        Job::TextKey => env.choose_by_dialect("varchar(32)", "char(32)"),
        Job::Customers | Job::CompositeKey | Job::Shuffled => env.choose_by_dialect("bigint", "signed"),
    };
    let (key, columns) = (job.get_key_columns(), job.list_columns());
    let format_key =
        |template: &str| key.split(", ").map(|name| template.replace('?', name)).collect::<Vec<_>>().join(", ");
    let [partition, key_values] = ["", " AS ?"].map(|alias| format_key(&format!("CAST(? AS {key_type}){alias}")));
    env.expand_schemas(&format!(
        "SELECT {columns} FROM (
  SELECT {key}, trim(name) AS name, trim(email) AS email, regexp_replace(phone, '[^0-9]', ''{global_flag}) AS phone,
    {COUNTRY_SQL} AS country,
    CAST(amount AS decimal(12,2)) AS amount, CAST(amount AS decimal(12,2)) >= 5000 AS is_big, updated_at
  FROM (
    SELECT {key_values}, name, email, phone, country, amount, status, updated_at,
      row_number() OVER (PARTITION BY {partition} ORDER BY updated_at DESC) AS row_rank
    FROM raw.raw_customers WHERE TRUE {filter}
  ) AS ranked
  WHERE row_rank = 1 AND status <> 'deleted'
) AS cleaned WHERE email {matches} '^[^@ ]+@[^@ ]+$' AND amount >= 0"
    ))
}

/// The plain query for DuckDB, in which the database is attached as `db`.
pub fn build_duckdb_query(env: &TestEnvironment, job: Job) -> String {
    let key = job.get_key_columns();
    let key_type = if job == Job::TextKey { "varchar" } else { "bigint" };
    let key_casts: Vec<_> = key.split(", ").map(|name| format!("CAST({name} AS {key_type}) AS {name}")).collect();
    env.expand_schemas(&format!(
        "WITH latest AS (
  FROM (SELECT * REPLACE ({}) FROM db.raw.raw_customers)
  QUALIFY row_number() OVER (PARTITION BY {key} ORDER BY updated_at DESC) = 1
), cleaned AS (
  SELECT {key}, trim(name) AS name, trim(email) AS email, regexp_replace(phone, '[^0-9]', '', 'g') AS phone,
    {COUNTRY_SQL} AS country,
    CAST(amount AS decimal(12,2)) AS amount, CAST(latest.amount AS decimal(12,2)) >= 5000 AS is_big, updated_at
  FROM latest WHERE status <> 'deleted'
)
FROM cleaned WHERE regexp_matches(email, '^[^@ ]+@[^@ ]+$') AND amount >= 0",
        key_casts.join(", ")
    ))
}

pub fn build_count_then_upsert_sql(env: &TestEnvironment, job: Job, table: &str) -> String {
    let build_assignments = |table: &str| {
        VALUE_COLUMNS.split(", ").map(|name| format!("{name} = {table}.{name}")).collect::<Vec<_>>().join(", ")
    };
    let upsert = env.choose_by_dialect(
        format!("ON CONFLICT ({}) DO UPDATE SET {}", job.get_key_columns(), build_assignments("excluded")),
        format!("ON DUPLICATE KEY UPDATE {}", build_assignments("cleaned")),
    );
    let (query, columns) = (build_plain_query(env, job, ""), job.list_columns());
    format!(
        "BEGIN; SELECT count(*) FROM raw.raw_customers; SELECT count(*) FROM ({query}) AS accepted; INSERT INTO {table} ({columns}) {query} {upsert}; COMMIT"
    )
}

/// Tables with the same values in `columns` have the same digest, which starts with the row count.
pub async fn compute_table_digest(env: &mut TestEnvironment, table: &str, columns: &str) -> String {
    // `concat_ws` would exceed PostgreSQL's limit of 100 arguments.
    let hash = env.choose_by_dialect(
        format!("hashtext(CAST(ROW({columns}) AS text))"),
        format!("crc32(concat_ws('|', {columns}))"),
    );
    env.execute_sql(&format!("SELECT count(*), sum({hash}) FROM {table}")).await.concat()
}

/// Ignores the fractional digits of `updated_at`, whose number depends on which implementation created the table.
pub async fn compute_customers_digest(env: &mut TestEnvironment, job: Job, table: &str) -> String {
    let updated_at = format!("CAST(updated_at AS {}(0))", env.choose_by_dialect("timestamp", "datetime"));
    compute_table_digest(env, table, &job.list_columns().replace("updated_at", &updated_at)).await
}

/// The bytes of WAL or binlog written so far.
pub async fn get_log_bytes(env: &mut TestEnvironment) -> u64 {
    let rows = env
        .execute_sql(env.choose_by_dialect("SELECT 0, pg_current_wal_insert_lsn() - '0/0'", "SHOW BINARY LOGS"))
        .await;
    rows.iter().map(|row| row.split('|').nth(1).unwrap().parse::<u64>().unwrap()).sum()
}
