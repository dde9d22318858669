//! The customers flow: a first load, and a rerun with 1% of the rows changed. Times are of the whole process.

use std::num::NonZeroUsize;

use rulebound_core::Dialect;
use rulebound_plan::documents::Backend;

use super::{
    compute_median, measure_seconds,
    network::NetworkProxy,
    peers, print_header,
    workload::{self, ChangeKind, Job, vacuum_and_checkpoint},
};
use crate::harness::{Database, TestEnvironment};

#[derive(clap::Args)]
pub struct ReferenceOptions {
    #[arg(long, default_value_t = 1_000_000)]
    rows: usize,
    #[arg(long, default_value = "3")]
    rounds: NonZeroUsize,
    #[arg(long, default_value = "customers")]
    job: Job,
    /// How 1% of the customers change before a rerun
    #[arg(long, default_value = "update")]
    change: ChangeKind,
    /// Also DuckDB, dbt and SQLMesh
    #[arg(long)]
    peers: bool,
    /// Only these implementations, which may be peers
    #[arg(long, value_delimiter = ',', value_parser = clap::builder::PossibleValuesParser::new(IMPLEMENTATIONS.map(|it| it.name)))]
    only: Vec<String>,
    /// Connect every implementation through a proxy that adds 2 ms to a round trip and allows 1 Gbit/s
    #[arg(long)]
    network: bool,
    /// Also measure the WAL or binary log of a rerun
    #[arg(long)]
    log_size: bool,
}

#[derive(Clone, Copy)]
struct Implementation {
    /// Also the name of its target table.
    name: &'static str,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// On the environment's backend, with the rule's `incremental`, if any.
    Rulebound(Option<&'static str>),
    RuleboundPushdown,
    /// Copies the finished rows within the database. It has no rerun.
    Floor,
    CountThenUpsert,
    Duckdb,
    Dbt,
    Sqlmesh,
}

const IMPLEMENTATIONS: [Implementation; 12] = [
    Implementation { name: "rulebound", kind: Kind::Rulebound(None) },
    Implementation { name: "floor", kind: Kind::Floor },
    Implementation { name: "rulebound_pushdown", kind: Kind::RuleboundPushdown },
    Implementation { name: "rulebound_by_cursor", kind: Kind::Rulebound(Some("{cursor: updated_at, lookback: 10m}")) },
    Implementation { name: "rulebound_by_changes", kind: Kind::Rulebound(Some("changes")) },
    Implementation { name: "count_then_upsert", kind: Kind::CountThenUpsert },
    Implementation { name: "duckdb", kind: Kind::Duckdb },
    Implementation { name: "dbt_merge", kind: Kind::Dbt },
    Implementation { name: "dbt_delete_insert", kind: Kind::Dbt },
    Implementation { name: "dbt_merge_cursor", kind: Kind::Dbt },
    Implementation { name: "sqlmesh", kind: Kind::Sqlmesh },
    Implementation { name: "sqlmesh_cursor", kind: Kind::Sqlmesh },
];

#[derive(Clone, Default)]
struct Samples {
    wall_seconds: Vec<f64>,
    reported_seconds: Vec<f64>,
}

/// One implementation and its measurements.
struct Entry {
    implementation: Implementation,
    label: String,
    first_load: Samples,
    rerun: Samples,
}

struct Benchmark<'a> {
    env: &'a mut TestEnvironment,
    job: Job,
    /// For the implementations that are plain SQL. Unlike the environment's own, it passes through the proxy.
    connection: Database,
}

impl ReferenceOptions {
    fn is_selected(&self, Implementation { name, kind }: Implementation, dialect: Dialect) -> bool {
        let is_supported =
            dialect == Dialect::Postgres || ![Kind::Dbt, Kind::Rulebound(Some("changes"))].contains(&kind);
        let is_default = self.peers || ![Kind::Duckdb, Kind::Dbt, Kind::Sqlmesh].contains(&kind);
        is_supported
            && if self.only.is_empty() { is_default } else { self.only.iter().any(|selected| selected == name) }
    }
}

