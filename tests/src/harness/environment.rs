//! An isolated test environment. In its SQL, `raw.`, `clean.` and `state.` expand to its own schemas.

use std::{
    collections::BTreeMap,
    ops::RangeInclusive,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use regex::Regex;
use rulebound_api::{
    from_status,
    proto::{DispatchRequest, PlanSummary, Run, SourceFile, WatchRunRequest},
};
use rulebound_client::Clients;
use rulebound_core::{Dialect, Result};
use rulebound_plan::documents::{Access, Backend};
use rulebound_service::config::Config;

use super::{CUSTOMERS_CSV, CUSTOMERS_FLOW, Database, MASKING_SECRET, get_server_url};

pub struct TestEnvironment {
    pub dialect: Dialect,
    /// Written into the deployment files that it builds. `None` is `auto`.
    pub backend: Option<Backend>,
    pub url: String,
    /// The prefix of its schema names.
    pub prefix: String,
    pub database: Database,
    pub clients: Clients,
    /// The schema prefix of the environment whose `raw` tables are the sources, if it is not this one.
    remote_prefix: Option<String>,
    memory_limit_mb: Option<u32>,
    directory: tempfile::TempDir,
}

pub async fn with_environment(dialect: Dialect, test: impl AsyncFnOnce(&mut TestEnvironment)) {
    eprintln!("on {dialect}");
    let mut env = TestEnvironment::new(dialect, &get_server_url(dialect)).await;
    test(&mut env).await;
    env.drop_schemas().await;
}

pub async fn for_each_dialect(test: impl AsyncFn(&mut TestEnvironment)) {
    for dialect in Dialect::ALL {
        with_environment(*dialect, &test).await;
    }
}

/// Runs `test` with each backend on each dialect, whatever `RULEBOUND_BACKEND` is.
pub async fn for_each_backend(test: impl AsyncFn(&mut TestEnvironment)) {
    for backend in Backend::ALL {
        eprintln!("with the {backend} backend");
        for_each_dialect(async |env| {
            env.backend = Some(*backend);
            test(env).await
        })
        .await;
    }
}

/// Returns `None` for `auto`.
pub fn parse_backend(text: &str) -> Result<Option<Backend>, String> {
    match text {
        "" | "auto" => Ok(None),
        _ => Backend::from_keyword(text).map(Some).ok_or_else(|| format!("`{text}` is not auto, arrow or pushdown")),
    }
}

fn write_config(directory: &Path, prefix: &str, url: &str, memory_limit_mb: Option<u32>, extra: &str) -> Config {
    let memory_limit = memory_limit_mb.map_or(String::new(), |limit| {
        let spill_directory = directory.join("spill");
        std::fs::create_dir_all(&spill_directory).unwrap();
        format!("runner.memory_limit_mb = {limit}\nrunner.spill_directory = {spill_directory:?}\n")
    });
    let text = format!(
        "{memory_limit}masking.secret = \"{MASKING_SECRET}\"\n[datasources.shop]\nurl = \"{url}\"\nwritable = [\"{prefix}_clean\"]\nstate_schema = \"{prefix}_state\"\n{extra}\n"
    );
    std::fs::write(directory.join("rulebound.toml"), text).unwrap();
    Config::load(Some(&directory.join("rulebound.toml"))).unwrap()
}

impl TestEnvironment {
    /// Uses existing schemas, with a new directory and metadata store.
    pub async fn attach(dialect: Dialect, url: &str, prefix: String) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let clients =
            rulebound::host_services(&write_config(directory.path(), &prefix, url, None, "")).await.unwrap().clients;
        Self {
            dialect,
            backend: parse_backend(&std::env::var("RULEBOUND_BACKEND").unwrap_or_default()).expect("RULEBOUND_BACKEND"),
            memory_limit_mb: None,
            url: url.into(),
            prefix,
            database: Database::connect(url).await,
            clients,
            remote_prefix: None,
            directory,
        }
    }

    pub async fn new(dialect: Dialect, url: &str) -> Self {
        let mut env = Self::attach(dialect, url, format!("t{:012x}", fastrand::u64(..1 << 48))).await;
        let (prefix, options) = (&env.prefix, env.choose_by_dialect("", " CHARSET utf8mb4"));
        env.execute_sql(&format!("CREATE SCHEMA {prefix}_raw{options}; CREATE SCHEMA {prefix}_clean{options}")).await;
        env
    }

    pub async fn drop_schemas(mut self) {
        for schema in ["raw", "clean", "state"] {
            let drop =
                format!("DROP SCHEMA IF EXISTS {}_{schema}{}", self.prefix, self.choose_by_dialect(" CASCADE", ""));
            self.execute_sql(&drop).await;
        }
    }

    pub fn choose_by_dialect<T>(&self, postgres: T, mysql: T) -> T {
        if self.dialect == Dialect::Postgres { postgres } else { mysql }
    }

    /// As in `postgres, auto`.
    pub fn describe_engine(&self) -> String {
        format!("{}, {}", self.dialect, self.backend.map_or("auto", Backend::as_str))
    }

    pub fn resolve_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// `extra` is TOML that is appended to `[datasources.shop]`, and may start other tables.
    pub async fn configure_datasource(&mut self, url: &str, extra: &str) {
        let config =
            write_config(self.directory.path(), &self.prefix, url, self.memory_limit_mb, &self.expand_schemas(extra));
        self.clients = rulebound::host_services(&config).await.unwrap().clients;
    }

    pub async fn extend_config(&mut self, extra: &str) {
        self.configure_datasource(&self.url.clone(), extra).await;
    }

    /// Sets `runner.memory_limit_mb`, with the spill directory `spill`, and restarts the hosted services. Call it
    /// before other configuration changes, which it would discard.
    pub async fn set_memory_limit(&mut self, memory_limit_mb: u32) {
        self.memory_limit_mb = Some(memory_limit_mb);
        self.extend_config("").await;
    }

    /// Binds the read-only datasets of later flows to the `raw` schema of `source`, as the datasource `remote`.
    pub async fn use_remote_source(&mut self, source: &TestEnvironment) {
        self.extend_config(
            &source.expand_schemas(&format!(
                "[datasources.remote]\nurl = \"{}\"\nstate_schema = \"{{state}}\"",
                source.url
            )),
        )
        .await;
        self.remote_prefix = Some(source.prefix.clone());
    }

    pub fn load_config(&self) -> Config {
        Config::load(Some(&self.resolve_path("rulebound.toml"))).unwrap()
    }

    /// Expands `raw.`, `clean.` and `state.` to this environment's schemas. `{raw}` expands to the bare schema name.
    pub fn expand_schemas(&self, text: &str) -> String {
        static SCHEMA: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r"\b(raw|clean|state)(\.)|\{(raw|clean|state)\}").unwrap());
        SCHEMA.replace_all(text, format!("{}_$1$3$2", self.prefix)).into()
    }

    /// `TIMESTAMP(6)` and `TIMESTAMPTZ` become MySQL's `DATETIME(6)`.
    pub async fn execute_sql(&mut self, sql: &str) -> Vec<String> {
        let sql = self.expand_schemas(sql);
        let portable = sql
            .replace("TIMESTAMP(6)", "DATETIME(6)")
            .replace("TIMESTAMPTZ", "DATETIME(6)")
            .replace(" UUID", " CHAR(36)");
        self.database.fetch_rows(&self.choose_by_dialect(sql, portable)).await
    }

    /// Returns the rows of `clean.{name}`, sorted.
    pub async fn read_table(&mut self, name: &str) -> Vec<String> {
        let mut rows = self.execute_sql(&format!("SELECT * FROM clean.{name}")).await;
        rows.sort();
        rows
    }

    pub async fn open_connection(&self) -> Database {
        Database::connect(&self.url).await
    }

    pub async fn insert_rows(&mut self, table: &str, rows: &[Vec<Option<String>>]) {
        let format_literal = |cell: &Option<String>| {
            cell.as_ref().map_or("NULL".into(), |text| format!("'{}'", text.replace('\'', "''")))
        };
        for rows in rows.chunks(5_000) {
            let values: Vec<String> = rows
                .iter()
                .map(|row| format!("({})", row.iter().map(format_literal).collect::<Vec<_>>().join(",")))
                .collect();
            let insert = format!("INSERT INTO {} VALUES {}", self.expand_schemas(table), values.join(","));
            self.database.fetch_rows(&insert).await;
        }
    }

    /// Inserts one row for each number, from its values joined by `|`.
    pub async fn insert_generated_rows(
        &mut self,
        table: &str,
        numbers: RangeInclusive<u32>,
        build_row: impl Fn(u32) -> String,
    ) {
        let split_row = |row: String| row.split('|').map(|value| (value != "NULL").then(|| value.into())).collect();
        self.insert_rows(table, &numbers.map(build_row).map(split_row).collect::<Vec<_>>()).await;
    }

    pub async fn count_rows(&mut self, from: &str) -> u64 {
        self.execute_sql(&format!("SELECT count(*) FROM {from}")).await[0].parse().unwrap()
    }

    /// Creates `table` with text columns, except for the timestamp `updated_at`. An empty field is NULL.
    pub async fn load_csv(&mut self, table: &str, text: &str) {
        let mut reader = csv::Reader::from_reader(text.as_bytes());
        let format_column =
            |name: &str| format!("\"{name}\" {}", if name == "updated_at" { "TIMESTAMP(6)" } else { "TEXT" });
        let columns: Vec<String> = reader.headers().unwrap().iter().map(format_column).collect();
        self.execute_sql(&format!("CREATE TABLE {table} ({})", columns.join(", "))).await;
        let parse_record =
            |record: csv::StringRecord| record.iter().map(|field| (!field.is_empty()).then(|| field.into())).collect();
        self.insert_rows(table, &reader.records().map(|record| parse_record(record.unwrap())).collect::<Vec<_>>())
            .await;
    }

    /// Loads the source of the customers example and publishes its flow.
    pub async fn publish_customers_example(&mut self) {
        self.load_csv("raw.raw_customers", CUSTOMERS_CSV).await;
        self.publish_flow(CUSTOMERS_FLOW).await;
    }

    /// Builds the flow file and the deployment `d`. Each dataset is bound to a table of its name, in `clean` if a rule
    /// writes it and otherwise in `raw`.
    pub fn build_source_files(&self, flow: &str) -> (SourceFile, SourceFile) {
        let flow = SourceFile { name: "flow.yaml".into(), text: flow.into() };
        let checked = rulebound_compiler_core::check_flow(&flow.text).unwrap_or_else(|problems| {
            panic!(
                "{}\n{}",
                problems.into_error(&rulebound_compiler_core::SourceFile {
                    name: flow.name.clone(),
                    text: flow.text.clone()
                }),
                flow.text
            )
        });
        let mut schemas = BTreeMap::new();
        for (dataset, access) in checked.versions.iter().flat_map(|version| version.contract.list_required_bindings()) {
            *schemas.entry(dataset).or_default() |= access != Access::Read;
        }
        let format_binding = |(dataset, is_written): (_, bool)| match (is_written, &self.remote_prefix) {
            (true, _) => format!("  {dataset}: {{datasource: shop, relation: clean.{dataset}}}\n"),
            (false, None) => format!("  {dataset}: {{datasource: shop, relation: raw.{dataset}}}\n"),
            (false, Some(remote_prefix)) => {
                format!("  {dataset}: {{datasource: remote, relation: {remote_prefix}_raw.{dataset}}}\n")
            }
        };
        let bindings: String = schemas.into_iter().map(format_binding).collect();
        let backend = self.backend.map_or(String::new(), |backend| format!("backend: {backend}\n"));
        let text = self.expand_schemas(&format!(
            "deployment: d\nflow: {}\n{backend}datasets:\n{bindings}quarantine: clean.quarantine\n",
            checked.release.flow
        ));
        (flow, SourceFile { name: "deployment.yaml".into(), text })
    }

    pub fn write_source_files(&self, flow: &str) {
        for file in <[SourceFile; 2]>::from(self.build_source_files(flow)) {
            std::fs::write(self.resolve_path(&file.name), file.text).unwrap();
        }
    }

    pub async fn try_publish_flow(&self, flow: &str) -> Result<()> {
        let (flow, deployment) = self.build_source_files(flow);
        let applied = self.clients.apply_flow(flow, deployment, true).await?;
        self.clients.compiler()?.publish(applied.to_publish_request()).await.map_err(from_status)?;
        Ok(())
    }

    pub async fn publish_flow(&self, flow: &str) {
        self.try_publish_flow(flow).await.unwrap_or_else(|error| panic!("{}: {error}\n{flow}", error.reason.name()));
    }

    /// Publishes a variant of the customers flow as the deployment `name`, with the target `clean.{name}`.
    pub async fn publish_deployment(&self, name: &str, flow: &str) -> Vec<PlanSummary> {
        let (flow, mut file) = self.build_source_files(flow);
        file.text = file
            .text
            .replace("deployment: d", &format!("deployment: {name}"))
            .replace("clean.customers", &format!("clean.{name}"));
        let applied = self.clients.apply_flow(flow, file, true).await.unwrap();
        self.clients.compiler().unwrap().publish(applied.to_publish_request()).await.unwrap();
        applied.plans
    }

    pub fn build_request(&self) -> DispatchRequest {
        DispatchRequest { deployment: "d".into(), ..DispatchRequest::default() }
    }

    /// Returns the ended run, even if it failed. An error means that no run started.
    pub async fn dispatch_and_wait(&self, request: DispatchRequest) -> Result<Run> {
        let mut runner = self.clients.runner()?;
        let mut run = runner
            .dispatch(DispatchRequest { detach: true, ..request })
            .await
            .map_err(from_status)?
            .into_inner()
            .run
            .unwrap();
        if run.ended_at.is_empty() {
            let mut phases =
                runner.watch_run(WatchRunRequest { run_id: run.id.clone() }).await.map_err(from_status)?.into_inner();
            while let Some(next) = phases.message().await.map_err(from_status)? {
                run = next.run.unwrap();
            }
        }
        Ok(run)
    }

    /// Asserts that the run succeeds and that its row counts are consistent.
    pub async fn run_request(&self, request: DispatchRequest) -> Run {
        let run = self.dispatch_and_wait(request).await.unwrap();
        assert_eq!(run.error, None);
        let counts = run.counts.unwrap();
        assert_eq!(
            counts.rows_in,
            counts.rows_filtered
                + counts.rows_rejected
                + counts.rows_deduplicated
                + counts.rows_merged
                + counts.rows_out
        );
        assert_eq!(counts.rows_out, counts.rows_inserted + counts.rows_updated + counts.rows_unchanged);
        run
    }

    /// Runs the flow and returns its non-zero counts, as in `in=2 out=2 inserted=2`.
    pub async fn run_flow(&self) -> String {
        Self::format_counts(&self.run_request(self.build_request()).await)
    }

    pub fn format_counts(run: &Run) -> String {
        let counts = serde_json::to_value(run.counts.unwrap()).unwrap();
        let non_zero_counts = counts.as_object().unwrap().iter().filter(|(_, count)| **count != 0);
        non_zero_counts
            .map(|(name, count)| format!("{}={count}", name.trim_start_matches("rows_")))
            .collect::<Vec<_>>()
            .join(" ")
    }

    /// Returns the error of the dispatch or of its run, as `REASON: message`.
    pub async fn expect_request_failure(&self, request: DispatchRequest) -> String {
        let error = self
            .dispatch_and_wait(request)
            .await
            .map_or_else(Some, |run| run.get_error())
            .expect("the run succeeded, but a failure was expected");
        format!("{}: {error}", error.reason.name())
    }

    pub async fn expect_run_failure(&self) -> String {
        self.expect_request_failure(self.build_request()).await
    }

    pub async fn expect_publish_error(&self, flow: &str) -> String {
        let error = self.try_publish_flow(flow).await.expect_err("the flow was published, but an error was expected");
        format!("{}: {error}", error.reason.name())
    }
}
