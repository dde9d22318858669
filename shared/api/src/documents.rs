//! Conversions between signed documents and their message.

use rulebound_plan::{documents::Id, signing::SignedDocument};

use crate::proto;

impl From<SignedDocument> for proto::Document {
    fn from(SignedDocument { id, body, envelope }: SignedDocument) -> Self {
        Self { id: id.to_string(), body, envelope, ..Self::default() }
    }
}

impl From<proto::Document> for SignedDocument {
    fn from(proto::Document { body, envelope, .. }: proto::Document) -> Self {
        Self { id: Id::hash_bytes(&body), body, envelope }
    }
}
