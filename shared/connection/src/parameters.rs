//! The options in a URL's query, and the `PG*` environment variables that are their defaults.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    path::{Path, PathBuf},
};

use rulebound_core::{
    Dialect, Error, Reason, Result, bail, ensure,
    names::{find_closest_name, format_names},
};
use url::Url;

/// The options that decide how a connection is secured.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ParameterName {
    TlsMode,
    RequireTls,
    CaFile,
    ClientCertificate,
    ClientKey,
    HostAddress,
}

#[derive(Clone, Copy)]
enum Handling {
    /// Applied by this module.
    Extract(ParameterName),
    /// Applied by the driver.
    Forward,
    /// Not implemented. It is accepted with these values, which require nothing that the driver does not do.
    AcceptOnly(&'static [&'static str]),
}

use Handling::{AcceptOnly, Extract, Forward};

/// An option's name, its environment variable if it has one, and its handling.
type OptionSpec = (&'static str, Option<&'static str>, Handling);

const POSTGRES_OPTIONS: &[OptionSpec] = &[
    ("sslmode", Some("PGSSLMODE"), Extract(ParameterName::TlsMode)),
    ("ssl-mode", None, Extract(ParameterName::TlsMode)),
    ("ssl", None, Extract(ParameterName::RequireTls)),
    ("requiressl", Some("PGREQUIRESSL"), Extract(ParameterName::RequireTls)),
    ("sslrootcert", Some("PGSSLROOTCERT"), Extract(ParameterName::CaFile)),
    ("ssl-root-cert", None, Extract(ParameterName::CaFile)),
    ("ssl-ca", None, Extract(ParameterName::CaFile)),
    ("sslcert", Some("PGSSLCERT"), Extract(ParameterName::ClientCertificate)),
    ("ssl-cert", None, Extract(ParameterName::ClientCertificate)),
    ("sslkey", Some("PGSSLKEY"), Extract(ParameterName::ClientKey)),
    ("ssl-key", None, Extract(ParameterName::ClientKey)),
    ("hostaddr", Some("PGHOSTADDR"), Extract(ParameterName::HostAddress)),
    ("host", None, Forward),
    ("port", Some("PGPORT"), Forward),
    ("dbname", None, Forward),
    ("user", None, Forward),
    ("password", None, Forward),
    ("application_name", None, Forward),
    ("options", None, Forward),
    ("statement-cache-capacity", None, Forward),
    ("channel_binding", Some("PGCHANNELBINDING"), AcceptOnly(&["disable", "prefer"])),
    ("gssencmode", Some("PGGSSENCMODE"), AcceptOnly(&["disable", "prefer"])),
    ("sslnegotiation", Some("PGSSLNEGOTIATION"), AcceptOnly(&["postgres"])),
    ("sslcertmode", Some("PGSSLCERTMODE"), AcceptOnly(&["allow"])),
    ("sslcompression", Some("PGSSLCOMPRESSION"), AcceptOnly(&["0"])),
    ("sslsni", Some("PGSSLSNI"), AcceptOnly(&["1"])),
    ("ssl_min_protocol_version", Some("PGSSLMINPROTOCOLVERSION"), AcceptOnly(&["TLSv1.2"])),
    ("ssl_max_protocol_version", Some("PGSSLMAXPROTOCOLVERSION"), AcceptOnly(&["TLSv1.3"])),
    ("target_session_attrs", Some("PGTARGETSESSIONATTRS"), AcceptOnly(&["any"])),
    ("keepalives", None, AcceptOnly(&["1"])),
    ("sslcrl", Some("PGSSLCRL"), AcceptOnly(&[])),
    ("sslcrldir", Some("PGSSLCRLDIR"), AcceptOnly(&[])),
    ("sslpassword", None, AcceptOnly(&[])),
    ("require_auth", Some("PGREQUIREAUTH"), AcceptOnly(&[])),
    ("requirepeer", Some("PGREQUIREPEER"), AcceptOnly(&[])),
    ("service", Some("PGSERVICE"), AcceptOnly(&[])),
];

const MYSQL_OPTIONS: &[OptionSpec] = &[
    ("ssl-mode", None, Extract(ParameterName::TlsMode)),
    ("sslmode", None, Extract(ParameterName::TlsMode)),
    ("ssl-ca", None, Extract(ParameterName::CaFile)),
    ("sslca", None, Extract(ParameterName::CaFile)),
    ("ssl-cert", None, Extract(ParameterName::ClientCertificate)),
    ("sslcert", None, Extract(ParameterName::ClientCertificate)),
    ("ssl-key", None, Extract(ParameterName::ClientKey)),
    ("sslkey", None, Extract(ParameterName::ClientKey)),
    ("tls-sni-servername", None, Forward),
    ("socket", None, Forward),
    ("charset", None, Forward),
    ("collation", None, Forward),
    ("timezone", None, Forward),
    ("time-zone", None, Forward),
    ("statement-cache-capacity", None, Forward),
];

pub struct Parameter {
    pub value: String,
    /// For errors, such as "option `sslmode`" or "environment variable `PGSSLMODE`".
    pub origin: String,
    /// Where a relative path starts. `None` for an environment variable, whose paths start at the working directory.
    base_directory: Option<PathBuf>,
}

impl Parameter {
    pub fn is_from_environment(&self) -> bool {
        self.base_directory.is_none()
    }

    pub fn resolve_path(&self) -> PathBuf {
        self.base_directory.as_deref().unwrap_or(Path::new("")).join(&self.value)
    }
}

