//! The OTLP exporter, and the standard `OTEL_*` variables that its library leaves to the application.

use std::path::Path;

use opentelemetry_otlp::{SpanExporter, WithTonicConfig};
use rulebound_connection::secrets::read_configured_file;
use rulebound_core::{Reason, Result, bail, ensure};
use tonic::transport::{Certificate, ClientTlsConfig, Identity};

/// OpenTelemetry treats an empty variable as unset.
pub fn get_variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// The name and value of an exporter variable. The one for traces overrides the general one.
fn get_exporter_variable(suffix: &str) -> Option<(String, String)> {
    let names = [format!("OTEL_EXPORTER_OTLP_TRACES_{suffix}"), format!("OTEL_EXPORTER_OTLP_{suffix}")];
    names.into_iter().find_map(|name| get_variable(&name).map(|value| (name, value)))
}

/// `None` if no endpoint is set, or if export is turned off.
pub fn build_exporter() -> Result<Option<SpanExporter>> {
    let Some((endpoint_variable, endpoint)) = get_exporter_variable("ENDPOINT") else { return Ok(None) };
    let get_lower_case = |name| get_variable(name).map(|value| value.to_lowercase());
    match (get_lower_case("OTEL_SDK_DISABLED").as_deref(), get_lower_case("OTEL_TRACES_EXPORTER").as_deref()) {
        (Some("true"), _) | (_, Some("none")) => return Ok(None),
        (None | Some("false"), None | Some("otlp")) => {}
        (None | Some("false"), _) => bail!(InvalidConfig, "`OTEL_TRACES_EXPORTER` must be `otlp` or `none`"),
        _ => bail!(InvalidConfig, "`OTEL_SDK_DISABLED` must be `true` or `false`"),
    }
    if let Some((name, protocol)) = get_exporter_variable("PROTOCOL") {
        ensure!(
            protocol.eq_ignore_ascii_case("grpc"),
            InvalidConfig,
            "`{name}` must be `grpc`; use the collector's gRPC endpoint, or set `OTEL_TRACES_EXPORTER=none`"
        );
    }
    let uses_tls = match endpoint.split_once("://") {
        Some((scheme, _)) => scheme.eq_ignore_ascii_case("https"),
        None => !get_exporter_variable("INSECURE").is_some_and(|(_, value)| value.eq_ignore_ascii_case("true")),
    };
    let mut builder = SpanExporter::builder().with_tonic();
    if uses_tls {
        builder = builder.with_tls_config(build_tls_config()?);
    }
    // The library's error quotes the endpoint, which may contain a password.
    builder.build().map(Some).map_err(|_| {
        Reason::InvalidConfig.with_message(format!(
            "cannot create the trace exporter: `{endpoint_variable}` must be a valid URL, its TLS files must be in PEM \
             format, and `OTEL_EXPORTER_OTLP_COMPRESSION` is not supported"
        ))
    })
}

fn build_tls_config() -> Result<ClientTlsConfig> {
    let read_pem = |suffix| {
        let read_file = |(name, path): (String, String)| {
            read_configured_file(&format!("`{name}`"), Path::new(&path), Reason::InvalidConfig)
        };
        get_exporter_variable(suffix).map(read_file).transpose()
    };
    let config = match read_pem("CERTIFICATE")? {
        Some(ca_certificate) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(ca_certificate)),
        None => ClientTlsConfig::new().with_native_roots(),
    };
    match (read_pem("CLIENT_CERTIFICATE")?, read_pem("CLIENT_KEY")?) {
        (Some(certificate), Some(key)) => Ok(config.identity(Identity::from_pem(certificate, key))),
        (None, None) => Ok(config),
        _ => {
            bail!(InvalidConfig, "set both `OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE` and `OTEL_EXPORTER_OTLP_CLIENT_KEY`")
        }
    }
}
