//! The options that select remote services.

use std::path::PathBuf;

use rulebound_client::{Clients, ConnectionError, ConnectionOptions, Transport, create_transport};
use rulebound_connection::secrets::read_configured_file;
use rulebound_core::{Reason, Result};
use tonic::transport::{Certificate, ClientTlsConfig, Identity};

#[derive(Clone, Default, clap::Args)]
pub struct RemoteArguments {
    /// The compiler's address, such as https://compiler.example.com:7411
    #[arg(long, global = true, env = "RULEBOUND_COMPILER", hide_env_values = true, value_name = "URL")]
    pub compiler: Option<String>,
    /// The runner's address
    #[arg(long, global = true, env = "RULEBOUND_RUNNER", hide_env_values = true, value_name = "URL")]
    pub runner: Option<String>,
    /// A bearer token. Prefer the environment variable, which keeps it out of the process list
    #[arg(long, global = true, env = "RULEBOUND_TOKEN", hide_env_values = true)]
    pub token: Option<String>,
    /// The CA that signed the services' certificates [default: the system's]
    #[arg(long, global = true, env = "RULEBOUND_CA_FILE", value_name = "FILE")]
    pub ca_file: Option<PathBuf>,
    /// A client certificate
    #[arg(
        long,
        global = true,
        env = "RULEBOUND_CERT_FILE",
        hide_env_values = true,
        value_name = "FILE",
        requires = "key_file"
    )]
    pub cert_file: Option<PathBuf>,
    /// The client certificate's private key
    #[arg(
        long,
        global = true,
        env = "RULEBOUND_KEY_FILE",
        hide_env_values = true,
        value_name = "FILE",
        requires = "cert_file"
    )]
    pub key_file: Option<PathBuf>,
    /// Allow http:// to a host other than loopback, when a service mesh provides TLS
    #[arg(long, global = true, env = "RULEBOUND_TLS_BY_MESH")]
    pub tls_by_mesh: bool,
}

impl RemoteArguments {
    pub fn has_address(&self) -> bool {
        self.compiler.is_some() || self.runner.is_some()
    }

    /// Validates the options. Connections are opened on first use.
    pub fn create_clients(&self) -> Result<Clients> {
        let resolve_service = |option: &str, address: &Option<String>| -> Result<_> {
            let transport = address.as_deref().map(|address| self.create_transport(option, address)).transpose()?;
            Ok(transport
                .ok_or_else(|| Reason::InvalidRequest.with_message(format!("this command also needs `{option}`"))))
        };
        Ok(Clients::new(resolve_service("--compiler", &self.compiler)?, resolve_service("--runner", &self.runner)?))
    }

    fn create_transport(&self, option: &str, address: &str) -> Result<Transport> {
        let uses_tls = address.split_once("://").is_some_and(|(scheme, _)| scheme.eq_ignore_ascii_case("https"));
        let options = ConnectionOptions {
            bearer_token: self.token.clone(),
            tls: uses_tls.then(|| self.load_tls_config()).transpose()?,
            is_tls_provided_by_mesh: self.tls_by_mesh,
            // An orchestrator passes its trace context to a child process in this variable.
            traceparent: std::env::var("TRACEPARENT").ok(),
        };
        create_transport(address, &options).map_err(|error| {
            Reason::InvalidRequest.with_message(match error {
                ConnectionError::CredentialInUrl => format!("`{option}`: {error}; pass a token in RULEBOUND_TOKEN"),
                ConnectionError::Unencrypted(_) => format!("{error}: use https://, or `--tls-by-mesh`"),
                ConnectionError::InvalidToken => error.to_string(),
                ConnectionError::InvalidUrl | ConnectionError::UnsupportedScheme | ConnectionError::InvalidTls => {
                    format!("`{option}`: {error}")
                }
            })
        })
    }

    fn load_tls_config(&self) -> Result<ClientTlsConfig> {
        let read_file = |option, path: &PathBuf| read_configured_file(option, path, Reason::InvalidRequest);
        let tls = match &self.ca_file {
            Some(ca_file) => {
                ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read_file("`--ca-file`", ca_file)?))
            }
            None => ClientTlsConfig::new().with_native_roots(),
        };
        Ok(match (&self.cert_file, &self.key_file) {
            (Some(cert), Some(key)) => {
                tls.identity(Identity::from_pem(read_file("`--cert-file`", cert)?, read_file("`--key-file`", key)?))
            }
            _ => tls,
        })
    }
}
