//! `keygen` and `token`.

use std::path::Path;

use rulebound_core::Result;
use rulebound_plan::{
    documents::Id,
    signing::{SigningKey, generate_random_bytes},
};
use serde_json::json;

use super::to_file_error;
use crate::output::{OutputFormat, print_stdout};

pub fn generate_key(file: &Path, format: OutputFormat) -> Result<()> {
    let key = SigningKey::generate()?;
    rulebound_service::key_files::write_signing_key(&key, file).map_err(to_file_error(file))?;
    format
        .print_result(json!({"public_key": key.get_public_key()}), |_| print_stdout(key.get_public_key().to_string()));
    Ok(())
}

pub fn generate_token(name: &str, format: OutputFormat) -> Result<()> {
    let token = format!("rb_{}", Id(generate_random_bytes()?));
    let (name, hash) = (json!(name), Id::hash_bytes(&token));
    format.print_result(json!({"name": name, "token": token, "token_sha256": hash}), |_| {
        print_stdout(format!("# The token, which is shown only now: {token}"));
        print_stdout(format!("[[callers]]\nname = {name}\ntoken_sha256 = \"{hash}\"\nroles = [\"viewer\"]"));
    });
    Ok(())
}
