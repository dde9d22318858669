//! The masks with which a target's rows were written.

use std::collections::BTreeMap;

use rulebound_core::{
    Result,
    names::{Name, Relation},
};
use rulebound_plan::documents::Id;

use crate::{Datasource, Session, records::RecordStore};

/// For each masked column, a hash of its mask methods and, for `hash`, of the secret.
pub type MaskRecord = BTreeMap<Name, Id>;

pub struct MaskRecordStore<'a>(RecordStore<'a>);

impl<'a> MaskRecordStore<'a> {
    pub fn new(datasource: &'a Datasource, target: &Relation) -> Self {
        Self(RecordStore::for_table(datasource, target, "masks"))
    }

    pub async fn load(&self, session: &mut Session) -> Result<Option<MaskRecord>> {
        self.0.load(session).await
    }

    pub async fn save(&self, session: &mut Session, record: &MaskRecord) -> Result<()> {
        self.0.save(session, record).await
    }
}
