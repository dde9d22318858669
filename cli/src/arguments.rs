//! The commands and their options.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use rulebound_core::time::Period;
use rulebound_service::ConfigArgument;

use crate::RemoteArguments;

/// Cleans and checks tables by versioned rules, through signed SQL plans.
///
/// From a dirty table to a published rule: profile, init, apply --create-tables, preview, publish, run.
///
/// Exit codes: 0 done; 1 the data failed a rule, or the run was cancelled; 2 bad usage or an invalid file; 3 refused; 4 commit unknown; 75 try again.
#[derive(Parser)]
#[command(name = "rulebound", version)]
pub struct Arguments {
    #[command(subcommand)]
    pub(crate) command: Command,
    /// Print the result, or the error, as JSON
    #[arg(long, global = true)]
    pub(crate) json: bool,
    #[command(flatten, next_help_heading = "Services")]
    pub(crate) config: ConfigArgument,
    #[command(flatten)]
    pub(crate) remote: RemoteArguments,
}

#[derive(Subcommand)]
pub enum Command {
    /// Describe a table from its first rows: nulls, common values, likely types and keys
    Profile(SampleArguments),
    /// Write a first flow and deployment for a table. Overwrites nothing
    Init {
        #[command(flatten)]
        sample: SampleArguments,
        /// The name of the flow, the deployment and their files [default: the table's]
        #[arg(long)]
        name: Option<String>,
    },
    /// Report every problem in a flow. Needs no database
    Check {
        flow: PathBuf,
        /// Also check a deployment of it
        deployment_file: Option<PathBuf>,
    },
    /// Run a flow's tests on temporary tables
    Test {
        flow: PathBuf,
        /// The datasource to run them on [default: the only one]
        #[arg(long)]
        datasource: Option<String>,
    },
    /// Release a flow, bind it to tables, and compile and test its plans
    Apply {
        flow: PathBuf,
        deployment_file: PathBuf,
        /// Create missing targets, quarantine and ledger. Never alters a table
        #[arg(long)]
        create_tables: bool,
        /// Also publish the plans
        #[arg(long)]
        publish: bool,
    },
    /// Show what the plans that were last applied would do. Writes nothing
    Preview {
        #[command(flatten)]
        selection: PlanSelection,
        /// A run parameter
        #[arg(long, value_name = "NAME=VALUE", value_parser = parse_parameter)]
        param: Vec<(String, String)>,
        /// How many rows to show of each kind
        #[arg(long, default_value_t = 5, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..=100))]
        samples: u32,
    },
    /// Show the logical plan, SQL, attestations and column lineage of the plans that were last applied
    Explain(PlanSelection),
    /// Compare the plans that were last applied with those that are published
    Diff {
        deployment: String,
        /// Also show how their SQL differs
        #[arg(long)]
        sql: bool,
    },
    /// Publish the plans that were last applied
    Publish {
        deployment: String,
        /// A plan hash that you reviewed, once for each rule. Any other plan is then refused
        #[arg(long, value_name = "HASH")]
        plan: Vec<String>,
        /// Number the publication above NUMBER, to take over from a lost, restored or different metadata store
        #[arg(long, value_name = "NUMBER", default_value_t = 0, hide_default_value = true)]
        after: u32,
    },
    /// Stop a deployment's plans from the next dispatch on
    Revoke { deployment: String },
    /// Publish again the plans that the current ones superseded
    Rollback {
        deployment: String,
        /// The number of the publication to roll back. Needed if that is itself a rollback
        #[arg(long, value_name = "NUMBER", default_value_t = 0, hide_default_value = true)]
        from: u32,
    },
    /// Stop every plan of a rule version, permanently
    Retire { rule_version: String },
    /// Run a deployment's rules in dependency order
    Run(RunArguments),
    /// Show a deployment's plans, its publication and each rule's last run
    Status { deployment: String },
    /// List the latest runs, or show one
    Runs {
        deployment: Option<String>,
        /// Show this run, first resolving its outcome from the ledger if that is unknown
        #[arg(long, conflicts_with = "deployment")]
        id: Option<String>,
    },
    /// Stop a run
    Cancel { run_id: String },
    /// Summarise the quarantined rows that still fail
    Quarantine { deployment: String },
    /// Write an HTML page with a deployment's graph, row counts by step, history and checks
    Report {
        deployment: String,
        #[arg(long, value_name = "FILE", required_unless_present = "json")]
        out: Option<PathBuf>,
    },
    /// Delete runs, ledger rows and resolved quarantine rows that are older than their retention period
    Prune { deployment: String },
    /// Show the audit log, newest first
    Audit {
        /// A deployment or flow
        subject: Option<String>,
        #[arg(long, default_value_t = 100)]
        limit: usize,
    },
    /// Show or export a stored plan
    #[command(subcommand)]
    Plan(PlanCommand),
    /// Verify an exported plan, with no service or database
    Verify {
        directory: PathBuf,
        /// A trusted compiler key [default: those in the configuration]
        #[arg(long, value_name = "PUBLIC_KEY")]
        compiler_key: Vec<String>,
        /// A trusted runner key [default: those in the configuration]
        #[arg(long, value_name = "PUBLIC_KEY")]
        runner_key: Vec<String>,
    },
    /// Write a new signing key, and print its public key
    Keygen { file: PathBuf },
    /// Generate a bearer token, and the configuration entry that accepts it
    Token { name: String },
    /// Print the JSON Schema of a kind of file, for an editor
    Schema { kind: FileKind },
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum FileKind {
    Flow,
    Deployment,
}

#[derive(Args)]
pub struct SampleArguments {
    /// A name in the runner's configuration
    pub datasource: String,
    /// schema.table, or database.table on MySQL
    pub relation: String,
    /// How many rows to read
    #[arg(long, default_value_t = 10_000, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..=100_000))]
    pub rows: u32,
}

#[derive(Args)]
pub struct PlanSelection {
    pub deployment: String,
    /// Only this rule
    #[arg(long)]
    pub rule: Option<String>,
}

#[derive(Subcommand)]
pub enum PlanCommand {
    /// Explain any plan
    Show { hash: String },
    /// Write a plan, the documents that it attests and their signatures to a directory
    Export { hash: String, directory: PathBuf },
}

#[derive(Args)]
pub struct RunArguments {
    pub deployment: String,
    /// Run only this rule
    #[arg(long)]
    pub rule: Option<String>,
    /// Repeating an id returns the first run's result, and never writes twice
    #[arg(long, value_name = "ID")]
    pub request_id: Option<String>,
    /// A run parameter
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_parameter)]
    pub param: Vec<(String, String)>,
    /// Make incremental rules read all of their sources
    #[arg(long)]
    pub full: bool,
    /// Ignore `max_deleted` for this run
    #[arg(long)]
    pub allow_deletes: bool,
    /// Replace all rows of each target with the result, whatever the rule's write strategy
    #[arg(long)]
    pub rebuild: bool,
    /// How many rules may run concurrently
    #[arg(long, default_value = "4", value_name = "COUNT")]
    pub jobs: std::num::NonZeroUsize,
    /// The timeout of each rule, such as `10m`
    #[arg(long, value_name = "DURATION")]
    pub time_limit: Option<Period>,
}

fn parse_parameter(text: &str) -> Result<(String, String), String> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("write it as NAME=VALUE".into())
}
