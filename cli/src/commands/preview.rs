//! `preview`.

use std::process::ExitCode;

use rulebound_client::RulePreview;
use rulebound_core::{Result, names::format_names};
use serde_json::{Value, json};

use super::{Session, collect_parameters, to_exit_code};
use crate::{
    arguments::PlanSelection,
    output::{print_stdout, rows, runs},
};

impl Session {
    pub async fn preview_rules(
        &self,
        selection: PlanSelection,
        parameters: &[(String, String)],
        sample_count: u32,
    ) -> Result<ExitCode> {
        let (PlanSelection { deployment, rule }, parameters) = (selection, collect_parameters(parameters)?);
        let previews = self.clients.preview_rules(&deployment, rule.as_deref(), &parameters, sample_count).await?;
        self.format.print_result(json!({"previews": previews.iter().map(preview_to_json).collect::<Vec<_>>()}), |_| {
            previews.iter().for_each(print_preview);
            print_stdout("nothing was written");
        });
        Ok(to_exit_code(previews.iter().all(|preview| preview.run.error.is_none())))
    }
}

fn get_unavailable_reason(RulePreview { changing_rules, .. }: &RulePreview) -> Option<String> {
    (!changing_rules.is_empty())
        .then(|| format!("a run would first change its input, through {}", format_names(changing_rules)))
}

fn preview_to_json(preview: &RulePreview) -> Value {
    let run = runs::run_to_json(&preview.run);
    match get_unavailable_reason(preview) {
        Some(reason) => json!({"run": run, "rejections": [], "changes": [], "unavailable": reason}),
        None => json!({"run": run, "rejections": preview.rejections, "changes": preview.changes}),
    }
}

fn print_preview(preview: &RulePreview) {
    let (run, rule) = (&preview.run, &preview.run.rule);
    if let Some(reason) = get_unavailable_reason(preview) {
        return print_stdout(format!(
            "{rule}: cannot be previewed, as {reason}. `--rule {rule}` previews it on the tables as they are\n"
        ));
    }
    let verdict = if run.error.is_some() { "fail" } else { "succeed" };
    print_stdout(format!("{rule}: would {verdict} (backend: {})", run.backend));
    runs::print_run_details(run);
    preview.rejections.iter().for_each(rows::print_rejection);
    print_stdout("");
    rows::print_changes(&preview.changes, ["insert", "update", "delete"]);
}
