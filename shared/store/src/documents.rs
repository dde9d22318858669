//! Storing and loading signed documents.

use std::collections::HashMap;

use rulebound_core::{Reason, Result, ensure, names::Label, time};
use rulebound_plan::{
    documents::{Deployment, Document, Id, Kind, Status},
    signing::{SignedDocument, SigningKey, TrustedKeys, Verified},
};
use sqlx::AssertSqlSafe;

use crate::{AuditEvent, Page, Store, Transaction, build_name_filter, to_store_error};

pub(super) const DOCUMENT_COLUMNS: &str = "d.id, d.kind, d.owner, d.status, d.body, d.envelope, d.stored_at";
pub(super) type DocumentRow = (String, String, String, Option<String>, String, String, i64);

/// A row of the store, not yet verified.
#[derive(Clone, Debug, PartialEq)]
pub struct StoredDocument {
    pub kind: Kind,
    /// The owner under which it is stored. `None` for an exported document.
    pub owner: Option<String>,
    pub status: Option<Status>,
    pub signed: SignedDocument,
}

impl TryFrom<DocumentRow> for StoredDocument {
    type Error = rulebound_core::Error;

    fn try_from((id, kind, owner, status, body, envelope, _): DocumentRow) -> Result<Self> {
        let build_corruption_error =
            || Reason::UntrustedDocument.with_message("a row of the metadata store has an invalid `id` or `kind`");
        Ok(Self {
            kind: Kind::from_keyword(&kind).ok_or_else(build_corruption_error)?,
            owner: Some(owner),
            status: status.as_deref().and_then(Status::from_keyword),
            signed: SignedDocument { id: id.parse().map_err(|_| build_corruption_error())?, body, envelope },
        })
    }
}

impl StoredDocument {
    pub fn from_export(kind: Kind, signed: SignedDocument) -> Self {
        Self { kind, owner: None, status: kind.get_initial_status(), signed }
    }

    pub fn verify<T: Document>(&self, trust: &TrustedKeys) -> Result<Verified<T>> {
        let id = self.signed.id.abbreviate();
        ensure!(self.kind == T::KIND, NotFound, "{id} is a {}, not a {}", self.kind, T::KIND);
        let verified = self.signed.verify_signature::<T>(trust)?;
        let has_expected_owner = self.owner.as_ref().is_none_or(|owner| **verified.get_owner() == *owner);
        ensure!(has_expected_owner, UntrustedDocument, "{} {id} is stored under another owner", T::KIND);
        Ok(verified)
    }
}

/// Documents from one consistent read.
#[derive(Default, PartialEq)]
pub struct DocumentSet(HashMap<Id, StoredDocument>);

impl DocumentSet {
    pub fn get(&self, id: Id) -> Option<&StoredDocument> {
        self.0.get(&id)
    }

    pub fn get_status(&self, id: Id) -> Option<Status> {
        self.get(id)?.status
    }

    pub fn verify<T: Document>(&self, id: Id, trust: &TrustedKeys) -> Result<Verified<T>> {
        self.get(id)
            .ok_or_else(|| Reason::NotFound.with_message(format!("the store has no {} {}", T::KIND, id.abbreviate())))?
            .verify(trust)
    }

    pub fn list_ids(&self) -> impl Iterator<Item = Id> {
        self.0.keys().copied()
    }

    pub fn count_bytes(&self) -> usize {
        self.0.values().map(|stored| stored.signed.body.len() + stored.signed.envelope.len()).sum()
    }
}

impl FromIterator<StoredDocument> for DocumentSet {
    fn from_iter<I: IntoIterator<Item = StoredDocument>>(documents: I) -> Self {
        Self(documents.into_iter().map(|stored| (stored.signed.id, stored)).collect())
    }
}

impl Store {
    /// Uses one statement, so that the read is consistent. Missing ids are omitted.
    pub async fn load_documents(&self, ids: impl IntoIterator<Item = Id>) -> Result<DocumentSet> {
        let mut ids: Vec<Id> = ids.into_iter().collect();
        ids.sort();
        ids.dedup();
        ensure!(ids.len() <= 30_000, InvalidRequest, "the request names more than 30,000 documents");
        let placeholders: String = (1..=ids.len()).map(|number| format!(", ${number}")).collect();
        let sql = format!("SELECT {DOCUMENT_COLUMNS} FROM documents d WHERE d.id IN (''{placeholders})");
        let query = ids
            .iter()
            .fold(sqlx::query_as::<_, DocumentRow>(AssertSqlSafe(sql)), |query, id| query.bind(id.to_string()));
        query.fetch_all(&self.pool).await.map_err(to_store_error)?.into_iter().map(StoredDocument::try_from).collect()
    }

    pub async fn load_document<T: Document>(&self, id: Id, trust: &TrustedKeys) -> Result<Verified<T>> {
        self.load_documents([id]).await?.verify(id, trust)
    }

