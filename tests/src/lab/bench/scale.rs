//! The customers flow with many rows, many runs or a remote source, in a runner process whose peak memory can be read.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use rulebound_api::{
    from_status,
    proto::{DispatchRequest, GetRunRequest, RunState},
};
use rulebound_core::Dialect;

use super::{
    compute_median, measure_seconds, print_header,
    workload::{ChangeKind, Job, change_customers, generate_customers, vacuum_and_checkpoint},
};
use crate::harness::{CUSTOMERS_FLOW, Process, StoreAccess, TestEnvironment, with_environment};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

fn read_peak_memory_mb(runner: &Process) -> u64 {
    runner.read_memory_kb("VmHWM") * 1_024 / 1_000_000
}

/// Each size gets a new runner. Ratios are to the first size.
pub async fn run_scale_benchmark(env: &mut TestEnvironment, row_counts: &[usize], rounds: usize) {
    print_header(&[&env.describe_engine(), "First load, s", "Ratio", "Rerun, s", "Ratio", "Runner's peak memory, MB"]);
    let mut baseline = None;
    for row_count in row_counts {
        env.execute_sql("DROP TABLE IF EXISTS clean.customers").await;
        generate_customers(env, Job::Customers, *row_count).await;
        let services = env.start_services().await;
        env.publish_flow(CUSTOMERS_FLOW).await;
        let [mut first_loads, mut reruns] = [Vec::new(), Vec::new()];
        for round in 0..rounds {
            env.execute_sql("TRUNCATE clean.customers").await;
            vacuum_and_checkpoint(env).await;
            first_loads.push(measure_seconds(env.run_flow()).await.0);
            eprintln!(
                "  {row_count} rows, first load: {:.2} s, {} MB",
                first_loads[round],
                read_peak_memory_mb(&services.runner)
            );
            change_customers(env, Job::Customers, ChangeKind::Update, round).await;
            vacuum_and_checkpoint(env).await;
            reruns.push(measure_seconds(env.run_flow()).await.0);
        }
        let [first_load, rerun] = [first_loads, reruns].map(|samples| compute_median(&samples));
        let [baseline_first_load, baseline_rerun] = *baseline.get_or_insert([first_load, rerun]);
        println!(
            "| {row_count} rows | {first_load:.2} | {:.1} | {rerun:.2} | {:.1} | {} |",
            first_load / baseline_first_load,
            rerun / baseline_rerun,
            read_peak_memory_mb(&services.runner)
        );
    }
}

/// Starts `run_count` first loads at once, each into its own target, and polls the runner and its store until they end.
pub async fn run_concurrency_benchmark(env: &mut TestEnvironment, row_count: usize, run_count: usize, rounds: usize) {
    generate_customers(env, Job::Customers, row_count).await;
    env.extend_config(&format!("max_runs = {}", run_count.max(1))).await;
    let services = env.start_services().await;
    let deployments: Vec<String> = (0..run_count).map(|number| format!("d{number}")).collect();
    for deployment in &deployments {
        env.publish_deployment(deployment, CUSTOMERS_FLOW).await;
    }
    let (store, runner) = (StoreAccess::new(env).await.store, env.clients.runner().unwrap());
    let title = env.describe_engine();
    print_header(&[
        &title,
        "Time, s",
        "Failures",
        "Runner's peak memory, MB",
        "Oldest heartbeat, s",
        "Slowest GetRun, s",
    ]);
    for _ in 0..rounds {
        for deployment in &deployments {
            env.execute_sql(&format!("TRUNCATE clean.{deployment}")).await;
        }
        vacuum_and_checkpoint(env).await;
        let start_time = Instant::now();
        let dispatches = deployments.iter().map(async |deployment| {
            let request = DispatchRequest { deployment: deployment.clone(), detach: true, ..env.build_request() };
            runner.clone().dispatch(request).await.map(|response| response.into_inner().run.unwrap().id)
        });
        let (mut errors, mut run_ids) = (Vec::new(), Vec::new());
        for result in futures_util::future::join_all(dispatches).await {
            result.map_or_else(|status| errors.push(from_status(status)), |run_id| run_ids.push(run_id));
        }
        let (mut oldest_heartbeat, mut slowest_call) = (Duration::ZERO, 0.0_f64);
        while !run_ids.is_empty() {
            tokio::time::sleep(POLL_INTERVAL).await;
            let records = store.list_unresolved_runs().await.unwrap();
            oldest_heartbeat = records.iter().map(|record| record.heartbeat_age).fold(oldest_heartbeat, Duration::max);
            // One call for each poll, so that polling does not load the runner.
            let run_id = run_ids.remove(0);
            let (seconds, response) = measure_seconds(runner.clone().get_run(GetRunRequest { run_id })).await;
            slowest_call = slowest_call.max(seconds);
            match response.map(|response| response.into_inner().run.unwrap()) {
                Ok(run) if run.state() == RunState::Running => run_ids.push(run.id),
                Ok(run) => errors.extend(run.get_error()),
                Err(status) => errors.push(from_status(status)),
            }
        }
        let mut failure_counts = BTreeMap::<_, usize>::new();
        for error in &errors {
            eprintln!("  {}: {error}", error.reason.name());
            *failure_counts.entry(error.reason.name()).or_default() += 1;
        }
        println!(
            "| {run_count} runs of {row_count} rows | {:.1} | {} | {} | {:.2} | {slowest_call:.3} |",
            start_time.elapsed().as_secs_f64(),
            if errors.is_empty() { "0".into() } else { format!("{failure_counts:?}") },
            read_peak_memory_mb(&services.runner),
            oldest_heartbeat.as_secs_f64(),
        );
    }
}

/// Compares first loads from the other engine with first loads from the same database.
pub async fn run_transfer_benchmark(env: &mut TestEnvironment, row_count: usize, rounds: usize) {
    generate_customers(env, Job::Customers, row_count).await;
    env.publish_deployment("local_copy", CUSTOMERS_FLOW).await;
    let source_dialect = env.choose_by_dialect(Dialect::Mysql, Dialect::Postgres);
    let measure_loads = async |source: &mut TestEnvironment| {
        generate_customers(source, Job::Customers, row_count).await;
        env.use_remote_source(source).await;
        env.publish_deployment("remote_copy", CUSTOMERS_FLOW).await;
        let (services, mut seconds) = (env.start_services().await, [Vec::new(), Vec::new()]);
        for _ in 0..rounds {
            for (name, seconds) in ["local_copy", "remote_copy"].into_iter().zip(&mut seconds) {
                env.execute_sql("TRUNCATE clean.local_copy; TRUNCATE clean.remote_copy").await;
                vacuum_and_checkpoint(env).await;
                let request = DispatchRequest { deployment: name.into(), ..env.build_request() };
                seconds.push(measure_seconds(env.run_request(request)).await.0);
            }
        }
        let ([local, remote], memory) =
            (seconds.map(|samples| compute_median(&samples)), read_peak_memory_mb(&services.runner));
        print_header(&["", "From the same database, s", "From the other, s", "Ratio", "Runner's peak memory, MB"]);
        let engine = env.describe_engine();
        println!("| {row_count} rows into {engine} | {local:.2} | {remote:.2} | {:.2} | {memory} |", remote / local);
    };
    with_environment(source_dialect, measure_loads).await;
}
