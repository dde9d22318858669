//! `rulebound.toml`, and the environment variables that override it.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    num::NonZeroU32,
    path::{Path, PathBuf},
};

use rulebound_connection::{
    UrlSource,
    secrets::{read_limited_text, read_secret},
};
use rulebound_core::{
    Error, Reason, Result, bail, ensure,
    names::{Label, Name, format_names},
    time::Period,
};
use rulebound_plan::{
    documents::Service,
    signing::{SigningKey, TrustedKeys},
};
use rulebound_store::Store;
use serde::Deserialize;

use super::{auth::CallerConfig, config_errors::describe_config_error};

const OVERRIDE_PREFIX: &str = "RULEBOUND__";
const MIN_MEMORY_LIMIT_MB: u32 = 16;

/// Deliberately not `Debug`: it may contain credentials.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub datasources: BTreeMap<Label, DatasourceConfig>,
    pub store: StoreConfig,
    pub compiler: ServiceConfig,
    pub runner: RunnerConfig,
    pub trust: TrustedKeys,
    pub tls: TlsConfig,
    pub callers: Vec<CallerConfig>,
    pub publishing: PublishingConfig,
    pub masking: MaskingConfig,
    pub retention: RetentionConfig,
    pub lineage: LineageConfig,
    /// Relative paths are resolved against this directory.
    #[serde(skip)]
    base_directory: PathBuf,
}

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DatasourceConfig {
    pub url: Option<String>,
    pub url_env: Option<String>,
    pub url_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
    pub writable: Vec<Name>,
    pub readable: Option<Vec<Name>>,
    pub state_schema: Name,
    pub max_runs: NonZeroU32,
    pub lock_timeout: Period,
    pub time_limit: Period,
    pub work_memory_mb: NonZeroU32,
}

