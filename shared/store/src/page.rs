//! Keyset pagination. Each list has its own token format, and rejects any other.

use rulebound_core::{Error, Reason, Result};
use rulebound_plan::documents::Id;
use uuid::Uuid;

/// Sorts after every hexadecimal id.
const MAX_ID: &str = "g";

/// One page of a list, newest first.
pub struct Page {
    pub(super) size: u32,
    token: String,
}

impl Page {
    pub fn new(size: u32, token: &str) -> Self {
        Self { size: if size == 0 { 100 } else { size.min(1_000) }, token: token.into() }
    }

    /// The exclusive upper bound of a page of runs. Their ids are UUIDv7, and so sort by time.
    pub(super) fn parse_run_token(&self) -> Result<&str> {
        self.parse_uuid_token(|id| id.hyphenated().to_string())
    }

    /// The exclusive upper bound of a page of audit events, whose ids have no hyphens.
    pub(super) fn parse_audit_token(&self) -> Result<&str> {
        self.parse_uuid_token(|id| id.simple().to_string())
    }

    fn parse_uuid_token(&self, format_id: fn(Uuid) -> String) -> Result<&str> {
        match self.token.as_str() {
            "" => Ok(MAX_ID),
            token if Uuid::try_parse(token).is_ok_and(|id| format_id(id) == token) => Ok(token),
            _ => Err(build_invalid_token_error()),
        }
    }

    /// The exclusive upper bound of a page of documents, as `stored_at` and `id`.
    pub(super) fn parse_document_token(&self) -> Result<(i64, String)> {
        if self.token.is_empty() {
            return Ok((i64::MAX, MAX_ID.into()));
        }
        let parse_parts =
            |(stored_at, id): (&str, &str)| Some((stored_at.parse().ok()?, id.parse::<Id>().ok()?.to_string()));
        self.token.split_once('/').and_then(parse_parts).ok_or_else(build_invalid_token_error)
    }

    pub(super) fn build_next_token<T>(&self, rows: &[T], format_token: impl Fn(&T) -> String) -> String {
        rows.last().filter(|_| rows.len() == self.size as usize).map(format_token).unwrap_or_default()
    }
}

fn build_invalid_token_error() -> Error {
    Reason::InvalidRequest
        .with_message("`page_token` must be empty, or the `next_page_token` of the same list's previous page")
}
