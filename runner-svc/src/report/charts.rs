//! Charts of one run's steps, and of a rule's runs over time.

use maud::{Markup, html};
use rulebound_store::{Counts, Run, RunState};

use super::page::{format_count, format_minute};

fn format_percent(part: u64, total: u64) -> String {
    // A minimum size keeps a small nonzero count visible.
    let share = if part == 0 { 0.0 } else { (100.0 * part as f64 / total.max(1) as f64).max(0.8) };
    format!("{share:.2}%")
}

pub fn render_funnel(run: &Run) -> Markup {
    let counts = run.counts.unwrap_or_default();
    let max_rows = run.steps.iter().map(|step| step.rows_in).fold(counts.rows_in, u64::max);
    let totals = [
        ("read", counts.rows_in),
        ("rejected", counts.rows_rejected),
        ("inserted", counts.rows_inserted),
        ("updated", counts.rows_updated),
        ("deleted", counts.rows_deleted),
        ("unchanged", counts.rows_unchanged),
    ];
    html! {
        dl { @for (name, rows) in totals { div { dt { (name) } dd { (format_count(rows)) } } } }
        table.funnel {
            tr { th { "Step" } th {} th.number { "Out" } th.number { "Failed" } }
            @for step in &run.steps {
                @let dropped = step.rows_in.saturating_sub(step.rows_out + step.rows_failed);
                tr {
                    td { (step.name) }
                    td.bar {
                        @for (css_class, rows) in [("kept", step.rows_out), ("dropped", dropped), ("rejected", step.rows_failed)] {
                            span class=(css_class) style={"width:" (format_percent(rows, max_rows))} title={(format_count(rows)) " " (css_class)} {}
                        }
                    }
                    td.number { (format_count(step.rows_out)) }
                    td.number {
                        @if step.rows_failed > 0 { (format_count(step.rows_failed)) }
                        @if step.rows_warned > 0 { " " (format_count(step.rows_warned)) " warned" }
                    }
                }
            }
        }
    }
}

/// `runs` are newest first.
pub fn render_history(runs: &[&Run]) -> Markup {
    html! {
        (render_bars("Rows read", "kept", runs, |counts| counts.rows_in))
        (render_bars("Rows rejected", "rejected", runs, |counts| counts.rows_rejected))
        p.axis.quiet {
            @for run in runs.last().into_iter().chain(runs.first().filter(|_| runs.len() > 1)) { span { (format_minute(&run.started_at)) } }
        }
    }
}

fn render_bars(title: &str, css_class: &str, runs: &[&Run], select_count: fn(Counts) -> u64) -> Markup {
    let count_rows = |run: &Run| select_count(run.counts.unwrap_or_default());
    let max_rows = runs.iter().map(|run| count_rows(run)).max().unwrap_or(0);
    html! {
        h3 { (title) span.quiet { @if max_rows == 0 { " · none" } @else { " · at most " (format_count(max_rows)) } } }
        div.bars hidden[max_rows == 0] {
            @for run in runs.iter().rev() {
                span class=(if run.state == RunState::Succeeded { css_class } else { "dropped" })
                    style={"height:" (format_percent(count_rows(run), max_rows))}
                    title={(format_minute(&run.started_at)) ": " (format_count(count_rows(run))) ", " (run.state.as_str())} {}
            }
        }
    }
}
