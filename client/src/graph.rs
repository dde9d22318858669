//! Runs the rules of a deployment, each as soon as its dependencies have succeeded.

use std::{collections::BTreeMap, num::NonZeroUsize, time::Duration};

use rulebound_api::proto::{Commit, DispatchRequest, GetGraphRequest, GraphRule, Run, RunState};
use rulebound_core::{Reason, Result, bail, ensure, names::format_names};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::{
    CallResult, Clients,
    follow::{RunEvent, RunFollower, RunObserver, has_failure_reason},
};

pub struct RunOptions {
    pub deployment: String,
    /// Runs only this rule, ignoring its dependencies.
    pub rule: Option<String>,
    /// Repeating an id returns the runs that committed, and starts the others again.
    pub request_id: Option<String>,
    /// Each rule receives those that it declares.
    pub parameters: BTreeMap<String, String>,
    pub full: bool,
    pub allow_deletes: bool,
    pub rebuild: bool,
    /// For each rule.
    pub time_limit: Option<Duration>,
    pub max_concurrency: NonZeroUsize,
}

impl RunOptions {
    fn to_dispatch_request(&self) -> Result<DispatchRequest> {
        ensure!(self.request_id.as_ref().is_none_or(|id| !id.is_empty()), InvalidRequest, "the request id is empty");
        Ok(DispatchRequest {
            deployment: self.deployment.clone(),
            rule: self.rule.clone().unwrap_or_default(),
            request_id: self.request_id.clone().unwrap_or_default(),
            parameters: self.parameters.clone(),
            detach: true,
            full: self.full,
            allow_deletes: self.allow_deletes,
            rebuild: self.rebuild,
            time_limit_ms: self.time_limit.map_or(0, |limit| limit.as_millis().max(1).try_into().unwrap_or(u32::MAX)),
            ..DispatchRequest::default()
        })
    }
}

impl Clients {
    /// Returns one run for each rule, in dependency order. The run of a skipped rule has no state.
    /// `cancellation` cancels the runs in progress, and skips the rules that have not started.
    pub async fn run_graph(
        &self,
        options: &RunOptions,
        cancellation: CancellationToken,
        observer: RunObserver,
    ) -> Result<Vec<Run>> {
        let request = options.to_dispatch_request()?;
        let mut follower = RunFollower { runner: self.runner()?, cancellation, observer };
        let graph_request =
            GetGraphRequest { deployment: request.deployment.clone(), request_id: request.request_id.clone() };
        match follower.runner.get_graph(graph_request).await.into_message() {
            Ok(graph) => {
                let rules = select_rules(graph.rules, options)?;
                check_resumable(&rules)?;
                schedule_rules(&follower, &rules, &request, options.max_concurrency.get()).await
            }
            // A dispatch is refused for the same reason, and records the refusal in the audit log.
            Err(error) if error.reason.is_refusal() => {
                let mut run = follower.clone().run_rule(request).await;
                // The dispatch named no rule, and the deployment has several.
                if has_failure_reason(&run, Reason::InvalidRequest) {
                    return Err(error);
                }
                if run.rule.is_empty() {
                    run.rule.clone_from(&options.deployment);
                }
                (follower.observer)(RunEvent::Ended, &run);
                Ok(vec![run])
            }
            Err(error) => Err(error),
        }
    }
}

fn select_rules(mut rules: Vec<GraphRule>, options: &RunOptions) -> Result<Vec<GraphRule>> {
    let deployment = &options.deployment;
    let is_undeclared = |name: &&String| rules.iter().all(|rule| !rule.parameters.contains_key(*name));
    if let Some(name) = options.parameters.keys().find(is_undeclared) {
        bail!(InvalidRequest, "no rule of `{deployment}` has a parameter `{name}`");
    }
    if let Some(selected) = &options.rule {
        let rule_names = format_names(rules.iter().map(|rule| &rule.rule));
        rules.retain(|rule| rule.rule == *selected);
        rules.iter_mut().for_each(|rule| rule.depends_on.clear());
        ensure!(!rules.is_empty(), NotFound, "`{deployment}` has no rule `{selected}`; it has {rule_names}");
    }
    Ok(rules)
}

/// The result of a replaced plan can be returned again, but must not be combined with new runs under one request id.
fn check_resumable(rules: &[GraphRule]) -> Result<()> {
    let (pending, repeated): (Vec<_>, Vec<_>) = rules.iter().partition(|rule| rule.earlier_plan_hash.is_empty());
    let replaced = repeated.iter().find(|rule| rule.earlier_plan_hash != rule.plan_hash && !rule.plan_hash.is_empty());
    if let Some(GraphRule { rule, .. }) = replaced.filter(|_| !pending.is_empty()) {
        bail!(PinMismatch, "this request id ran a plan of `{rule}` that has been replaced since; use a new request id");
    }
    Ok(())
}

async fn schedule_rules(
    follower: &RunFollower,
    rules: &[GraphRule],
    template: &DispatchRequest,
    mut max_concurrency: usize,
) -> Result<Vec<Run>> {
    let mut pending: Vec<&GraphRule> = rules.iter().collect();
    let (mut running, mut ended) = (JoinSet::new(), BTreeMap::<String, Run>::new());
    loop {
        let has_succeeded = |name: &String| ended.get(name).is_some_and(|run| run.state() == RunState::Succeeded);
        while running.len() < max_concurrency
            && !follower.cancellation.is_cancelled()
            && let Some(index) = pending.iter().position(|rule| rule.depends_on.iter().all(has_succeeded))
        {
            running.spawn(follower.clone().run_rule(build_rule_request(pending.remove(index), template)));
        }
        let Some(result) = running.join_next().await else { break };
        let run = result.map_err(|_| Reason::Internal.with_message("the task that watches a run failed"))?;
        // These runs may themselves have reached the datasource's `max_runs`, so retry with fewer.
        if max_concurrency > 1 && has_failure_reason(&run, Reason::Overloaded) {
            max_concurrency = running.len().clamp(1, max_concurrency - 1);
            pending.extend(rules.iter().find(|rule| rule.rule == run.rule));
        } else {
            (follower.observer)(RunEvent::Ended, &run);
            ended.insert(run.rule.clone(), run);
        }
    }
    let skip_rule = |rule: &GraphRule| {
        let run = Run { rule: rule.rule.clone(), commit: Commit::NotCommitted.into(), ..Run::default() };
        (follower.observer)(RunEvent::Ended, &run);
        run
    };
    Ok(rules.iter().map(|rule| ended.remove(&rule.rule).unwrap_or_else(|| skip_rule(rule))).collect())
}

fn build_rule_request(rule: &GraphRule, template: &DispatchRequest) -> DispatchRequest {
    // Pins the plan rather than the publication, so that publishing the same plans again does not fail the dispatch.
    let plan_hash = if rule.earlier_plan_hash.is_empty() { &rule.plan_hash } else { &rule.earlier_plan_hash };
    let mut request =
        DispatchRequest { rule: rule.rule.clone(), expected_plan_hash: plan_hash.clone(), ..template.clone() };
    request.parameters.retain(|name, _| rule.parameters.contains_key(name));
    request
}
