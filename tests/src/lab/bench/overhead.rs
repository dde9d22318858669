//! The overhead of a dispatch, compared with sending its statements directly.

use std::time::{Duration, Instant};

use rulebound_api::proto::*;
use rulebound_plan::{
    Param,
    documents::{Backend, Deployment, RuleVersion, Snapshot},
};
use rulebound_sql::program::{ListedStatement, Precondition, list_temporary_tables};
use sqlx::AssertSqlSafe;

use super::{compute_median, measure_seconds, print_header, workload};
use crate::harness::{CUSTOMERS_FLOW, Database, StoreAccess, TestEnvironment};

const CLIENT_COUNT: usize = 16;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Section {
    Latency,
    Throughput,
    LargeStore,
    Compilation,
}

/// A deployment's request, and the statements and connection of its baseline.
type Client = (DispatchRequest, Vec<ListedStatement>, Database);

/// Executes the statements of a rerun without checks, locks, ledger or store. `extra_sql` runs before the commit.
async fn execute_directly(database: &mut Database, statements: &[ListedStatement], extra_sql: &str) {
    macro_rules! send {
        ($connection:expr, $sql:expr) => {{
            let get_param_value =
                |param: &Param| if let Param::Value(text) = param { text.clone() } else { "2026-01-01".into() };
            let query =
                $sql.params.iter().fold(sqlx::query(AssertSqlSafe(&*$sql.text)).persistent(false), |query, param| {
                    query.bind(get_param_value(param))
                });
            if $sql.params.is_empty() {
                sqlx::raw_sql(AssertSqlSafe(&*$sql.text)).execute($connection).await
            } else {
                query.execute($connection).await
            }
            .map(drop)
            .unwrap()
        }};
    }
    database.fetch_rows("BEGIN").await;
    for ListedStatement { statement, .. } in statements
        .iter()
        .filter(|listed| matches!(listed.precondition, Precondition::Always | Precondition::TargetNotEmpty))
    {
        match database {
            Database::Postgres(connection) => send!(&mut *connection, statement.get_sql()),
            Database::Mysql(connection) => send!(&mut *connection, statement.get_sql()),
        }
    }
    let drop = format!("; DROP TEMPORARY TABLE IF EXISTS {}", list_temporary_tables(1).join(", "));
    database
        .fetch_rows(&format!("{extra_sql}COMMIT{}", if matches!(database, Database::Mysql(_)) { &drop } else { "" }))
        .await;
}

/// Publishes one deployment for each client. On any backend, the baseline is the statements of the pushdown plan.
async fn deploy_per_client(env: &mut TestEnvironment) -> Vec<Client> {
    let mut clients = Vec::new();
    for number in 0..CLIENT_COUNT {
        let deployment = format!("d{number}");
        let measured_backend = env.backend.replace(Backend::Pushdown);
        let plans = env.publish_deployment(&deployment, CUSTOMERS_FLOW).await;
        env.backend = measured_backend;
        env.publish_deployment(&deployment, CUSTOMERS_FLOW).await;
        let store_access = StoreAccess::new(env).await;
        let plan =
            store_access.build_statements(&store_access.load_document(plans[0].plan_hash.parse().unwrap()).await).await;
        let mut database = env.open_connection().await;
        database
            .fetch_rows(
                &env.expand_schemas(env.choose_by_dialect("SET jit = off", "USE {state}; SET sql_mode = DEFAULT")),
            )
            .await;
        clients.push((
            DispatchRequest { deployment, rule: "clean_customers".into(), ..env.build_request() },
            plan,
            database,
        ));
    }
    clients
}

async fn measure_latency_ms(mut work: impl AsyncFnMut()) -> f64 {
    let mut samples = Vec::new();
    for _ in 0..500 {
        samples.push(measure_seconds(work()).await.0 * 1e3);
    }
    compute_median(&samples)
}

async fn measure_throughput(mut work: impl AsyncFnMut()) -> f64 {
    let (start, mut count) = (Instant::now(), 0.0);
    while start.elapsed() < Duration::from_secs(5) {
        work().await;
        count += 1.0;
    }
    count / start.elapsed().as_secs_f64()
}

fn print_row(label: &str, rulebound: f64, baseline: f64) {
    println!("| {label} | {rulebound:.1} | {baseline:.1} | {:.2} |", rulebound / baseline);
}

/// An empty `sections` selects all.
pub async fn run_overhead_benchmark(env: &mut TestEnvironment, sections: &[Section]) {
    let is_selected = |section| sections.is_empty() || sections.contains(&section);
    workload::generate_customers(env, workload::Job::Customers, 10).await;
    env.execute_sql("CREATE TABLE clean.log (at integer)").await;
    let _services = env.start_services().await;
    let (mut clients, one_write) =
        (deploy_per_client(env).await, env.expand_schemas("INSERT INTO clean.log VALUES (1); "));
    // Fills the targets, so that every measured run is a rerun.
    for (request, ..) in &clients {
        env.run_request(request.clone()).await;
    }
    print_header(&[&env.describe_engine(), "Rulebound", "Baseline", "Ratio"]);
    if is_selected(Section::Latency) {
        compare_latency(env, &mut clients[0], &one_write).await;
    }
    if is_selected(Section::Throughput) {
        compare_throughput(env, &mut clients, &one_write).await;
    }
    if is_selected(Section::LargeStore) {
        compare_store_sizes(env, &clients[0].0).await;
    }
    if is_selected(Section::Compilation) {
        println!("| Compile of 200 steps over 200 columns, ms | {:.1} | | |", measure_compilation(env).await);
    }
}

async fn dispatch_request(env: &TestEnvironment, request: &DispatchRequest) {
    env.clients.runner().unwrap().dispatch(request.clone()).await.unwrap();
}

