//! Signing keys on disk.

use std::{
    io::{self, Write},
    path::Path,
};

use rulebound_connection::secrets::describe_path;
use rulebound_core::{Reason, Result};
use rulebound_plan::signing::SigningKey;

pub fn read_signing_key(path: &Path) -> Result<SigningKey> {
    let build_error = |cause: &str| {
        Reason::InvalidConfig.with_message(format!("cannot read a signing key from {}: {cause}", describe_path(path)))
    };
    let pem = std::fs::read_to_string(path).map_err(|error| build_error(&error.to_string()))?;
    SigningKey::from_pem(&pem)
        .ok_or_else(|| build_error("not an Ed25519 key in PKCS#8 PEM; `rulebound keygen` generates one"))
}

/// Creates the file atomically, readable only by its owner. Fails if `path` exists.
pub fn write_signing_key(key: &SigningKey, path: &Path) -> io::Result<()> {
    let pem = key.to_pem().ok_or_else(|| io::Error::other("the key cannot be encoded as PKCS#8"))?;
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))?;
    file.write_all(pem.as_bytes())?;
    file.as_file().sync_all()?;
    file.persist_noclobber(path).map(drop).map_err(|error| error.error)
}
