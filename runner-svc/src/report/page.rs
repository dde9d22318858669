//! Renders a report as HTML. `maud` escapes all text, and the page's content security policy forbids scripts and loads.

use maud::{DOCTYPE, Markup, PreEscaped, html};
use rulebound_core::{names::sanitize_for_terminal, time};
use rulebound_store::{Run, RunState, Verdict};

use super::{Report, charts, graph};
use crate::{deployments::GraphRule, maintenance::quarantine::QuarantineGroup};

pub fn render_html(Report { deployment, graph, runs, quarantine }: &Report) -> String {
    // Failed rules come first, then those with warnings, then those with rejected rows.
    let mut rules: Vec<&GraphRule> = graph.rules.iter().collect();
    rules.sort_by_cached_key(|rule| {
        let last_run = runs.iter().find(|run| run.rule == *rule.rule);
        let has_rejected_rows = last_run.and_then(|run| run.counts).is_some_and(|counts| counts.rows_rejected > 0);
        [get_rule_status(last_run) != "failed", get_rule_status(last_run) != "warned", !has_rejected_rows]
    });
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { (deployment) " · Rulebound" }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                header {
                    h1 { (deployment) }
                    p.quiet { "Publication " (graph.publication) " · as of " (format_minute(&time::format_rfc3339(time::get_current_microseconds()))) }
                }
                section.graph { (graph::render_graph(&graph.rules, runs)) }
                @for rule in rules {
                    @let rule_runs: Vec<&Run> = runs.iter().filter(|run| run.rule == *rule.rule).collect();
                    (render_rule_section(rule, &rule_runs, quarantine.iter().filter(|group| group.rule == *rule.rule).collect()))
                }
            }
        }
    };
    sanitize_for_terminal(&page.into_string())
}

pub(super) fn format_minute(rfc3339: &str) -> String {
    rfc3339.replace('T', " ").chars().take(16).chain(" UTC".chars()).collect()
}

/// Uses a comma as the thousands separator.
pub(super) fn format_count(count: u64) -> String {
    if count < 1_000 { count.to_string() } else { format!("{},{:03}", format_count(count / 1_000), count % 1_000) }
}

pub(super) fn get_rule_status(last_run: Option<&Run>) -> String {
    match last_run {
        None => "idle".into(),
        Some(run)
            if run.state == RunState::Succeeded && run.checks.iter().any(|check| check.verdict == Verdict::Warned) =>
        {
            "warned".into()
        }
        Some(run) => run.state.as_str().into(),
    }
}

fn render_rule_section(rule: &GraphRule, runs: &[&Run], quarantine: Vec<&QuarantineGroup>) -> Markup {
    let (last_run, last_counted_run) = (runs.first().copied(), runs.iter().find(|run| run.counts.is_some()));
    html! {
        section id=(rule.rule) {
            h2 { (rule.rule) span class={"badge " (get_rule_status(last_run))} { (get_rule_status(last_run)) } }
            @match last_run {
                None => p.quiet { "It has not run yet." },
                Some(run) => p.quiet {
                    "Last run at " (format_minute(&run.started_at)) " by " (run.caller)
                    @if run.incremental { " · incremental" }
                }
            }
            @if let Some(error) = last_run.and_then(|run| run.error.as_ref()) {
                p.error { (error.reason) ": " (error.message) }
            }
            @if rule.writes.is_none() {
                (render_checks(runs))
            } @else if let Some(run) = last_counted_run {
                div.columns {
                    div { (charts::render_funnel(run)) }
                    div { (charts::render_history(runs)) }
                }
            }
            @if !quarantine.is_empty() { (render_quarantine(&quarantine)) }
        }
    }
}

fn render_checks(runs: &[&Run]) -> Markup {
    let measured_runs: Vec<_> = runs.iter().filter(|run| !run.checks.is_empty()).collect();
    html! {
        @if let Some(last_run) = measured_runs.first() {
            table {
                tr { th { "Check" } th { "Verdict" } th.number { "Value" } th { "Over time" } }
                @for check in &last_run.checks {
                    tr {
                        td { (check.name) }
                        td { span class={"badge " (check.verdict)} { (check.verdict) } }
                        td.number { (check.value) }
                        td {
                            @for run in measured_runs.iter().rev() {
                                @for past_check in run.checks.iter().filter(|past_check| past_check.name == check.name) {
                                    span class={"tick " (past_check.verdict)}
                                        title={(format_minute(&run.started_at)) ": " (past_check.verdict) ", " (past_check.value)} {}
                                }
                            }
                        }
                    }
                }
            }
        }
    }
}

fn render_quarantine(groups: &[&QuarantineGroup]) -> Markup {
    html! {
        h3 { "In quarantine" }
        table {
            tr { th { "Step" } th { "Cause" } th.number { "Rows" } th { "Commonest values" } }
            @for group in groups {
                tr {
                    td { (group.step) }
                    td { (group.cause) @if !group.column.is_empty() { " in " (group.column) } }
                    td.number { (format_count(group.rows)) }
                    td { @for value_count in &group.commonest { code { (value_count.value) } span.quiet { " ×" (format_count(value_count.rows)) " " } } }
                }
            }
        }
    }
}