impl Benchmark<'_> {
    async fn create_entry(&mut self, implementation: Implementation) -> Entry {
        let (Implementation { name, kind }, env) = (implementation, &mut *self.env);
        let (default_backend, mut flow, mut label) = (env.backend, self.job.build_flow(), name.to_owned());
        match kind {
            Kind::Rulebound(_) | Kind::RuleboundPushdown => {
                if let Kind::Rulebound(Some(mode)) = kind {
                    flow = flow.replace("max_rejected", &format!("incremental: {mode}\n    max_rejected"));
                }
                env.backend = if kind == Kind::RuleboundPushdown { Some(Backend::Pushdown) } else { default_backend };
                label += &format!(" ({})", env.publish_deployment(name, &flow).await[0].backend);
                env.backend = default_backend;
            }
            Kind::Floor | Kind::CountThenUpsert | Kind::Duckdb => {
                let like = env.choose_by_dialect("(LIKE clean.rulebound INCLUDING ALL)", "LIKE clean.rulebound");
                env.execute_sql(&format!("CREATE TABLE clean.{name} {like}")).await;
            }
            Kind::Dbt | Kind::Sqlmesh => {}
        }
        Entry { implementation, label, first_load: Samples::default(), rerun: Samples::default() }
    }

    async fn reset_targets(&mut self, entries: &[Entry]) {
        for Implementation { name, kind } in entries.iter().map(|entry| entry.implementation) {
            match kind {
                Kind::Sqlmesh => peers::reset_sqlmesh(self.env, name).await,
                Kind::Dbt => drop(self.env.execute_sql(&format!("DROP TABLE IF EXISTS clean.{name}")).await),
                _ => drop(self.env.execute_sql(&format!("TRUNCATE clean.{name}")).await),
            }
        }
        self.env.execute_sql("TRUNCATE clean.rulebound; TRUNCATE state.source_groups").await;
    }

    /// Returns the seconds that the implementation reports itself. `first_as_of` is set for a first load.
    async fn run_implementation(
        &mut self,
        Implementation { name, kind }: Implementation,
        first_as_of: Option<&str>,
    ) -> Option<f64> {
        let (env, job, table) = (&*self.env, self.job, format!("clean.{name}"));
        let sql = match kind {
            Kind::Rulebound(_) | Kind::RuleboundPushdown => {
                env.run_cli(&format!("run {name}")).await.expect_success();
                return None;
            }
            Kind::Duckdb => return peers::run_duckdb(env, job, &table).await,
            Kind::Dbt => return peers::run_dbt(env, job, name).await,
            Kind::Sqlmesh => return peers::run_sqlmesh(env, job, name, first_as_of).await,
            Kind::Floor => format!("INSERT INTO {table} SELECT * FROM clean.rulebound"),
            Kind::CountThenUpsert => workload::build_count_then_upsert_sql(env, job, &table),
        };
        self.connection.fetch_rows(&env.expand_schemas(&sql)).await;
        None
    }

    /// Adds one sample to `entry`.
    async fn measure_entry(&mut self, entry: &mut Entry, first_as_of: Option<&str>) {
        let Implementation { name, kind } = entry.implementation;
        if kind == Kind::Floor && self.env.execute_sql("SELECT 1 FROM clean.rulebound LIMIT 1").await.is_empty() {
            self.env.run_cli("run rulebound").await.expect_success();
        }
        if (kind, self.env.dialect, first_as_of) == (Kind::Sqlmesh, Dialect::Mysql, None) {
            peers::index_sqlmesh(self.env, self.job, name).await;
        }
        vacuum_and_checkpoint(self.env).await;
        let (seconds, reported_seconds) =
            measure_seconds(self.run_implementation(entry.implementation, first_as_of)).await;
        let (load, samples) =
            if first_as_of.is_some() { ("first load", &mut entry.first_load) } else { ("rerun", &mut entry.rerun) };
        eprintln!("  {name}, {load}: {seconds:.3} s");
        samples.wall_seconds.push(seconds);
        samples.reported_seconds.extend(reported_seconds);
    }

    /// Stores the first digest in `expected`, and asserts that each later one equals it.
    async fn check_target(&mut self, name: &str, expected: &mut Option<String>) {
        let digest = workload::compute_customers_digest(self.env, self.job, &format!("clean.{name}")).await;
        assert_eq!(
            &digest,
            expected.get_or_insert_with(|| digest.clone()),
            "the target of `{name}` differs from the first"
        );
    }

    async fn print_log_sizes(&mut self, entries: &[Entry], options: &ReferenceOptions) {
        print_header(&["", "Rerun's log, MB"]);
        for entry in entries.iter().filter(|entry| ![Kind::Floor, Kind::Sqlmesh].contains(&entry.implementation.kind)) {
            vacuum_and_checkpoint(self.env).await;
            // The second rerun is reported: without a checkpoint since the first, its WAL has no full-page images.
            let mut byte_count = 0;
            for round in options.rounds.get()..options.rounds.get() + 2 {
                workload::change_customers(self.env, self.job, options.change, round).await;
                let start_position = workload::get_log_bytes(self.env).await;
                self.run_implementation(entry.implementation, None).await;
                byte_count = workload::get_log_bytes(self.env).await - start_position;
            }
            println!("| {} | {:.1} |", entry.label, byte_count as f64 / 1e6);
        }
    }
}