async fn compare_latency(env: &TestEnvironment, (request, plan, database): &mut Client, one_write: &str) {
    print_row(
        "Dispatch of 10 rows, ms; its statements sent directly",
        measure_latency_ms(async || dispatch_request(env, request).await).await,
        measure_latency_ms(async || execute_directly(database, plan, "").await).await,
    );
    print_row(
        "The same; with one row written, so that their commit is flushed too",
        measure_latency_ms(async || dispatch_request(env, request).await).await,
        measure_latency_ms(async || execute_directly(database, plan, one_write).await).await,
    );
}

async fn compare_throughput(env: &TestEnvironment, clients: &mut [Client], one_write: &str) {
    let rulebound = futures_util::future::join_all(
        clients.iter().map(|(request, ..)| measure_throughput(async || dispatch_request(env, request).await)),
    )
    .await;
    let direct = futures_util::future::join_all(
        clients
            .iter_mut()
            .map(|(_, plan, database)| measure_throughput(async || execute_directly(database, plan, "").await)),
    )
    .await;
    print_row("Dispatches a second, 16 clients; the same directly", rulebound.iter().sum(), direct.iter().sum());

    let flushed = futures_util::future::join_all(
        clients
            .iter_mut()
            .map(|(_, plan, database)| measure_throughput(async || execute_directly(database, plan, one_write).await)),
    );
    print_row("The same; with one row written", rulebound.iter().sum(), flushed.await.iter().sum());
}

/// Alternates between two pairs of services, one on a large store and one on a small copy.
async fn compare_store_sizes(env: &mut TestEnvironment, request: &DispatchRequest) {
    StoreAccess::new(env).await.execute_sql("VACUUM INTO $1", &[env.resolve_path("few.db").to_str().unwrap()]).await;
    fill_store(env).await;
    let large = env.clients.clone();
    env.extend_config("[store]\npath = \"few.db\"").await;
    let small_services = env.start_services().await;
    let mut samples = [const { [const { Vec::new() }; 2] }; 2];
    for (store, clients) in [&large, &env.clients].into_iter().enumerate().cycle().take(1_000) {
        let (mut runner, mut compiler) = (clients.runner().unwrap(), clients.compiler().unwrap());
        samples[0][store]
            .push(measure_seconds(async { runner.dispatch(request.clone()).await.unwrap() }).await.0 * 1e3);
        let lists = async {
            runner
                .list_runs(ListRunsRequest { deployment: "d0".into(), page_size: 10, ..Default::default() })
                .await
                .unwrap();
            compiler
                .list_documents(ListDocumentsRequest { kind: "plan".into(), page_size: 10, ..Default::default() })
                .await
                .unwrap();
        };
        samples[1][store].push(measure_seconds(lists).await.0 * 1e3);
    }
    for (label, [large, small]) in ["Dispatch", "Lists"].into_iter().zip(&samples) {
        print_row(
            &format!("{label} with 10,000 plans and 1M runs stored, ms; with few"),
            compute_median(large),
            compute_median(small),
        );
    }
    drop(small_services);
    env.extend_config("").await;
}

async fn fill_store(env: &TestEnvironment) {
    let (mut store_access, numbers) = (StoreAccess::new(env).await, |count| {
        format!("WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {count})")
    });
    let plans = "INSERT INTO documents SELECT printf('%064x', i), kind, 'd' || (i % 500), 'compiled', body, envelope, i FROM n, (SELECT * FROM documents WHERE kind = 'plan' LIMIT 1)";
    let runs = "INSERT INTO runs SELECT printf('00%034x', i), 'd' || (i % 500), rule, datasources, hex(randomblob(32)), hex(randomblob(32)), arguments, 1, 0, i, report FROM n, (SELECT * FROM runs LIMIT 1)";
    for sql in [
        format!("{} {plans}", numbers(10_000)),
        format!("{} {runs}", numbers(1_000_000)),
        "PRAGMA wal_checkpoint(TRUNCATE)".into(),
    ] {
        store_access.execute_sql(&sql, &[]).await;
    }
}

/// Returns the median milliseconds to compile a stored rule version to a plan.
async fn measure_compilation(env: &mut TestEnvironment) -> f64 {
    let repeat_template =
        |template: &str| (0..200).map(|n| template.replace('#', &n.to_string())).collect::<Vec<_>>().join(", ");
    env.execute_sql(&format!("CREATE TABLE raw.wide ({})", repeat_template("c# varchar(9)"))).await;
    let (source, target, steps) = (
        repeat_template("c#: text"),
        repeat_template("c#: integer"),
        repeat_template("{cast: {column: c#, to: integer}, on_failure: quarantine}"),
    );
    env.publish_flow(&format!("flow: f\ndatasets: {{wide: {{columns: {{{source}}}}}, out: {{key: c0, columns: {{{target}}}}}}}\nrules: {{r: {{from: wide, into: out, steps: [{steps}]}}}}")).await;
    let store_access = StoreAccess::new(env).await;
    let (plan, mut snapshots) = (store_access.load_published_plan().await, Vec::new());
    for relation in &plan.relations {
        snapshots.push((relation.snapshot, store_access.load_document::<Snapshot>(relation.snapshot).await));
    }
    let (deployment, version) = (
        store_access.load_document::<Deployment>(store_access.load_publication().await.revision).await,
        store_access.load_document::<RuleVersion>(plan.rule_version).await,
    );
    let snapshots: Vec<_> = snapshots.iter().map(|(id, snapshot)| (*id, snapshot)).collect();
    measure_latency_ms(async || {
        assert_eq!(
            rulebound_compiler_core::compile(&deployment, &version, &snapshots).unwrap().queries.len(),
            plan.queries.len()
        )
    })
    .await
}
