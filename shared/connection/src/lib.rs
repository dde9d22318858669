//! From the URL of a datasource or of the store to the driver's options. The driver ignores an option that it does not
//! know, so each one is either applied here or rejected.

mod keepalive;
mod parameters;
pub mod secrets;
mod source;
mod time_zone;
mod tls;

use std::path::Path;

pub use keepalive::enable_keepalive;
use parameters::{ParameterName, Parameters};
use rulebound_core::{Dialect, Reason, Result, bail, ensure};
pub use source::UrlSource;
use sqlx::{
    ConnectOptions as _,
    mysql::{MySqlConnectOptions, MySqlSslMode},
    postgres::{PgConnectOptions, PgSslMode},
};
pub use time_zone::read_default_time_zone;
pub use tls::describe_tls_error;
use tls::{ServerLocation, TlsMode, TlsSettings};
use url::Url;

#[derive(Clone)]
pub enum ConnectOptions {
    Postgres(PgConnectOptions),
    Mysql(MySqlConnectOptions),
}

/// A validated URL, with the contents of the certificate files that it names. Not `Debug`: it holds credentials.
pub struct ConnectionSettings {
    pub options: ConnectOptions,
    url: Url,
    tls: TlsSettings,
}

/// `options` is derived from the other fields.
impl PartialEq for ConnectionSettings {
    fn eq(&self, other: &Self) -> bool {
        (&self.url, &self.tls) == (&other.url, &other.tls)
    }
}

impl ConnectionSettings {
    /// Errors name the URL as `{section}.url` and never quote it. Relative paths start at `base_directory`.
    pub fn parse(section: &str, url: &str, ca_file: Option<&Path>, base_directory: &Path) -> Result<Self> {
        Self::parse_url(url, ca_file, base_directory)
            .map_err(|error| error.reason.with_message(format!("`{section}.url`: {error}")))
    }

    fn parse_url(text: &str, ca_file: Option<&Path>, base_directory: &Path) -> Result<Self> {
        let dialect = match text.split_once("://") {
            Some(("postgres" | "postgresql", _)) => Dialect::Postgres,
            Some(("mysql", _)) => Dialect::Mysql,
            _ => bail!(InvalidConfig, "it (or its `_env` or `_file`) must give a postgres:// or mysql:// URL"),
        };
        let invalid_url = || {
            Reason::InvalidConfig.with_message("not a valid URL; percent-encode `@`, `/`, `?` and `#` in its password")
        };
        // Either character means that part of the password, or of the options, would be parsed as something else.
        let url = Url::parse(text).ok().filter(|url| url.fragment().is_none() && !url.path().contains('@'));
        let mut url = url.ok_or_else(invalid_url)?;
        let mut parameters = Parameters::extract(dialect, &mut url, base_directory)?;
        if let Some(path) = ca_file {
            parameters.set_ca_file(path, base_directory)?;
        }
        let (options, tls) = match dialect {
            Dialect::Postgres => {
                let options = PgConnectOptions::from_url(&url).map_err(|_| invalid_url())?;
                let tls = TlsSettings::resolve(dialect, &parameters, locate_postgres_server(&options, &parameters)?)?;
                (ConnectOptions::Postgres(configure_postgres(options, &tls)), tls)
            }
            Dialect::Mysql => {
                let options = MySqlConnectOptions::from_url(&url).map_err(|_| invalid_url())?;
                let location = match options.get_socket() {
                    Some(_) => ServerLocation::UnixSocket,
                    None => ServerLocation::from_host(options.get_host()),
                };
                let tls = TlsSettings::resolve(dialect, &parameters, location)?;
                (ConnectOptions::Mysql(configure_mysql(options, &tls)), tls)
            }
        };
        Ok(Self { options, url, tls })
    }
}

fn locate_postgres_server(options: &PgConnectOptions, parameters: &Parameters) -> Result<ServerLocation> {
    let is_socket = options.get_socket().is_some() || options.get_host().starts_with('/');
    let Some(address) = parameters.get(ParameterName::HostAddress) else {
        return Ok(if is_socket { ServerLocation::UnixSocket } else { ServerLocation::from_host(options.get_host()) });
    };
    // The driver would use the socket, and libpq the address.
    ensure!(!is_socket, InvalidConfig, "{} requires a host name in the URL", address.origin);
    Ok(match ServerLocation::from_host(&address.value) {
        ServerLocation::Loopback => ServerLocation::from_host(options.get_host()),
        location => location,
    })
}

fn configure_postgres(options: PgConnectOptions, tls: &TlsSettings) -> PgConnectOptions {
    let options = options.ssl_root_cert_from_pem(tls.get_root_certificates()).ssl_mode(match tls.mode {
        TlsMode::Disable => PgSslMode::Disable,
        TlsMode::Prefer => PgSslMode::Prefer,
        TlsMode::Require => PgSslMode::Require,
        TlsMode::VerifyCa => PgSslMode::VerifyCa,
        TlsMode::VerifyFull => PgSslMode::VerifyFull,
    });
    let options = match &tls.client_identity {
        Some(identity) => {
            options.ssl_client_cert_from_pem(&identity.certificate).ssl_client_key_from_pem(&identity.key)
        }
        None => options,
    };
    // A connection pooler rejects `extra_float_digits` as a startup parameter.
    options.extra_float_digits(None).disable_statement_logging()
}

fn configure_mysql(options: MySqlConnectOptions, tls: &TlsSettings) -> MySqlConnectOptions {
    let options = options.ssl_ca_from_pem(tls.get_root_certificates()).ssl_mode(match tls.mode {
        TlsMode::Disable => MySqlSslMode::Disabled,
        TlsMode::Prefer => MySqlSslMode::Preferred,
        TlsMode::Require => MySqlSslMode::Required,
        TlsMode::VerifyCa => MySqlSslMode::VerifyCa,
        TlsMode::VerifyFull => MySqlSslMode::VerifyIdentity,
    });
    let options = match &tls.client_identity {
        Some(identity) => {
            options.ssl_client_cert_from_pem(&identity.certificate).ssl_client_key_from_pem(&identity.key)
        }
        None => options,
    };
    options.disable_statement_logging()
}
