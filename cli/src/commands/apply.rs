//! `check` and `apply`.

use std::{path::Path, process::ExitCode};

use rulebound_api::proto::{CheckFlowResponse, Diagnostic, Publication, SourceFile};
use rulebound_client::{AppliedDeployment, CallResult};
use rulebound_core::{Reason, Result};
use rulebound_service::config::read_text_file;

use super::Session;
use crate::output::{
    OutputFormat,
    plans::{print_plans, print_publication},
    print_stderr, print_stdout,
};

#[derive(serde::Serialize)]
struct ApplyOutput {
    #[serde(flatten)]
    applied: AppliedDeployment,
    /// Set with `--publish`.
    publication: Option<Publication>,
}

pub fn read_source_file(path: &Path) -> Result<SourceFile> {
    Ok(SourceFile { name: path.display().to_string(), text: read_text_file(path, Reason::InvalidFile)? })
}

/// Prints `diagnostics` and returns the exit code, unless there are none.
pub fn report_diagnostics(diagnostics: Vec<Diagnostic>, format: OutputFormat) -> Option<ExitCode> {
    let problem_count = diagnostics.len();
    (problem_count > 0).then(|| {
        format.print_result(CheckFlowResponse { diagnostics }, |response| {
            response.diagnostics.iter().for_each(|diagnostic| print_stderr(format!("{}\n", diagnostic.rendered)));
            let plural_suffix = if problem_count == 1 { "" } else { "s" };
            print_stderr(format!("error: {problem_count} problem{plural_suffix} [{}]", Reason::InvalidFile.name()));
        });
        Reason::InvalidFile.exit_code().into()
    })
}

pub fn check_files(flow: &Path, deployment: Option<&Path>, format: OutputFormat) -> Result<ExitCode> {
    let diagnostics =
        rulebound_compiler::diagnose_files(read_source_file(flow)?, deployment.map(read_source_file).transpose()?);
    Ok(report_diagnostics(diagnostics, format).unwrap_or_else(|| {
        format.print_result(CheckFlowResponse::default(), |_| print_stdout(format!("{} is valid", flow.display())));
        ExitCode::SUCCESS
    }))
}

impl Session {
    pub async fn apply_flow(
        &self,
        flow: SourceFile,
        deployment: SourceFile,
        create_tables: bool,
        publish: bool,
    ) -> Result<ExitCode> {
        if let Some(code) = report_diagnostics(self.clients.check_flow(&flow, Some(&deployment)).await?, self.format) {
            return Ok(code);
        }
        let applied = self.clients.apply_flow(flow, deployment, create_tables).await?;
        let publication = match publish {
            true => self.clients.compiler()?.publish(applied.to_publish_request()).await.into_message()?.publication,
            false => None,
        };
        self.format.print_result(ApplyOutput { applied, publication }, |ApplyOutput { applied, publication }| {
            let AppliedDeployment { deployment, created, plans, .. } = applied;
            created.iter().for_each(|table| print_stdout(format!("created {table}")));
            if publication.is_some() {
                return print_publication(publication);
            }
            print_stdout(format!(
                "{deployment} is compiled and tested; next, `rulebound preview {deployment}` or `publish {deployment}`"
            ));
            print_plans(&plans);
        });
        Ok(ExitCode::SUCCESS)
    }
}
