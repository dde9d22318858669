//! Replaces the crate of this name, which only sqlx uses here.
//!
//! sqlx adds a configured CA to its built-in roots and has no option to drop them, so `verify-ca` would accept any
//! certificate from a public CA. With no built-in roots, it trusts exactly what `rulebound_connection` passes.

pub const TLS_SERVER_ROOTS: &[rustls_pki_types::TrustAnchor<'static>] = &[];
