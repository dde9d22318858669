//! Hosts both services in this process, with their keys and store in `.rulebound/`.

use std::path::{Path, PathBuf};

use rulebound_client::{Clients, Transport};
use rulebound_compiler::CompilerService;
use rulebound_core::{Reason, Result};
use rulebound_plan::{
    documents::Service,
    signing::{SigningKey, TrustedKeys},
};
use rulebound_runner::RunnerService;
use rulebound_service::{
    Context, GrpcService, add_error_info,
    auth::{Authenticator, Caller},
    config::Config,
    key_files::{read_signing_key, write_signing_key},
};
use tonic::service::Routes;
use tower::ServiceExt;

pub struct HostedServices {
    pub clients: Clients,
    runner: RunnerService,
}

impl HostedServices {
    /// Lets the runner flush its pending events.
    pub async fn shut_down(&self) {
        self.runner.drain(std::time::Duration::ZERO).await;
    }
}

pub async fn host_services(config: &Config) -> Result<HostedServices> {
    let (compiler_key, runner_key) =
        (load_or_create_key(config, Service::Compiler)?, load_or_create_key(config, Service::Runner)?);
    let trust = config
        .trust
        .clone()
        .with_own_key(Service::Compiler, &compiler_key)?
        .with_own_key(Service::Runner, &runner_key)?;
    let store = config.open_store().await?;
    let compiler =
        CompilerService::new(Context { store: store.clone(), key: compiler_key, trust: trust.clone() }, config)?;
    let runner = RunnerService::new(Context { store, key: runner_key, trust }, config)?;

    let user = std::env::var("USER").map_or("local".into(), |user| format!("local:{user}"));
    let authenticator = Authenticator::Local(Caller::new_local(user));
    let routes =
        runner.clone().add_routes(compiler.add_routes(Routes::default(), authenticator.clone()), authenticator);
    let routes = add_error_info(routes);
    let transport =
        Transport::new(ServiceExt::<tonic::codegen::http::Request<tonic::body::Body>>::map_err(routes, |never| {
            match never {}
        }));
    Ok(HostedServices { clients: Clients::new(Ok(transport.clone()), Ok(transport)), runner })
}

/// The keys under `[trust]`, and the public keys of those in `.rulebound/`.
pub fn load_trusted_keys(config: &Config) -> Result<TrustedKeys> {
    [Service::Compiler, Service::Runner].into_iter().try_fold(config.trust.clone(), |trust, service| {
        let key_path = config.resolve_path(format!(".rulebound/{service}.key"));
        if key_path.exists() { trust.with_own_key(service, &read_signing_key(&key_path)?) } else { Ok(trust) }
    })
}

fn load_or_create_key(config: &Config, service: Service) -> Result<SigningKey> {
    if let Some(path) = &config.get_service_config(service).signing_key_file {
        return config.read_signing_key(service, path);
    }
    let new_key = SigningKey::generate()?;
    read_signing_key(&create_state_file(config, &format!("{service}.key"), |path| write_signing_key(&new_key, path))?)
}

/// Calls `write` unless the file exists. If several processes start concurrently, the first to write it wins.
fn create_state_file(config: &Config, name: &str, write: impl FnOnce(&Path) -> std::io::Result<()>) -> Result<PathBuf> {
    let path = config.create_state_directory()?.join(name);
    let result = if path.exists() {
        Ok(())
    } else {
        write(&path).or_else(|error| if path.exists() { Ok(()) } else { Err(error) })
    };
    result
        .and_then(|()| std::path::absolute(&path))
        .map_err(|error| Reason::InvalidConfig.with_message(format!("cannot write {}: {error}", path.display())))
}