#[derive(Default)]
pub struct Parameters(BTreeMap<ParameterName, Parameter>);

impl Parameters {
    /// Validates every option, and leaves in `url` only those that the driver applies.
    pub fn extract(dialect: Dialect, url: &mut Url, base_directory: &Path) -> Result<Self> {
        let specs = match dialect {
            Dialect::Postgres => POSTGRES_OPTIONS,
            Dialect::Mysql => MYSQL_OPTIONS,
        };
        let pairs: Vec<(String, String)> = url.query_pairs().into_owned().collect();
        // An unencoded `?` or `&` turns the rest of a password into an option's name.
        let mut may_be_password = url.query().is_some_and(|query| query.contains('@'));
        let mut parameters = Self::default();
        url.set_query(None);
        for (index, (name, value)) in pairs.iter().enumerate() {
            let is_server_setting = dialect == Dialect::Postgres && name.starts_with("options[") && name.ends_with(']');
            let handling = specs.iter().find(|spec| spec.0 == name).map(|spec| spec.2);
            let Some(handling) = handling.or(is_server_setting.then_some(Forward)) else {
                return Err(build_unknown_option_error(specs, name, index, may_be_password));
            };
            may_be_password |= name == "password";
            let origin = format!("option `{name}`");
            validate_value(name, value, handling, &origin)?;
            if matches!(handling, Forward | Extract(ParameterName::HostAddress)) {
                url.query_pairs_mut().append_pair(name, value);
            }
            if let Extract(parameter_name) = handling {
                let parameter = Parameter { value: value.clone(), origin, base_directory: Some(base_directory.into()) };
                parameters.insert(parameter_name, parameter)?;
            }
        }
        for (name, variable, handling) in specs {
            let Some(variable) = variable.filter(|_| pairs.iter().all(|pair| pair.0 != *name)) else { continue };
            let Some(value) = std::env::var_os(variable).filter(|value| !value.is_empty()) else { continue };
            let (value, origin) = (value.to_string_lossy().into_owned(), format!("environment variable `{variable}`"));
            validate_value(name, &value, *handling, &origin)?;
            if let Extract(parameter_name) = handling {
                parameters.0.entry(*parameter_name).or_insert(Parameter { value, origin, base_directory: None });
            }
        }
        Ok(parameters)
    }

    pub fn get(&self, name: ParameterName) -> Option<&Parameter> {
        self.0.get(&name)
    }

    /// Applies the configuration's `ca_file`, which overrides the environment.
    pub fn set_ca_file(&mut self, path: &Path, base_directory: &Path) -> Result<()> {
        self.0.retain(|name, parameter| *name != ParameterName::CaFile || !parameter.is_from_environment());
        let (value, origin) = (path.to_string_lossy().into(), "`ca_file`".into());
        self.insert(ParameterName::CaFile, Parameter { value, origin, base_directory: Some(base_directory.into()) })
    }

    fn insert(&mut self, name: ParameterName, parameter: Parameter) -> Result<()> {
        if let Some(previous) = self.get(name).filter(|previous| previous.value != parameter.value) {
            bail!(InvalidConfig, "{} conflicts with {}; remove one of them", parameter.origin, previous.origin);
        }
        self.0.insert(name, parameter);
        Ok(())
    }
}

fn validate_value(name: &str, value: &str, handling: Handling, origin: &str) -> Result<()> {
    match (name, handling) {
        (_, AcceptOnly([])) => bail!(InvalidConfig, "{origin} is not supported; remove it"),
        ("channel_binding", AcceptOnly(values)) => ensure!(
            values.contains(&value),
            InvalidConfig,
            "{origin} supports only {}; remove it, and authenticate the server with `sslmode=verify-full`",
            format_names(values)
        ),
        (_, AcceptOnly(values)) => {
            ensure!(
                values.contains(&value),
                InvalidConfig,
                "{origin} supports only {}; remove it",
                format_names(values)
            )
        }
        ("ssl", _) => ensure!(value == "true", InvalidConfig, "{origin} supports only `true`; use `sslmode`"),
        ("requiressl", _) => ensure!(matches!(value, "0" | "1"), InvalidConfig, "{origin} must be `0` or `1`"),
        ("hostaddr", _) => ensure!(value.parse::<IpAddr>().is_ok(), InvalidConfig, "{origin} must be one IP address"),
        ("port", _) => ensure!(value.parse::<u16>().is_ok(), InvalidConfig, "{origin} must be one port number"),
        ("statement-cache-capacity", _) => {
            ensure!(value.parse::<usize>().is_ok(), InvalidConfig, "{origin} must be a non-negative integer")
        }
        _ => {}
    }
    Ok(())
}

fn build_unknown_option_error(specs: &[OptionSpec], name: &str, index: usize, may_be_password: bool) -> Error {
    let is_identifier = name.len() <= 64 && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
    if may_be_password || !is_identifier {
        return Reason::InvalidConfig.with_message(format!(
            "option number {} is not supported; remove it, or percent-encode `?` and `&` in the password",
            index + 1
        ));
    }
    let supported_names = specs.iter().filter(|spec| !matches!(spec.2, AcceptOnly(_))).map(|spec| spec.0);
    let hint =
        find_closest_name(name, supported_names).map_or(String::new(), |similar| format!(", or use `{similar}`"));
    Reason::InvalidConfig.with_message(format!("option `{name}` is not supported; remove it{hint}"))
}
