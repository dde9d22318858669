//! What both service processes share: configuration, authentication, telemetry and the listener.

pub mod auth;
pub mod config;
mod config_errors;
mod handlers;
pub mod key_files;
mod listener;
pub mod metrics;
mod server;
pub mod telemetry;
mod trace_exporter;
mod transport_errors;

use std::{future::Future, path::PathBuf, process::ExitCode};

use rulebound_core::{Reason, Result, names::sanitize_for_terminal};
use rulebound_plan::{
    documents::Service,
    signing::{SigningKey, TrustedKeys},
};
use rulebound_store::Store;
pub use rulebound_store::to_task_error;
pub use server::{GrpcService, listen_for_shutdown_signal};
pub use transport_errors::add_error_info;

/// A service's metadata store, signing key and trusted public keys.
pub struct Context {
    pub store: Store,
    pub key: SigningKey,
    pub trust: TrustedKeys,
}

impl Context {
    pub async fn open(config: &config::Config, service: Service) -> Result<Self> {
        let path = &config.get_service_config(service).signing_key_file.ok_or_else(|| {
            Reason::InvalidConfig
                .with_message(format!("set `{service}.signing_key_file`; `rulebound keygen` generates a key"))
        })?;
        let key = config.read_signing_key(service, path)?;
        let trust = config.trust.clone().with_own_key(service, &key)?;
        Ok(Self { store: config.open_store().await?, key, trust })
    }
}

/// Runs a program's main future, and turns its error into a message and an exit code.
pub fn run_main(main: impl Future<Output = Result<ExitCode>>) -> ExitCode {
    // Checking and printing are recursive, within the limits on depth.
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().thread_stack_size(32 << 20).build();
    let runtime = runtime.map_err(|error| Reason::Internal.with_message(error.to_string()));
    runtime.and_then(|runtime| runtime.block_on(main)).unwrap_or_else(|error| {
        eprintln!("error: {} [{}]", sanitize_for_terminal(&error.message), error.reason.name());
        ExitCode::from(error.reason.exit_code())
    })
}

/// The entry point of a service's process.
pub fn run_service<S: GrpcService>() -> ExitCode {
    use clap::{Args, FromArgMatches};
    let command = clap::Command::new(format!("rulebound-{}", S::SERVICE)).version(env!("CARGO_PKG_VERSION"));
    let command = ConfigArgument::augment_args(command).about(format!("Serves Rulebound's {} over gRPC", S::SERVICE));
    let arguments = ConfigArgument::from_arg_matches(&command.get_matches()).unwrap_or_else(|error| error.exit());
    run_main(async move {
        let (config, _telemetry) = (arguments.load()?, telemetry::init_telemetry(S::SERVICE)?);
        let context = Context::open(&config, S::SERVICE).await?;
        let store = context.store.clone();
        server::serve(&config, S::new(context, &config)?, store).await.map(|()| ExitCode::SUCCESS)
    })
}

/// The command line of both services.
#[derive(clap::Args)]
pub struct ConfigArgument {
    /// The configuration file [default: rulebound.toml]
    #[arg(long, global = true, env = "RULEBOUND_CONFIG", hide_env_values = true, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl ConfigArgument {
    pub fn load(&self) -> Result<config::Config> {
        config::Config::load(self.config.as_deref())
    }
}
