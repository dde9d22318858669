//! The keys of `hash` masks.

use rulebound_core::{Result, ensure};
use rulebound_kernels::MaskingKey;
use rulebound_plan::documents::Id;

/// Deliberately not `Debug`.
#[derive(Clone)]
pub struct MaskKeys {
    masking_key: MaskingKey,
    /// The padded keys of HMAC-SHA-256 in hex, which a plan of format 1 binds.
    inner: String,
    outer: String,
}

impl MaskKeys {
    pub fn new(secret: &str) -> Result<Self> {
        ensure!(secret.len() >= 16, InvalidConfig, "the masking secret must be at least 16 bytes long");
        let mut key = if secret.len() > 64 { Id::hash_bytes(secret).0.to_vec() } else { secret.as_bytes().to_vec() };
        key.resize(64, 0);
        let [inner, outer] =
            [0x36, 0x5c].map(|pad| hex::encode(key.iter().map(|byte| byte ^ pad).collect::<Vec<u8>>()));
        Ok(Self { masking_key: MaskingKey::new(secret.as_bytes())?, inner, outer })
    }

    pub fn get_masking_key(&self) -> &MaskingKey {
        &self.masking_key
    }

    /// Stored hashes depend on this pair being serialized as a JSON array.
    pub fn get_padded_keys(&self) -> (&str, &str) {
        (&self.inner, &self.outer)
    }

    /// Changes with the secret, and does not reveal it.
    pub fn compute_digest(&self) -> Result<Id> {
        Id::hash_json(&self.get_padded_keys())
    }
}
