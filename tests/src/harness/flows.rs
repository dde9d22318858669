//! Builders for small flows, and their diagnostics.

use rulebound_compiler_core::{SourceFile, diagnose};

/// Builds a flow with one rule, `r`, from `src` into `dst`.
pub fn build_flow(source_columns: &str, key: &str, target_columns: &str, rule_options: &str) -> String {
    format!(
        "flow: f\ndatasets:\n  src: {{columns: {{{source_columns}}}}}\n  dst: {{key: [{key}], columns: {{{target_columns}}}}}\nrules:\n  r: {{from: src, into: dst, {rule_options}}}\n"
    )
}

/// Builds a flow whose source and target both have `columns`, with the key `id`.
pub fn build_copy_flow(columns: &str, rule_options: &str) -> String {
    build_flow(columns, "id", columns, rule_options)
}

/// Formats the diagnostics of `flow` as `message; help`, one per line. Empty if the flow is valid.
pub fn format_diagnostics(flow: &str) -> String {
    let diagnostics = diagnose(&SourceFile { name: "flow.yaml".into(), text: flow.into() }, None);
    diagnostics.iter().map(|diagnostic| format!("{}; {}\n", diagnostic.message, diagnostic.help)).collect()
}
