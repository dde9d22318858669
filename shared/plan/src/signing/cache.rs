//! Memoizes the verification of the documents whose size grows with a flow's rule count, and that each rule loads.

use std::{
    any::Any,
    collections::HashMap,
    sync::{Arc, LazyLock, Mutex, PoisonError},
};

use super::{PublicKey, SignedDocument, TrustedKeys, Verified};
use crate::documents::{Document, Id, Kind};

/// Counts bodies and envelopes. The parsed documents take about as much again.
const CAPACITY_BYTES: usize = 4 << 20;

struct Entry {
    signed_document: SignedDocument,
    signer_key: PublicKey,
    /// A `Verified<T>`.
    verified: Box<dyn Any + Send + Sync>,
}

#[derive(Default)]
struct Cache {
    entries: HashMap<Id, Arc<Entry>>,
    byte_count: usize,
}

static CACHE: LazyLock<Mutex<Cache>> = LazyLock::new(Mutex::default);

/// Hits only if the body and the envelope are byte for byte those that were verified, by a key that `trust` has.
pub fn get_verified<T: Document>(signed_document: &SignedDocument, trust: &TrustedKeys) -> Option<Verified<T>> {
    let entry = CACHE.lock().unwrap_or_else(PoisonError::into_inner).entries.get(&signed_document.id)?.clone();
    let is_hit =
        entry.signed_document == *signed_document && trust.list_keys(T::KIND.get_signer()).contains(&entry.signer_key);
    entry.verified.downcast_ref::<Verified<T>>().filter(|_| is_hit).cloned()
}

pub fn insert_verified<T: Document>(signed_document: &SignedDocument, signer_key: &PublicKey, verified: &Verified<T>) {
    let byte_count = signed_document.body.len() + signed_document.envelope.len();
    if !matches!(T::KIND, Kind::Deployment | Kind::Publication) || byte_count > CAPACITY_BYTES {
        return;
    }
    let entry = Entry {
        signed_document: signed_document.clone(),
        signer_key: signer_key.clone(),
        verified: Box::new(verified.clone()),
    };
    let mut cache = CACHE.lock().unwrap_or_else(PoisonError::into_inner);
    if cache.byte_count + byte_count > CAPACITY_BYTES {
        *cache = Cache::default();
    }
    cache.byte_count += byte_count;
    cache.entries.insert(signed_document.id, Arc::new(entry));
}
