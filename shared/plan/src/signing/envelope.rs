//! Signs documents, and verifies their hashes and signatures.

use std::ops::Deref;

use base64::{Engine, engine::general_purpose::STANDARD};
use rulebound_core::{Reason, Result, time};
use serde::{Deserialize, Serialize};

use super::{SigningKey, TrustedKeys, cache};
use crate::documents::{Document, Id, Kind, to_canonical_json};

const PAYLOAD_TYPE: &str = "application/vnd.in-toto+json";
const STATEMENT_TYPE: &str = "https://in-toto.io/Statement/v1";

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Envelope {
    payload_type: String,
    payload: String,
    signatures: [EnvelopeSignature; 1],
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct EnvelopeSignature {
    keyid: String,
    sig: String,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Statement {
    #[serde(rename = "_type")]
    statement_type: String,
    subject: [Subject; 1],
    predicate_type: String,
    predicate: Predicate,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Subject {
    name: String,
    digest: Digest,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Digest {
    sha256: Id,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Predicate {
    caller: String,
    at: jiff::Timestamp,
}

fn format_predicate_type(kind: Kind) -> String {
    format!("urn:rulebound:{kind}:v1")
}

/// DSSE's pre-authentication encoding.
fn encode_pre_authentication(payload: &[u8]) -> Vec<u8> {
    [format!("DSSEv1 {} {PAYLOAD_TYPE} {} ", PAYLOAD_TYPE.len(), payload.len()).as_bytes(), payload].concat()
}

/// A document and its envelope as they are stored. It is untrusted until [`SignedDocument::verify_signature`]
/// succeeds.
#[derive(Clone, Debug, PartialEq)]
pub struct SignedDocument {
    pub id: Id,
    pub body: String,
    pub envelope: String,
}

/// A document whose hash and signature have been checked.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Verified<T> {
    pub id: Id,
    pub document: T,
    pub signed_by: String,
    /// Microseconds since the Unix epoch.
    pub signed_at: i64,
    pub key_id: String,
}

impl<T> Deref for Verified<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.document
    }
}

impl SignedDocument {
    pub fn sign<T: Document>(document: &T, key: &SigningKey, caller: &str) -> Result<Self> {
        let body = to_canonical_json(document)?;
        let id = Id::hash_bytes(&body);
        let payload = to_canonical_json(&Statement {
            statement_type: STATEMENT_TYPE.into(),
            subject: [Subject { name: format!("{}.json", T::KIND), digest: Digest { sha256: id } }],
            predicate_type: format_predicate_type(T::KIND),
            predicate: Predicate {
                caller: caller.into(),
                at: jiff::Timestamp::from_microsecond(time::get_current_microseconds()).unwrap_or_default(),
            },
        })?;
        let sig = STANDARD.encode(key.sign(&encode_pre_authentication(payload.as_bytes())).to_bytes());
        let envelope = to_canonical_json(&Envelope {
            payload_type: PAYLOAD_TYPE.into(),
            payload: STANDARD.encode(payload),
            signatures: [EnvelopeSignature { keyid: key.get_public_key().get_key_id(), sig }],
        })?;
        Ok(Self { id, body, envelope })
    }

    pub fn verify_signature<T: Document>(&self, trust: &TrustedKeys) -> Result<Verified<T>> {
        if let Some(verified) = cache::get_verified(self, trust) {
            return Ok(verified);
        }
        let kind = T::KIND;
        let build_error =
            |reason: &str| Reason::UntrustedDocument.with_message(format!("{kind} {} {reason}", self.id.abbreviate()));
        if Id::hash_bytes(&self.body) != self.id {
            return Err(build_error("does not match its hash: it was changed after it was signed"));
        }
        let build_malformed_error = || build_error("has a malformed signature envelope");
        let Envelope { payload_type, payload, signatures: [signature] } =
            serde_json::from_str(&self.envelope).map_err(|_| build_malformed_error())?;
        let payload =
            STANDARD.decode(payload).ok().filter(|_| payload_type == PAYLOAD_TYPE).ok_or_else(build_malformed_error)?;
        let sig = STANDARD.decode(signature.sig).map_err(|_| build_malformed_error())?;
        let key = trust.list_keys(kind.get_signer()).iter().find(|key| key.get_key_id() == signature.keyid);
        let Some(key) = key.filter(|key| key.is_valid_signature(&encode_pre_authentication(&payload), &sig)) else {
            return Err(build_error(&format!("is not signed by a trusted {} key", kind.get_signer())));
        };
        let Statement { statement_type, subject: [subject], predicate_type: stated_type, predicate } =
            serde_json::from_slice(&payload).map_err(|_| build_malformed_error())?;
        if statement_type != STATEMENT_TYPE
            || stated_type != format_predicate_type(kind)
            || subject.digest.sha256 != self.id
        {
            return Err(build_error("carries the signature of another document"));
        }
        let document = serde_json::from_str(&self.body).map_err(|error| {
            Reason::UnsupportedProfile.with_message(format!(
                "{kind} {} is in a format this release cannot read: {error}",
                self.id.abbreviate()
            ))
        })?;
        let verified = Verified {
            id: self.id,
            document,
            signed_by: predicate.caller,
            signed_at: predicate.at.as_microsecond(),
            key_id: signature.keyid,
        };
        cache::insert_verified(self, key, &verified);
        Ok(verified)
    }
}