    /// Signs and stores a document. An existing document keeps its status. It also keeps its signature, and so its
    /// author, if that signature is valid and by `key`.
    pub async fn save_document<T: Document>(
        &self,
        document: &T,
        key: &SigningKey,
        trust: &TrustedKeys,
        caller: &str,
    ) -> Result<Id> {
        let signed = SignedDocument::sign(document, key, caller)?;
        let existing = self.load_documents([signed.id]).await?;
        if existing.verify::<T>(signed.id, trust).is_ok_and(|stored| stored.key_id == key.get_public_key().get_key_id())
        {
            return Ok(signed.id);
        }
        let mut transaction = self.begin().await?;
        upsert_document(&mut transaction, document, &signed).await?;
        if let Some(status) = T::KIND.get_initial_status().filter(|_| existing.get(signed.id).is_none()) {
            let action = format!("{}_{status}", T::KIND);
            AuditEvent::for_document(document, caller, &action, signed.id.to_string()).append(&mut transaction).await?;
        }
        transaction.commit().await.map_err(to_store_error)?;
        Ok(signed.id)
    }

    /// Stores a document under a new signature, as the newest of its owner.
    pub async fn save_as_latest<T: Document>(&self, document: &T, key: &SigningKey, caller: &str) -> Result<Id> {
        let signed = SignedDocument::sign(document, key, caller)?;
        let mut transaction = self.begin().await?;
        upsert_document(&mut transaction, document, &signed).await?;
        transaction.commit().await.map_err(to_store_error)?;
        Ok(signed.id)
    }

    pub async fn has_document(&self, id: Id) -> Result<bool> {
        let query = sqlx::query("SELECT 1 FROM documents WHERE id = $1").bind(id.to_string());
        Ok(query.fetch_optional(&self.pool).await.map_err(to_store_error)?.is_some())
    }

    /// The name of every deployment that has been applied.
    pub async fn list_deployment_names(&self) -> Result<Vec<Label>> {
        let query = "SELECT owner FROM documents WHERE kind = 'deployment' UNION SELECT deployment FROM publications";
        let names: Vec<String> = sqlx::query_scalar(query).fetch_all(&self.pool).await.map_err(to_store_error)?;
        Ok(names.iter().filter_map(|name| name.parse().ok()).collect())
    }

    /// The revision that was applied last.
    pub async fn find_latest_revision(
        &self,
        name: &Label,
        trust: &TrustedKeys,
    ) -> Result<Option<Verified<Deployment>>> {
        let (mut newest, _) = self.list_documents(Kind::Deployment, Some(name), &Page::new(1, "")).await?;
        newest.pop().map(|stored| stored.verify(trust)).transpose()
    }

    pub async fn list_documents(
        &self,
        kind: Kind,
        owner: Option<&Label>,
        page: &Page,
    ) -> Result<(Vec<StoredDocument>, String)> {
        let (stored_at, id) = page.parse_document_token()?;
        let sql = format!(
            "SELECT {DOCUMENT_COLUMNS} FROM documents d WHERE d.kind = $1 AND {} AND (d.stored_at, d.id) < ($4, $5) \
             ORDER BY d.stored_at DESC, d.id DESC LIMIT $2",
            build_name_filter("d.owner", owner),
        );
        let rows: Vec<DocumentRow> = sqlx::query_as(AssertSqlSafe(sql))
            .bind(kind.as_str())
            .bind(i64::from(page.size))
            .bind(owner.map_or("", |owner| owner))
            .bind(stored_at)
            .bind(id)
            .fetch_all(&self.pool)
            .await
            .map_err(to_store_error)?;
        let next_page_token = page.build_next_token(&rows, |row| format!("{}/{}", row.6, row.0));
        Ok((rows.into_iter().map(StoredDocument::try_from).collect::<Result<_>>()?, next_page_token))
    }
}

pub(super) async fn upsert_document<T: Document>(
    transaction: &mut Transaction,
    document: &T,
    signed: &SignedDocument,
) -> Result<()> {
    sqlx::query(
        "INSERT INTO documents (id, kind, owner, status, body, envelope, stored_at) \
         VALUES ($1, $2, $3, nullif($4, ''), $5, $6, $7) ON CONFLICT (id) DO UPDATE \
         SET owner = excluded.owner, body = excluded.body, envelope = excluded.envelope, stored_at = excluded.stored_at",
    )
    .bind(signed.id.to_string())
    .bind(T::KIND.as_str())
    .bind(&**document.get_owner())
    .bind(T::KIND.get_initial_status().map_or("", Status::as_str))
    .bind(&signed.body)
    .bind(&signed.envelope)
    .bind(time::get_current_microseconds())
    .execute(transaction)
    .await.map_err(to_store_error)?;
    Ok(())
}
