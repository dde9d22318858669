//! JSON and text output of runs.

use rulebound_api::proto::{Counts, Run};
use serde_json::{Value, json};

use super::{print_stderr, print_stdout, print_table};

pub fn runs_to_json(runs: &[Run]) -> Value {
    json!({"runs": runs.iter().map(run_to_json).collect::<Vec<_>>()})
}

pub fn print_run_list(runs: &[Run]) {
    let to_cells = |run: &Run| {
        let (counts, commit) =
            (run.counts.unwrap_or_default(), if run.commit == 0 { String::new() } else { run.format_commit() });
        let (started, rule) =
            (run.started_at.chars().take(19).chain(['Z']).collect(), format!("{}/{}", run.deployment, run.rule));
        let [rows_in, rejected, rows_out] =
            [counts.rows_in, counts.rows_rejected, counts.rows_out].map(|rows| rows.to_string());
        let error = run.error.as_ref().map(|error| error.reason.clone()).unwrap_or_default();
        [run.id.clone(), started, rule, run.format_state(), commit, rows_in, rejected, rows_out, error]
    };
    print_table(
        ["run", "started", "rule", "state", "commit", "in", "rejected", "out", "error"],
        runs.iter().map(to_cells),
    );
}

pub fn run_to_json(run: &Run) -> Value {
    let has_ended = !run.ended_at.is_empty() || run.id.is_empty();
    json!({
        "deployment": run.deployment,
        "rule": run.rule,
        "state": if run.state == 0 { "skipped".into() } else { run.format_state() },
        "commit": has_ended.then(|| run.format_commit()),
        "counts": run.counts.unwrap_or_default(),
        "steps": run.steps,
        "checks": run.checks,
        "error": run.error,
        "incremental": run.incremental,
        "full_because": run.full_because,
        "backend": run.backend,
        "rows_read": run.rows_read,
        "rows_written": run.rows_written,
        "rows_estimated": run.rows_estimated,
        "id": run.id,
        "request_id": run.request_id,
        "plan_hash": run.plan_hash,
        "caller": run.caller,
        "started_at": run.started_at,
        "ended_at": run.ended_at,
    })
}

pub fn print_run(run: &Run) {
    match (run.state, run.checks.is_empty()) {
        (0, _) => print_stdout(format!("{}: skipped, as a rule before it did not succeed", run.rule)),
        (_, true) if run.commit != 0 => print_stdout(format!(
            "{}: {}, {}",
            run.rule,
            run.format_state(),
            run.format_commit().replace("unknown", "commit unknown").replace('_', " ")
        )),
        _ => print_stdout(format!("{}: {}", run.rule, run.format_state())),
    }
    print_run_details(run);
}

pub fn print_run_details(run: &Run) {
    if let Some(counts) = run.counts.filter(|_| run.checks.is_empty()) {
        match (run.incremental, &*run.full_because) {
            (true, _) => print_stdout("  read only the groups of rows that changed"),
            (false, "") => {}
            (false, reason) => print_stdout(format!("  read all of the source, as {reason}")),
        }
        print_totals(counts);
        let steps = run.steps.iter().map(|step| {
            let [rows_in, rows_out, failed, warned] =
                [step.rows_in, step.rows_out, step.rows_failed, step.rows_warned].map(|count| count.to_string());
            [step.name.clone(), rows_in, rows_out, failed, warned]
        });
        if !run.steps.is_empty() {
            print_table(["step", "in", "out", "failed", "warned"], steps);
        }
    }
    if !run.checks.is_empty() {
        print_table(
            ["check", "verdict", "value"],
            run.checks.iter().map(|check| [check.name.clone(), check.verdict.clone(), check.value.clone()]),
        );
    }
    if let Some(error) = &run.error {
        print_stderr(format!("error: {} [{}]", error.message, error.reason));
    }
}

fn print_totals(counts: Counts) {
    let Counts { rows_in, rows_filtered, rows_rejected, rows_deduplicated, rows_merged, rows_out, .. } = counts;
    print_stdout(format!(
        "  {rows_in} in = {rows_filtered} filtered + {rows_rejected} rejected + {rows_deduplicated} deduplicated + {rows_merged} merged + {rows_out} out"
    ));
    let Counts { rows_inserted, rows_updated, rows_unchanged, rows_quarantined, rows_warned, rows_deleted, .. } =
        counts;
    print_stdout(format!(
        "  {rows_inserted} inserted, {rows_updated} updated, {rows_unchanged} unchanged, {rows_deleted} deleted; {rows_quarantined} quarantined, {rows_warned} warned"
    ));
}
