//! Dispatches each command to its function.

mod apply;
mod authoring;
mod history;
mod keys;
mod lifecycle;
mod plans;
mod preview;
mod run;

use std::{collections::BTreeMap, path::Path, process::ExitCode};

use clap::CommandFactory;
use rulebound_api::proto::RunError;
use rulebound_client::Clients;
use rulebound_core::{Error, Reason, Result, ensure};
use rulebound_service::config::build_unknown_datasource_error;
use serde_json::json;

use crate::{
    Arguments, HostedServices,
    arguments::{Command, FileKind, PlanCommand},
    host_services,
    output::{OutputFormat, print_json, print_stdout},
};

/// The state of a command that calls the services.
struct Session {
    clients: Clients,
    hosted: Option<HostedServices>,
    format: OutputFormat,
}

pub async fn execute_command(arguments: Arguments) -> Result<ExitCode> {
    let format = if arguments.json { OutputFormat::Json } else { OutputFormat::Text };
    dispatch_command(arguments, format).await.inspect_err(|error| {
        if format == OutputFormat::Json {
            print_json(&json!({"error": RunError::from(error)}));
        }
    })
}

async fn dispatch_command(
    Arguments { command, config, remote, .. }: Arguments,
    format: OutputFormat,
) -> Result<ExitCode> {
    let is_hosted = !remote.has_address();
    let connect = async || -> Result<Session> {
        if !is_hosted {
            return Ok(Session { clients: remote.create_clients()?, hosted: None, format });
        }
        let hosted = host_services(&config.load()?).await?;
        Ok(Session { clients: hosted.clients.clone(), hosted: Some(hosted), format })
    };
    // Checked first, as hosting would create `.rulebound/` in a directory that has no configuration.
    if let (true, Command::Profile(sample) | Command::Init { sample, .. }) = (is_hosted, &command)
        && config.load()?.datasources.is_empty()
    {
        return Err(build_unknown_datasource_error(&sample.datasource, [].iter()));
    }
    match command {
        Command::Run(arguments) => return Ok(run::run_deployment(connect().await, arguments, format).await),
        Command::Test { flow, datasource } => return connect().await?.run_tests(&flow, datasource).await,
        Command::Preview { selection, param, samples } => {
            return connect().await?.preview_rules(selection, &param, samples).await;
        }
        Command::Check { flow, deployment_file } => {
            return apply::check_files(&flow, deployment_file.as_deref(), format);
        }
        Command::Apply { flow, deployment_file, create_tables, publish } => {
            let (flow, deployment) = (apply::read_source_file(&flow)?, apply::read_source_file(&deployment_file)?);
            return connect().await?.apply_flow(flow, deployment, create_tables, publish).await;
        }
        Command::Profile(sample) => connect().await?.show_profile(sample).await?,
        Command::Init { sample, name } => connect().await?.write_draft(sample, name).await?,
        Command::Explain(selection) => connect().await?.explain_applied_plans(selection).await?,
        Command::Diff { deployment, sql } => connect().await?.show_diff(deployment, sql).await?,
        Command::Publish { deployment, plan, after } => connect().await?.publish_plans(deployment, plan, after).await?,
        Command::Revoke { deployment } => connect().await?.revoke_deployment(deployment).await?,
        Command::Rollback { deployment, from } => connect().await?.roll_back_deployment(deployment, from).await?,
        Command::Retire { rule_version } => connect().await?.retire_rule_version(rule_version).await?,
        Command::Status { deployment } => connect().await?.show_status(deployment).await?,
        Command::Runs { id: Some(id), .. } => connect().await?.show_run(id).await?,
        Command::Runs { deployment, id: None } => connect().await?.list_runs(deployment.unwrap_or_default()).await?,
        Command::Cancel { run_id } => connect().await?.cancel_run(run_id).await?,
        Command::Quarantine { deployment } => connect().await?.show_quarantine(deployment).await?,
        Command::Report { deployment, out } => connect().await?.write_report(deployment, out).await?,
        Command::Prune { deployment } => connect().await?.prune_history(deployment).await?,
        Command::Audit { subject, limit } => {
            connect().await?.show_audit_log(subject.unwrap_or_default(), limit).await?
        }
        Command::Plan(PlanCommand::Show { hash }) => connect().await?.show_plan(hash).await?,
        Command::Plan(PlanCommand::Export { hash, directory }) => {
            connect().await?.export_plan(hash, &directory).await?
        }
        Command::Verify { directory, compiler_key, runner_key } => {
            plans::verify_exported_plan(&directory, &config.load()?, &compiler_key, &runner_key, format)?
        }
        Command::Keygen { file } => keys::generate_key(&file, format)?,
        Command::Token { name } => keys::generate_token(&name, format)?,
        Command::Schema { kind: FileKind::Flow } => {
            print_stdout(rulebound_compiler_core::build_file_schemas().flow.trim_end())
        }
        Command::Schema { kind: FileKind::Deployment } => {
            print_stdout(rulebound_compiler_core::build_file_schemas().deployment.trim_end())
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "rulebound", &mut script);
            print_stdout(String::from_utf8_lossy(&script).replace('\t', " "));
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn to_file_error(path: &Path) -> impl Fn(std::io::Error) -> Error {
    move |error| Reason::InvalidRequest.with_message(format!("{}: {error}", path.display()))
}

/// A failed test or preview has the exit code of a run whose rows failed.
fn to_exit_code(is_success: bool) -> ExitCode {
    if is_success { ExitCode::SUCCESS } else { Reason::RowsFailed.exit_code().into() }
}

fn collect_parameters(pairs: &[(String, String)]) -> Result<BTreeMap<String, String>> {
    let parameters: BTreeMap<_, _> = pairs.iter().cloned().collect();
    ensure!(parameters.len() == pairs.len(), InvalidRequest, "a parameter is given twice");
    Ok(parameters)
}
