//! Signing keys, and the public keys that a service trusts.

use std::{fmt, str::FromStr};

use base64::{Engine, engine::general_purpose::STANDARD};
use ed25519_dalek::{
    Signature, Signer, VerifyingKey,
    pkcs8::{DecodePrivateKey, EncodePrivateKey, KeypairBytes, spki::der::pem::LineEnding},
};
use rulebound_core::{Reason, Result};
use serde::Deserialize;

use crate::documents::{Id, Service};

pub fn generate_random_bytes() -> Result<[u8; 32]> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(|error| Reason::Internal.with_message(error.to_string()))?;
    Ok(bytes)
}

pub struct SigningKey(ed25519_dalek::SigningKey);

impl SigningKey {
    pub fn generate() -> Result<Self> {
        Ok(Self(ed25519_dalek::SigningKey::from_bytes(&generate_random_bytes()?)))
    }

    /// Parses PKCS#8 PEM.
    pub fn from_pem(pem: &str) -> Option<Self> {
        ed25519_dalek::SigningKey::from_pkcs8_pem(pem.trim()).ok().map(Self)
    }

    /// Omits the public half, which OpenSSL cannot read.
    pub fn to_pem(&self) -> Option<impl std::ops::Deref<Target = String>> {
        KeypairBytes { secret_key: self.0.to_bytes(), public_key: None }.to_pkcs8_pem(LineEnding::LF).ok()
    }

    pub fn get_public_key(&self) -> PublicKey {
        PublicKey(self.0.verifying_key())
    }

    pub(super) fn sign(&self, message: &[u8]) -> Signature {
        self.0.sign(message)
    }
}

/// Written as `ed25519:` and the key's 32 bytes in base64.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PublicKey(VerifyingKey);

impl PublicKey {
    pub fn get_key_id(&self) -> String {
        Id::hash_bytes(self.0.as_bytes()).to_string()
    }

    pub(super) fn is_valid_signature(&self, message: &[u8], signature: &[u8]) -> bool {
        Signature::from_slice(signature).is_ok_and(|signature| self.0.verify_strict(message, &signature).is_ok())
    }
}

impl FromStr for PublicKey {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bytes = text.trim().strip_prefix("ed25519:").and_then(|encoded| STANDARD.decode(encoded).ok());
        let key = bytes.and_then(|bytes| VerifyingKey::try_from(bytes.as_slice()).ok());
        key.map(Self).ok_or_else(|| "a public key is `ed25519:` and base64, as `rulebound keygen` prints it".into())
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ed25519:{}", STANDARD.encode(self.0.as_bytes()))
    }
}

rulebound_core::serde_as_text!(PublicKey);

/// Several keys for each service, so that one can be replaced while the old one is still trusted.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TrustedKeys {
    pub compiler_keys: Vec<PublicKey>,
    pub runner_keys: Vec<PublicKey>,
}

impl TrustedKeys {
    pub fn list_keys(&self, service: Service) -> &[PublicKey] {
        match service {
            Service::Compiler => &self.compiler_keys,
            Service::Runner => &self.runner_keys,
        }
    }

    /// Adds a service's own key, and checks that no key could sign for both services.
    pub fn with_own_key(mut self, service: Service, key: &SigningKey) -> Result<Self> {
        match service {
            Service::Compiler => self.compiler_keys.push(key.get_public_key()),
            Service::Runner => self.runner_keys.push(key.get_public_key()),
        }
        rulebound_core::ensure!(
            !self.runner_keys.iter().any(|key| self.compiler_keys.contains(key)),
            InvalidConfig,
            "the compiler and the runner must have different keys, so that the runner cannot sign a plan"
        );
        Ok(self)
    }
}
