//! Accepts connections, and reloads the TLS certificate when its files change.

use std::{path::PathBuf, sync::Arc, time::Duration};

use rulebound_connection::secrets::read_configured_file;
use rulebound_core::{Reason, Result, bail};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        RootCertStore, ServerConfig,
        crypto::ring,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
        server::WebPkiClientVerifier,
    },
    server::TlsStream,
};

use super::config::Config;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// Retries on error: an `accept` error either concerns one connection or is transient.
pub async fn accept_connection(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await.and_then(|(stream, _)| stream.set_nodelay(true).map(|()| stream)) {
            Ok(stream) => return stream,
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

pub struct ReloadingTlsAcceptor {
    /// The certificate, its key and, optionally, the client CA.
    paths: Vec<PathBuf>,
    /// The contents of `paths` when they were last read.
    contents: Vec<String>,
    acceptor: TlsAcceptor,
}

impl ReloadingTlsAcceptor {
    pub fn from_config(config: &Config) -> Result<Option<Self>> {
        let paths: Vec<PathBuf> = match (&config.tls.cert_file, &config.tls.key_file, &config.tls.client_ca_file) {
            (None, None, None) => return Ok(None),
            (Some(cert), Some(key), client_ca) => {
                [cert, key].into_iter().chain(client_ca).map(|path| config.resolve_path(path)).collect()
            }
            _ => bail!(InvalidConfig, "TLS needs both `tls.cert_file` and `tls.key_file`"),
        };
        let contents = read_tls_files(&paths)?;
        Ok(Some(Self { acceptor: build_acceptor(&contents)?, paths, contents }))
    }

    /// Reloads changed files first. While they are invalid, the last valid certificate is used.
    pub fn start_handshake(&mut self, stream: TcpStream) -> impl Future<Output = Option<TlsStream<TcpStream>>> + use<> {
        if let Some(contents) = read_tls_files(&self.paths).ok().filter(|contents| *contents != self.contents) {
            match build_acceptor(&contents) {
                Ok(acceptor) => self.acceptor = acceptor,
                Err(error) => tracing::error!(%error, "the old certificate stays in use"),
            }
            self.contents = contents;
        }
        let handshake = tokio::time::timeout(HANDSHAKE_TIMEOUT, self.acceptor.accept(stream));
        async { handshake.await.ok()?.ok() }
    }
}

fn read_tls_files(paths: &[PathBuf]) -> Result<Vec<String>> {
    let keys = ["`tls.cert_file`", "`tls.key_file`", "`tls.client_ca_file`"];
    keys.iter().zip(paths).map(|(key, path)| read_configured_file(key, path, Reason::InvalidConfig)).collect()
}

fn build_acceptor(contents: &[String]) -> Result<TlsAcceptor> {
    let parse_certificates = |pem: &str| {
        // The parser's error quotes a line, and the file may also contain the key.
        CertificateDer::pem_slice_iter(pem.as_bytes())
            .collect::<Result<Vec<_>, _>>()
            .map_err(|_| "a certificate is not in PEM")
    };
    let build_server_config = || -> Result<ServerConfig, Box<dyn std::error::Error>> {
        let [chain, key, client_ca @ ..] = contents else { return Err("a file is missing".into()) };
        #[allow(deprecated, reason = "the database driver uses ring, and one provider is enough to build")]
        let provider = Arc::new(ring::default_provider());
        let verifier = match client_ca.first() {
            Some(client_ca) => {
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates(parse_certificates(client_ca)?);
                // Optional, as callers with a token present no certificate.
                WebPkiClientVerifier::builder_with_provider(Arc::new(roots), provider.clone())
                    .allow_unauthenticated()
                    .build()?
            }
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).map_err(|_| "the key is not in PEM")?;
        Ok(ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_single_cert(parse_certificates(chain)?, key)?)
    };
    let mut config = build_server_config()
        .map_err(|cause| Reason::InvalidConfig.with_message(format!("the TLS files are unusable: {cause}")))?;
    config.alpn_protocols = vec![b"h2".into()];
    Ok(Arc::new(config).into())
}
