//! Ed25519 signatures over documents, as in-toto statements in DSSE envelopes.

mod cache;
mod envelope;
mod keys;

pub use envelope::{SignedDocument, Verified};
pub use keys::{PublicKey, SigningKey, TrustedKeys, generate_random_bytes};
