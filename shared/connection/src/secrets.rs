//! Reading secrets. A user may put a secret under any key by mistake, so no error here quotes a configured value.

use std::path::{Path, PathBuf};

use rulebound_core::{Reason, Result, bail};

/// Reads a secret given as `key`, `key_env` or `key_file`.
pub fn read_secret(
    key: &str,
    value: &Option<String>,
    variable: &Option<String>,
    file: &Option<PathBuf>,
) -> Result<Option<String>> {
    let secret = match (value, variable, file) {
        (None, None, None) => return Ok(None),
        (Some(value), None, None) => value.clone(),
        (None, Some(name), None) if name.contains(['=', ':', '\0']) => {
            bail!(InvalidConfig, "`{key}_env` takes the name of an environment variable, not its value")
        }
        (None, Some(name), None) => std::env::var(name).map_err(|_| {
            // Such a name cannot be a URL, but it can be an API key or a masking secret.
            let is_upper_case = name.contains('_') && name.chars().all(|c| matches!(c, 'A'..='Z' | '0'..='9' | '_'));
            let name = if is_upper_case && key.ends_with(".url") { name } else { "a variable" };
            Reason::InvalidConfig.with_message(format!("`{key}_env` names {name}, which is not set"))
        })?,
        (None, None, Some(path)) => read_configured_file(&format!("`{key}_file`"), path, Reason::InvalidConfig)?,
        _ => bail!(InvalidConfig, "set only one of `{key}`, `{key}_env` and `{key}_file`"),
    };
    Ok(Some(secret.trim().into()))
}

/// Reads the file that the key or option `origin` names.
pub fn read_configured_file(origin: &str, path: &Path, reason: Reason) -> Result<String> {
    read_limited_text(path)
        .map_err(|cause| reason.with_message(format!("{origin}: cannot read {}: {cause}", describe_path(path))))
}

/// Shows only the part of `path` that exists: the rest may be a secret that was given in place of its path.
pub fn describe_path(path: &Path) -> String {
    if path.symlink_metadata().is_ok() {
        return path.display().to_string();
    }
    let directory = path.ancestors().find(|ancestor| ancestor.is_dir()).unwrap_or(Path::new("."));
    let directory = std::path::absolute(directory).unwrap_or(directory.into());
    format!("a path under {} (not shown, in case the value is a secret and not a path)", directory.display())
}

/// Reads a UTF-8 file of at most `MAX_FILE_BYTES`, without its byte order mark. The error omits the path.
pub fn read_limited_text(path: &Path) -> Result<String, String> {
    use std::io::Read;
    let limit = rulebound_core::limits::MAX_FILE_BYTES;
    let mut bytes = Vec::new();
    let byte_count = std::fs::File::open(path).and_then(|file| file.take(limit as u64 + 1).read_to_end(&mut bytes));
    if byte_count.map_err(|error| error.to_string())? > limit {
        return Err(format!("it is larger than the limit of {} MiB", limit >> 20));
    }
    let text = String::from_utf8(bytes).map_err(|_| "it is not UTF-8; save it as UTF-8")?;
    Ok(text.strip_prefix('\u{feff}').unwrap_or(&text).into())
}