impl Default for DatasourceConfig {
    fn default() -> Self {
        Self {
            url: None,
            url_env: None,
            url_file: None,
            ca_file: None,
            writable: Vec::new(),
            readable: None,
            state_schema: Name::from_internal("rulebound"),
            max_runs: NonZeroU32::MIN.saturating_add(15),
            lock_timeout: Period::from_seconds(30),
            time_limit: Period::from_seconds(6 * 3600),
            work_memory_mb: NonZeroU32::MIN.saturating_add(255),
        }
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StoreConfig {
    pub path: Option<PathBuf>,
    pub url: Option<String>,
    pub url_env: Option<String>,
    pub url_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
}

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ServiceConfig {
    pub listen: Option<SocketAddr>,
    /// For health and metrics, with no TLS, as a kubelet's gRPC probe has none.
    pub monitor_listen: Option<SocketAddr>,
    /// The maximum age of a connection. Clients then reconnect, which balances calls over replicas.
    pub connection_age: Period,
    pub signing_key_file: Option<PathBuf>,
    /// The timeout for runs and calls in progress after SIGTERM.
    pub drain: Period,
}

impl Default for ServiceConfig {
    fn default() -> Self {
        Self {
            listen: None,
            monitor_listen: None,
            connection_age: Period::from_seconds(60),
            signing_key_file: None,
            drain: Period::from_seconds(20),
        }
    }
}

/// Repeats the keys of [`ServiceConfig`], because serde cannot both flatten a struct and deny unknown keys.
#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RunnerConfig {
    listen: Option<SocketAddr>,
    monitor_listen: Option<SocketAddr>,
    connection_age: Period,
    signing_key_file: Option<PathBuf>,
    drain: Period,
    /// Bounds the rows that all runs hold in memory together. Past it, they spill.
    pub memory_limit_mb: u32,
    /// [`Config::load`] resolves a relative path.
    pub spill_directory: PathBuf,
}

impl Default for RunnerConfig {
    fn default() -> Self {
        let ServiceConfig { listen, monitor_listen, connection_age, signing_key_file, drain } =
            ServiceConfig::default();
        let spill_directory = std::env::temp_dir();
        Self { listen, monitor_listen, connection_age, signing_key_file, drain, memory_limit_mb: 1024, spill_directory }
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TlsConfig {
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub client_ca_file: Option<PathBuf>,
    pub provided_by_mesh: bool,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PublishingConfig {
    pub require_second_person: bool,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MaskingConfig {
    pub secret: Option<String>,
    pub secret_env: Option<String>,
    pub secret_file: Option<PathBuf>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RetentionConfig {
    pub runs: Option<Period>,
    pub ledger: Option<Period>,
    pub quarantine: Option<Period>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LineageConfig {
    pub url: Option<String>,
    pub namespace: Option<String>,
    pub api_key: Option<String>,
    pub api_key_env: Option<String>,
    pub api_key_file: Option<PathBuf>,
}

impl Config {
    pub fn get_store_url_source(&self) -> UrlSource {
        UrlSource {
            section: "store".into(),
            url: self.store.url.clone(),
            url_env: self.store.url_env.clone(),
            url_file: self.store.url_file.as_ref().map(|file| self.resolve_path(file)),
            ca_file: self.store.ca_file.clone(),
            base_directory: self.resolve_path(""),
        }
    }

    pub fn get_datasource_url_source(&self, name: &Label, datasource: &DatasourceConfig) -> UrlSource {
        UrlSource {
            section: format!("datasources.{name}"),
            url: datasource.url.clone(),
            url_env: datasource.url_env.clone(),
            url_file: datasource.url_file.as_ref().map(|file| self.resolve_path(file)),
            ca_file: datasource.ca_file.clone(),
            base_directory: self.resolve_path(""),
        }
    }

    /// With no path, reads `rulebound.toml` if there is one.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let default = Path::new("rulebound.toml");
        let file = path.unwrap_or(default);
        let text = if path.is_none() && !default.exists() {
            String::new()
        } else {
            read_text_file(file, Reason::InvalidConfig)?
        };
        let build_error = |cause: String| Reason::InvalidConfig.with_message(format!("{}: {cause}", file.display()));
        // The parser's own rendering quotes the line, which may contain a password.
        let mut table: toml::Table = text.parse().map_err(|error: toml::de::Error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            let line = before.matches('\n').count();
            let has_no_break_space = text.lines().nth(line).is_some_and(|line| line.contains('\u{a0}'));
            let hint = if has_no_break_space { "; it contains a no-break space" } else { "" };
            build_error(format!("line {}: {}{hint}", line + 1, error.message()))
        })?;
        for (name, value) in std::env::vars_os() {
            if let (Some(key), Some(value)) =
                (name.to_str().and_then(|name| name.strip_prefix(OVERRIDE_PREFIX)), value.to_str())
            {
                apply_override(&mut table, key, value);
            }
        }
        let mut config: Self = table.try_into().map_err(|error| build_error(describe_config_error(&error)))?;
        config.base_directory = file.parent().unwrap_or(Path::new("")).into();
        let memory_limit_mb = config.runner.memory_limit_mb;
        if memory_limit_mb < MIN_MEMORY_LIMIT_MB {
            return Err(build_error(format!(
                "`runner.memory_limit_mb` is {memory_limit_mb}, and must be at least {MIN_MEMORY_LIMIT_MB}"
            )));
        }
        config.runner.spill_directory = std::path::absolute(config.resolve_path(&config.runner.spill_directory))
            .map_err(|error| build_error(format!("`runner.spill_directory`: {error}")))?;
        Ok(config)
    }

    pub fn get_service_config(&self, service: Service) -> ServiceConfig {
        match service {
            Service::Compiler => self.compiler.clone(),
            Service::Runner => {
                let RunnerConfig { listen, monitor_listen, connection_age, signing_key_file, drain, .. } =
                    self.runner.clone();
                ServiceConfig { listen, monitor_listen, connection_age, signing_key_file, drain }
            }
        }
    }

    pub fn resolve_path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.base_directory.join(path)
    }

    /// Returns `.rulebound/` in the configuration's directory, creating it with mode 0700 if it is missing.
    pub fn create_state_directory(&self) -> Result<PathBuf> {
        let directory = self.resolve_path(".rulebound");
        let mut builder = std::fs::DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        let ignore = directory.join(".gitignore");
        let result = builder
            .recursive(true)
            .create(&directory)
            .and_then(|()| if ignore.exists() { Ok(()) } else { std::fs::write(ignore, "*\n") });
        result.map_err(|error| {
            Reason::InvalidConfig.with_message(format!("cannot create {}: {error}", directory.display()))
        })?;
        Ok(directory)
    }

    pub fn read_signing_key(&self, service: Service, path: &Path) -> Result<SigningKey> {
        crate::key_files::read_signing_key(&self.resolve_path(path))
            .map_err(|error| error.reason.with_message(format!("`{service}.signing_key_file`: {error}")))
    }

    pub async fn open_store(&self) -> Result<Store> {
        let url_source = self.get_store_url_source();
        ensure!(
            url_source.has_url() || self.store.ca_file.is_none(),
            InvalidConfig,
            "`store.ca_file` requires `store.url`"
        );
        match (url_source.has_url(), &self.store.path) {
            (true, Some(_)) => bail!(InvalidConfig, "set `store.path` or a store URL, not both"),
            (true, None) => Store::open_postgres(url_source).await,
            (false, Some(path)) if path.to_string_lossy().contains("://") => {
                bail!(InvalidConfig, "`store.path` takes the path of a SQLite file; for a URL, set `store.url`")
            }
            (false, Some(path)) => Store::open_sqlite(&self.resolve_path(path)).await,
            (false, None) => Store::open_sqlite(&self.create_state_directory()?.join("store.db")).await,
        }
    }

    /// Reads a secret given as `key`, `key_env` or `key_file`.
    pub fn read_secret(
        &self,
        key: &str,
        value: &Option<String>,
        env: &Option<String>,
        file: &Option<PathBuf>,
    ) -> Result<Option<String>> {
        read_secret(key, value, env, &file.as_ref().map(|file| self.resolve_path(file)))
    }
}

pub fn build_unknown_datasource_error<'a>(name: &str, configured_names: impl Iterator<Item = &'a Label>) -> Error {
    let configured_names = Some(format_names(configured_names))
        .filter(|configured_names| !configured_names.is_empty())
        .map_or("".into(), |configured_names| format!(", only {configured_names}"));
    Reason::InvalidConfig.with_message(format!(
        "the runner has no datasource `{name}`{configured_names}. Add this to its configuration, which with no `--runner` is `rulebound.toml` in the working directory:

[datasources.{name}]
url_env = \"DATABASE_URL\"    # the variable contains postgres://user:password@host/database, or mysql://...
writable = [\"clean\"]        # the schemas that rules may write
"
    ))
}

/// Reads a file that contains no secret. For one that does, use [`rulebound_connection::secrets::read_configured_file`].
pub fn read_text_file(path: &Path, reason: Reason) -> Result<String, Error> {
    read_limited_text(path).map_err(|cause| {
        let path = path.to_string_lossy();
        // A URL may contain a password.
        let path = if path.contains("://") { "a URL that was given as a path" } else { &path };
        reason.with_message(format!("cannot read {path}: {cause}"))
    })
}

/// Applies `SECTION__KEY=value`. `value` is parsed as TOML, or else taken as a string.
fn apply_override(table: &mut toml::Table, key: &str, value: &str) {
    let (first, rest) = key.split_once("__").unwrap_or((key, ""));
    let name =
        table.keys().find(|key| key.eq_ignore_ascii_case(first)).cloned().unwrap_or_else(|| first.to_lowercase());
    if rest.is_empty() {
        // `key`, `key_env` and `key_file` override each other.
        let stem = name.trim_end_matches("_env").trim_end_matches("_file");
        table.retain(|key, _| key.trim_end_matches("_env").trim_end_matches("_file") != stem);
        table.insert(name, value.parse().unwrap_or_else(|_| value.into()));
    } else if let toml::Value::Table(inner) = table.entry(name).or_insert_with(|| toml::Table::new().into()) {
        apply_override(inner, rest, value);
    }
}
