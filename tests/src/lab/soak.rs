//! Many dispatches with repeated ids over three replicas, which are killed at random.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use rulebound_api::proto::{DispatchRequest, ListRunsRequest};

use crate::harness::{TestEnvironment, wait_until};

/// Every run inserts rows for its number, so a second execution would report them as unchanged.
const FLOW: &str = "flow: soak
datasets:
  src: {columns: {id: integer}}
  dst: {key: [id, number], columns: {id: integer, number: integer}}
rules:
  r:
    from: src
    into: dst
    parameters: {number: integer}
    steps:
      - {assert: id > 0, on_failure: quarantine}
      - derive: {number: :number}";
const REPLICA_COUNT: usize = 3;
const CLIENT_COUNT: usize = 6;

#[derive(Debug, Default)]
pub struct SoakReport {
    pub dispatch_count: usize,
    pub committed_count: usize,
    pub kill_count: usize,
    /// Calls that failed and were retried.
    pub retry_count: usize,
    /// The RSS of the replica that is never killed, sampled after each quarter of the dispatches.
    pub memory_kb: Vec<u64>,
    /// Database sessions, sampled at the same times.
    pub connection_counts: Vec<u64>,
}

/// Panics if a run is lost, duplicated or left unresolved.
pub async fn run_soak_test(env: &mut TestEnvironment, dispatch_count: usize, seed: u64) -> SoakReport {
    env.execute_sql("CREATE TABLE raw.src (id integer); INSERT INTO raw.src VALUES (1), (2), (-1)").await;
    env.publish_flow(FLOW).await;
    let mut replicas = Vec::new();
    for _ in 0..REPLICA_COUNT {
        replicas.push(env.start_runner().await);
    }
    let (mut random, mut report) =
        (fastrand::Rng::with_seed(seed), SoakReport { dispatch_count, ..SoakReport::default() });
    let (mut results, mut calls) = (BTreeMap::<usize, BTreeSet<String>>::new(), tokio::task::JoinSet::new());
    // Each request id occurs about twice, in nearby dispatches.
    let mut pending_numbers: Vec<usize> =
        (0..dispatch_count).rev().map(|index| index / 2 + random.usize(..3)).collect();
    let mut completed_count = 0;
    while completed_count < dispatch_count {
        while let Some(number) = pending_numbers.pop_if(|_| calls.len() < CLIENT_COUNT) {
            let parameters = [("number".into(), number.to_string())].into();
            let request =
                DispatchRequest { request_id: format!("request {number}"), parameters, ..env.build_request() };
            let mut runner = replicas[random.usize(..REPLICA_COUNT)].1.runner().unwrap();
            calls.spawn(async move { (number, runner.dispatch(request).await.map_err(rulebound_api::from_status)) });
        }
        match calls.join_next().await.unwrap().unwrap() {
            (number, Ok(response)) => {
                let run = response.into_inner().run.unwrap();
                assert_eq!(TestEnvironment::format_counts(&run), "in=3 rejected=1 out=2 inserted=2 quarantined=1");
                results.entry(number).or_default().insert(run.id);
                completed_count += 1;
            }
            (number, Err(error)) => {
                assert!(error.reason.is_retryable(), "{error:?}");
                report.retry_count += 1;
                pending_numbers.push(number);
                continue;
            }
        }
        if completed_count % (dispatch_count / 4) == 0 {
            report.memory_kb.push(replicas[0].0.read_memory_kb("VmRSS"));
            let sessions = env.choose_by_dialect(
                "pg_stat_activity WHERE backend_type = 'client backend'",
                "information_schema.processlist",
            );
            report
                .connection_counts
                .push(env.execute_sql(&format!("SELECT count(*) FROM {sessions}")).await[0].parse().unwrap());
        }
        if completed_count % 40 == 20 {
            tokio::time::sleep(Duration::from_millis(random.u64(..30))).await;
            let replica_index = random.usize(1..REPLICA_COUNT);
            replicas[replica_index].0.send_signal("KILL");
            replicas[replica_index] = env.start_runner().await;
            report.kill_count += 1;
        }
    }
    assert_exactly_once(env, &results).await;
    SoakReport { committed_count: results.len(), ..report }
}

async fn assert_exactly_once(env: &mut TestEnvironment, results: &BTreeMap<usize, BTreeSet<String>>) {
    assert!(results.values().all(|runs| runs.len() == 1), "a request has two results");
    let reported_run_ids: BTreeSet<String> = results.values().flatten().cloned().collect();
    assert_eq!(
        BTreeSet::from_iter(env.execute_sql("SELECT run_id FROM state.ledger WHERE report IS NOT NULL").await),
        reported_run_ids
    );
    assert_eq!((env.read_table("dst").await.len(), env.read_table("quarantine").await.len()), (2 * results.len(), 1));
    let mut runs = Vec::new();
    let are_runs_resolved = async || {
        let mut request = ListRunsRequest::default();
        runs.clear();
        loop {
            let page = env.clients.runner().unwrap().list_runs(request.clone()).await.unwrap().into_inner();
            runs.extend(page.runs);
            request.page_token = page.next_page_token;
            if request.page_token.is_empty() {
                return runs.iter().all(|run| run.is_final());
            }
        }
    };
    wait_until("every run is resolved", are_runs_resolved).await;
    assert_eq!(
        runs.into_iter().filter(|run| run.error.is_none()).map(|run| run.id).collect::<BTreeSet<_>>(),
        reported_run_ids
    );
}
