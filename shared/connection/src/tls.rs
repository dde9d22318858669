//! The TLS mode of a database connection, and its certificates.

use std::sync::LazyLock;

use base64::{Engine, engine::general_purpose::STANDARD};
use rulebound_core::{Dialect, Reason, Result, bail, ensure, host::is_loopback_host, names::format_names};
use tokio_rustls::rustls::{
    self, RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

use super::parameters::{Parameter, ParameterName, Parameters};
use crate::secrets::read_configured_file;

/// In PEM. The driver has no roots of its own, and fails on a certificate that it cannot parse.
static SYSTEM_ROOTS: LazyLock<String> = LazyLock::new(|| {
    let certificates = rustls_native_certs::load_native_certs().certs.into_iter();
    let parsable = certificates.filter(|certificate| RootCertStore::empty().add(certificate.clone()).is_ok());
    parsable
        .map(|der| format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", STANDARD.encode(der)))
        .collect()
});

/// Ordered from the weakest to the strongest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum TlsMode {
    Disable,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

impl TlsMode {
    const ALL: [Self; 5] = [Self::Disable, Self::Prefer, Self::Require, Self::VerifyCa, Self::VerifyFull];

    fn get_name(self, dialect: Dialect) -> &'static str {
        let (postgres_name, mysql_name) = match self {
            Self::Disable => ("disable", "DISABLED"),
            Self::Prefer => ("prefer", "PREFERRED"),
            Self::Require => ("require", "REQUIRED"),
            Self::VerifyCa => ("verify-ca", "VERIFY_CA"),
            Self::VerifyFull => ("verify-full", "VERIFY_IDENTITY"),
        };
        match dialect {
            Dialect::Postgres => postgres_name,
            Dialect::Mysql => mysql_name,
        }
    }

    /// libpq's `allow` is rejected: the driver would treat it as `disable`.
    fn parse(dialect: Dialect, parameter: &Parameter) -> Result<Self> {
        let mode = Self::ALL.into_iter().find(|mode| mode.get_name(dialect).eq_ignore_ascii_case(&parameter.value));
        mode.ok_or_else(|| {
            let names = format_names(Self::ALL.map(|mode| mode.get_name(dialect)));
            Reason::InvalidConfig.with_message(format!("{} must be one of {names}", parameter.origin))
        })
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum ServerLocation {
    UnixSocket,
    Loopback,
    Remote,
}

impl ServerLocation {
    pub fn from_host(host: &str) -> Self {
        if is_loopback_host(host) { Self::Loopback } else { Self::Remote }
    }
}

/// In PEM.
#[derive(PartialEq)]
pub struct ClientIdentity {
    pub certificate: String,
    pub key: String,
}

#[derive(PartialEq)]
pub struct TlsSettings {
    pub mode: TlsMode,
    /// In PEM. `None` selects the system roots.
    ca_certificates: Option<String>,
    pub client_identity: Option<ClientIdentity>,
}

impl TlsSettings {
    pub fn resolve(dialect: Dialect, parameters: &Parameters, location: ServerLocation) -> Result<Self> {
        let mut mode = select_mode(dialect, parameters, location)?;
        // libpq never uses TLS on a Unix socket.
        if mode == TlsMode::Disable || (dialect, location) == (Dialect::Postgres, ServerLocation::UnixSocket) {
            return Ok(Self { mode: TlsMode::Disable, ca_certificates: None, client_identity: None });
        }
        let ca_certificates = match parameters.get(ParameterName::CaFile) {
            _ if mode == TlsMode::Prefer => None,
            Some(ca_file) if selects_system_roots(dialect, ca_file) => None,
            Some(ca_file) => Some(validate_ca_certificates(read_pem(ca_file)?, &ca_file.origin)?),
            None if dialect == Dialect::Postgres => read_default_libpq_ca()?,
            None => None,
        };
        // In libpq, `require` with a root certificate is `verify-ca`.
        if mode == TlsMode::Require && ca_certificates.is_some() {
            mode = TlsMode::VerifyCa;
        }
        ensure!(
            mode != TlsMode::VerifyCa || ca_certificates.is_some(),
            InvalidConfig,
            "`{}` without a CA file would accept any certificate from a public CA; set `ca_file`, or use `{}`",
            mode.get_name(dialect),
            TlsMode::VerifyFull.get_name(dialect)
        );
        ensure!(
            ca_certificates.is_none() || webpki_roots::TLS_SERVER_ROOTS.is_empty(),
            InvalidConfig,
            "this build would trust public CAs beside the configured one; build it from the repository, with `patches/`"
        );
        Ok(Self { mode, ca_certificates, client_identity: read_client_identity(parameters)? })
    }

    /// Always passed to the driver, so that it overrides the `PGSSLROOTCERT` that the driver reads itself.
    pub fn get_root_certificates(&self) -> Vec<u8> {
        match &self.ca_certificates {
            Some(pem) => pem.clone().into_bytes(),
            None if self.mode == TlsMode::VerifyFull => SYSTEM_ROOTS.clone().into_bytes(),
            None => Vec::new(),
        }
    }

    pub fn has_certificates(&self) -> bool {
        self.ca_certificates.is_some() || self.client_identity.is_some()
    }
}

fn selects_system_roots(dialect: Dialect, ca_file: &Parameter) -> bool {
    dialect == Dialect::Postgres && ca_file.value == "system"
}

fn select_mode(dialect: Dialect, parameters: &Parameters, location: ServerLocation) -> Result<TlsMode> {
    let ca_file = parameters.get(ParameterName::CaFile);
    let system_roots = ca_file.filter(|ca_file| selects_system_roots(dialect, ca_file));
    // `PGSSLROOTCERT` applies to every URL of the process, so it does not imply that this one must be verified.
    let explicit_ca_file = ca_file.filter(|ca_file| !ca_file.is_from_environment());
    let require_tls = parameters.get(ParameterName::RequireTls).filter(|parameter| parameter.value != "0");
    let explicit_require_tls = require_tls.filter(|parameter| !parameter.is_from_environment());
    let mode_parameter = parameters.get(ParameterName::TlsMode);
    let mode = mode_parameter.map(|parameter| TlsMode::parse(dialect, parameter)).transpose()?;
    let (Some(mode), Some(Parameter { origin, .. })) = (mode, mode_parameter) else {
        return Ok(match location {
            ServerLocation::Remote => TlsMode::VerifyFull,
            _ if system_roots.is_some() => TlsMode::VerifyFull,
            _ if explicit_ca_file.is_some() => TlsMode::VerifyCa,
            _ if require_tls.is_some() => TlsMode::Require,
            _ => TlsMode::Prefer,
        });
    };
    let minimum_ca_mode = match dialect {
        Dialect::Postgres => TlsMode::Require,
        Dialect::Mysql => TlsMode::VerifyCa,
    };
    let minimum_modes = [
        (system_roots, TlsMode::VerifyFull),
        (explicit_ca_file, minimum_ca_mode),
        (explicit_require_tls, TlsMode::Require),
    ];
    for (parameter, minimum_mode) in minimum_modes {
        if let Some(parameter) = parameter.filter(|_| mode < minimum_mode) {
            bail!(
                InvalidConfig,
                "{} conflicts with `{}` in {origin}; remove it, or use `{}`",
                parameter.origin,
                mode.get_name(dialect),
                TlsMode::VerifyFull.get_name(dialect)
            );
        }
    }
    Ok(mode)
}

fn read_pem(parameter: &Parameter) -> Result<String> {
    // The driver accepts PEM in place of a path in its environment variables.
    if parameter.is_from_environment() && parameter.value.trim_start().starts_with("-----BEGIN") {
        return Ok(parameter.value.clone());
    }
    read_configured_file(&parameter.origin, &parameter.resolve_path(), Reason::InvalidConfig)
}

/// The files that libpq verifies against when `sslrootcert` is not set.
fn read_default_libpq_ca() -> Result<Option<String>> {
    let directory = std::env::home_dir().map(|home| home.join(".postgresql"));
    let Some(directory) = directory.filter(|directory| directory.join("root.crt").exists()) else { return Ok(None) };
    ensure!(
        !directory.join("root.crl").exists(),
        InvalidConfig,
        "the revocation list `~/.postgresql/root.crl` is not supported; set `ca_file` to verify without it"
    );
    let origin = "`~/.postgresql/root.crt`";
    let pem = read_configured_file(origin, &directory.join("root.crt"), Reason::InvalidConfig)?;
    validate_ca_certificates(pem, origin).map(Some)
}

fn parse_certificates<'a>(pem: &str, origin: &str) -> Result<Vec<CertificateDer<'a>>> {
    let certificates = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>();
    certificates.ok().filter(|certificates| !certificates.is_empty()).ok_or_else(|| {
        Reason::InvalidConfig.with_message(format!("the file of {origin} must contain certificates in PEM format"))
    })
}

fn validate_ca_certificates(pem: String, origin: &str) -> Result<String> {
    let (_, invalid_count) = RootCertStore::empty().add_parsable_certificates(parse_certificates(&pem, origin)?);
    ensure!(invalid_count == 0, InvalidConfig, "the file of {origin} contains {invalid_count} invalid certificates");
    Ok(pem)
}

fn read_client_identity(parameters: &Parameters) -> Result<Option<ClientIdentity>> {
    match (parameters.get(ParameterName::ClientCertificate), parameters.get(ParameterName::ClientKey)) {
        (None, None) => Ok(None),
        (Some(certificate), Some(key)) => {
            let identity = ClientIdentity { certificate: read_pem(certificate)?, key: read_pem(key)? };
            parse_certificates(&identity.certificate, &certificate.origin)?;
            ensure!(
                PrivateKeyDer::from_pem_slice(identity.key.as_bytes()).is_ok(),
                InvalidConfig,
                "the file of {} must contain an unencrypted private key in PEM format",
                key.origin
            );
            Ok(Some(identity))
        }
        (Some(parameter), None) | (None, Some(parameter)) => {
            bail!(InvalidConfig, "{} is set alone; set both `sslcert` and `sslkey`, or neither", parameter.origin)
        }
    }
}

/// The cause and the remedy, if the server offered no TLS or its certificate failed verification.
pub fn describe_tls_error(error: &sqlx::Error) -> Option<String> {
    let cause = match error {
        sqlx::Error::Tls(cause) => cause.to_string(),
        sqlx::Error::Io(cause) => match cause.get_ref()?.downcast_ref()? {
            cause @ rustls::Error::InvalidCertificate(_) => cause.to_string(),
            _ => return None,
        },
        _ => return None,
    };
    Some(format!(
        "TLS to the database failed: {cause}. Except on loopback, the default is to verify the server's certificate and \
         host name. Set `ca_file` to the server's CA, or select a weaker mode in the URL with `sslmode` (PostgreSQL) or \
         `ssl-mode` (MySQL)"
    ))
}
