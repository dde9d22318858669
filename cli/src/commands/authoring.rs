//! Commands for writing a rule: `profile`, `init` and `test`.

use std::{io::Write, path::Path, process::ExitCode};

use rulebound_api::proto::*;
use rulebound_client::{CallResult, require_response_field};
use rulebound_core::{Result, ensure};
use serde_json::json;

use super::{Session, apply, to_exit_code, to_file_error};
use crate::{
    arguments::SampleArguments,
    output::{print_stdout, rows},
};

impl Session {
    async fn fetch_profile(&self, SampleArguments { datasource, relation, rows }: SampleArguments) -> Result<Profile> {
        let request = ProfileRelationRequest { datasource, relation, rows };
        require_response_field(
            self.clients.runner()?.profile_relation(request).await.into_message()?.profile,
            "profile",
        )
    }

    pub async fn show_profile(&self, sample: SampleArguments) -> Result<()> {
        self.format.print_result(self.fetch_profile(sample).await?, rows::print_profile);
        Ok(())
    }

    pub async fn write_draft(&self, sample: SampleArguments, name: Option<String>) -> Result<()> {
        let profile = self.fetch_profile(sample).await?;
        let omitted_columns: Vec<_> =
            profile.columns.iter().filter(|column| column.r#type.is_empty()).cloned().collect();
        let request = DraftFlowRequest { profile: Some(profile), name: name.unwrap_or_default() };
        let draft = self.clients.compiler()?.draft_flow(request).await.into_message()?;
        let files =
            [require_response_field(draft.flow, "flow")?, require_response_field(draft.deployment, "deployment")?];
        for SourceFile { name, .. } in &files {
            ensure!(!name.contains('/') && name.ends_with(".yaml"), Internal, "the compiler named a file `{name}`");
            let is_absent = Path::new(name).symlink_metadata().is_err();
            ensure!(is_absent, InvalidRequest, "`{name}` exists, and nothing was written; choose another `--name`");
        }
        for SourceFile { name, text } in &files {
            let result = std::fs::File::create_new(name).and_then(|mut file| file.write_all(text.as_bytes()));
            result.map_err(to_file_error(Path::new(name)))?;
        }
        let [flow, deployment] = files.map(|file| file.name);
        let omitted_json: Vec<_> =
            omitted_columns.iter().map(|column| json!({"name": column.name, "reason": column.doubt})).collect();
        self.format.print_result(json!({"flow": flow, "deployment": deployment, "omitted_columns": omitted_json}), |_| {
            print_stdout(format!("wrote {flow} and {deployment}"));
            for ColumnProfile { name, doubt, .. } in &omitted_columns {
                print_stdout(format!(
                    "column `{name}` is left out, because {doubt}; to copy it, read a view that converts or renames it"
                ));
            }
            print_stdout("The rule replaces the target's rows with a copy of the source. Suggested steps are commented out.");
            print_stdout(format!("Read both files, then: rulebound apply {flow} {deployment} --create-tables"));
        });
        Ok(())
    }

    pub async fn run_tests(&self, flow: &Path, datasource: Option<String>) -> Result<ExitCode> {
        let flow = apply::read_source_file(flow)?;
        if let Some(code) = apply::report_diagnostics(self.clients.check_flow(&flow, None).await?, self.format) {
            return Ok(code);
        }
        let results = self.clients.run_flow_tests(flow, datasource).await?;
        ensure!(!results.is_empty(), InvalidFile, "the flow has no `tests`");
        let failed_count = results.iter().filter(|result| !result.passed).count();
        self.format.print_result(RunTestsResponse { results }, |RunTestsResponse { results }| {
            for TestResult { name, rule, passed, problems, changes } in &results {
                print_stdout(format!("{} {rule}: {name}", if *passed { "passed" } else { "FAILED" }));
                problems.iter().for_each(|problem| print_stdout(format!("  {problem}")));
                rows::print_changes(changes, ["unexpected", "[expected → actual]", "missing"]);
            }
            print_stdout(format!("{} passed, {failed_count} failed", results.len() - failed_count));
        });
        Ok(to_exit_code(failed_count == 0))
    }
}