pub async fn run_reference_benchmark(env: &mut TestEnvironment, options: &ReferenceOptions) {
    let &ReferenceOptions { rows, job, change, .. } = options;
    let (seconds, ()) = measure_seconds(workload::generate_customers(env, job, rows)).await;
    eprintln!("  generated {rows} rows in {seconds:.1} s");
    let proxy = options.network.then(|| NetworkProxy::start(&env.url));
    if let Some(proxy) = &proxy {
        env.url = proxy.url.clone();
        env.extend_config("").await;
        print_network_speed(env).await;
    }
    let mut benchmark = Benchmark { connection: env.open_connection().await, env, job };
    let mut entries = Vec::new();
    for (index, implementation) in IMPLEMENTATIONS.into_iter().enumerate() {
        let is_selected = options.is_selected(implementation, benchmark.env.dialect);
        // The first one's table is the template of others.
        if is_selected || index == 0 {
            entries.extend(Some(benchmark.create_entry(implementation).await).filter(|_| is_selected));
        }
    }

    let title =
        format!("{}, {rows} rows, {job:?}{}", benchmark.env.dialect, if options.network { ", network" } else { "" });
    for round in 0..options.rounds.get() {
        benchmark.reset_targets(&entries).await;
        let as_of_query = "SELECT CAST(max(updated_at) + INTERVAL '2' DAY AS date) FROM raw.raw_customers";
        let as_of = benchmark.env.execute_sql(as_of_query).await.concat();
        let [mut first_digest, mut rerun_digest] = [None, None];
        for entry in &mut entries {
            benchmark.measure_entry(entry, Some(&as_of)).await;
            if round == 0 {
                benchmark.check_target(entry.implementation.name, &mut first_digest).await;
            }
        }
        workload::change_customers(benchmark.env, job, change, round).await;
        let is_last_round = round + 1 == options.rounds.get();
        if is_last_round {
            print_header(&[&title, "First load, s", "Ratio", "Rerun, s", "Ratio"]);
        }
        for index in 0..entries.len() {
            if entries[index].implementation.kind != Kind::Floor {
                benchmark.measure_entry(&mut entries[index], None).await;
                if round == 0 {
                    benchmark.check_target(entries[index].implementation.name, &mut rerun_digest).await;
                }
            }
            if is_last_round {
                print_entry(&entries[index], &entries[0]);
            }
        }
    }
    if options.log_size {
        benchmark.print_log_sizes(&entries, options).await;
    }
    // SQLMesh has schemas of its own.
    benchmark.reset_targets(&entries).await;
}

async fn print_network_speed(env: &TestEnvironment) {
    let (mut connection, mut samples) = (env.open_connection().await, Vec::new());
    for _ in 0..21 {
        samples.push(measure_seconds(connection.fetch_rows("SELECT 1")).await.0 * 1e3);
    }
    let download = ["SELECT repeat('x', 1000000)"; 50].join(";");
    let (seconds, _) = measure_seconds(connection.fetch_rows(&download)).await;
    eprintln!(
        "  through the proxy: `SELECT 1` in {:.2} ms, 50 MB at {:.2} Gbit/s",
        compute_median(&samples),
        0.4 / seconds
    );
}

/// A time in parentheses is the one that a peer reports itself.
fn print_entry(entry: &Entry, baseline: &Entry) {
    let format_cells = |samples: &Samples, baseline: &Samples| {
        let [seconds, reported_seconds, baseline_seconds] =
            [&samples.wall_seconds, &samples.reported_seconds, &baseline.wall_seconds]
                .map(|samples| (!samples.is_empty()).then(|| compute_median(samples)));
        format!(
            "{}{} | {}",
            seconds.map_or(String::new(), |seconds| format!("{seconds:.3}")),
            reported_seconds.map_or(String::new(), |seconds| format!(" ({seconds:.2})")),
            seconds
                .zip(baseline_seconds)
                .map_or(String::new(), |(seconds, baseline)| format!("{:.2}", seconds / baseline)),
        )
    };
    let (first_load, rerun) =
        (format_cells(&entry.first_load, &baseline.first_load), format_cells(&entry.rerun, &baseline.rerun));
    println!("| {} | {first_load} | {rerun} |", entry.label);
}
