//! Reading a database URL from the configuration, and again whenever its files change.

use std::{path::PathBuf, time::Duration};

use rulebound_core::Result;

use super::{ConnectOptions, ConnectionSettings};
use crate::secrets::read_secret;

const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// The keys of one configuration section that define a connection.
pub struct UrlSource {
    /// `store` or `datasources.NAME`.
    pub section: String,
    pub url: Option<String>,
    pub url_env: Option<String>,
    pub url_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
    pub base_directory: PathBuf,
}

impl UrlSource {
    pub fn has_url(&self) -> bool {
        self.url.is_some() || self.url_env.is_some() || self.url_file.is_some()
    }

    pub fn load_settings(&self) -> Result<ConnectionSettings> {
        let url = read_secret(&format!("{}.url", self.section), &self.url, &self.url_env, &self.url_file)?;
        ConnectionSettings::parse(
            &self.section,
            &url.unwrap_or_default(),
            self.ca_file.as_deref(),
            &self.base_directory,
        )
    }

    /// Calls `apply` after each change to `url_file` or to a certificate file. Invalid settings are never applied.
    pub fn watch_files(
        self,
        initial: ConnectionSettings,
        apply: impl Fn(ConnectOptions) -> Result<()> + Send + 'static,
    ) {
        if self.url_file.is_none() && !initial.tls.has_certificates() {
            return;
        }
        tokio::spawn(async move {
            let mut previous = Ok(initial);
            loop {
                tokio::time::sleep(POLL_INTERVAL).await;
                let current = self.load_settings();
                if current == previous {
                    continue;
                }
                let section = &self.section;
                match current.as_ref().map_err(Clone::clone).and_then(|settings| apply(settings.options.clone())) {
                    Ok(()) => tracing::info!(section, "a secret was rotated"),
                    Err(error) => tracing::error!(section, %error, "the old secret stays in use"),
                }
                previous = current;
            }
        });
    }
}
