//! Prevents two published deployments from sharing a target if one could delete the other's rows.

use rulebound_core::{
    Dialect, Result, bail,
    names::{Label, Relation},
};
use rulebound_plan::{
    documents::{Access, Binding, Deployment, Document, Id, Plan, Publication},
    signing::TrustedKeys,
};
use sqlx::AssertSqlSafe;

use crate::{
    Store, StoredDocument, Transaction,
    documents::{DOCUMENT_COLUMNS, DocumentRow},
    to_store_error,
};

/// How a plan writes its target.
pub struct TargetWrite<'a> {
    plan: &'a Plan,
    binding: &'a Binding,
    pub deletes: bool,
    /// Tables that share rows with the target, such as its partitions.
    pub overlapping_tables: &'a [Relation],
}

impl<'a> TargetWrite<'a> {
    pub fn from_plan(plan: &'a Plan) -> Option<Self> {
        let binding = plan.get_target()?;
        Some(Self {
            plan,
            binding,
            deletes: matches!(binding.access, Access::Write(strategy) if strategy.can_delete()),
            overlapping_tables: &[],
        })
    }

    /// MySQL's table names may be case-insensitive.
    fn has_relation(&self, binding: &Binding) -> bool {
        let [name, other] = [self.binding, binding].map(|binding| binding.relation.to_string());
        match self.plan.datasource.dialect {
            Dialect::Postgres => name == other || self.overlapping_tables.contains(&binding.relation),
            Dialect::Mysql => name.to_lowercase() == other.to_lowercase(),
        }
    }

    fn conflicts_with(&self, other: &TargetWrite) -> bool {
        let (own_datasource, other_datasource) = (&self.plan.datasource, &other.plan.datasource);
        (self.deletes || other.deletes)
            && (own_datasource.name == other_datasource.name || own_datasource.uid == other_datasource.uid)
            && self.has_relation(other.binding)
    }
}

impl Store {
    /// Refuses a write of `deployment` that conflicts with the current publication of another deployment.
    pub async fn check_target(&self, deployment: &Label, write: TargetWrite<'_>, trust: &TrustedKeys) -> Result<()> {
        let mut transaction = self.begin().await?;
        check_targets(&mut transaction, deployment, &[write], trust).await?;
        transaction.commit().await.map_err(to_store_error)
    }
}

/// Serializes publishing transactions, so that each sees the targets of the others. Any fixed row serves as the lock.
pub(super) async fn lock_publications(transaction: &mut Transaction) -> Result<()> {
    let lock = "UPDATE transitions SET new_status = new_status WHERE kind = 'plan' AND old_status = ''";
    sqlx::query(lock).execute(transaction).await.map_err(to_store_error)?;
    Ok(())
}

pub(super) async fn check_targets(
    transaction: &mut Transaction,
    deployment: &Label,
    writes: &[TargetWrite<'_>],
    trust: &TrustedKeys,
) -> Result<()> {
    let latest_publications_query = "SELECT id FROM publications p WHERE deployment <> $1 \
        AND number = (SELECT max(number) FROM publications WHERE deployment = p.deployment)";
    let ids: Vec<String> = sqlx::query_scalar(latest_publications_query)
        .bind(&**deployment)
        .fetch_all(&mut *transaction)
        .await
        .map_err(to_store_error)?;
    let ids: Vec<Id> = ids.iter().filter_map(|id| id.parse().ok()).collect();
    let publications = load_verified::<Publication>(transaction, &ids, trust).await?;
    let revisions: Vec<Id> = publications.iter().map(|publication| publication.revision).collect();

    // Plans are large, so only those of deployments that write a relation of the same name are loaded.
    let mut candidates = load_verified::<Deployment>(transaction, &revisions, trust).await?;
    candidates.retain(|revision| {
        let mut targets = revision.bindings.iter().filter(|binding| matches!(binding.access, Access::Write(_)));
        targets.any(|target| writes.iter().any(|write| write.has_relation(target)))
    });
    let is_candidate =
        |publication: &&Publication| candidates.iter().any(|revision| revision.name == publication.deployment);
    let plan_ids: Vec<Id> = publications
        .iter()
        .filter(is_candidate)
        .flat_map(|publication| &publication.plans)
        .map(|entry| entry.plan)
        .collect();
    for other in load_verified::<Plan>(transaction, &plan_ids, trust).await?.iter().filter_map(TargetWrite::from_plan) {
        if let Some(write) = writes.iter().find(|write| write.conflicts_with(&other)) {
            bail!(
                TargetShared,
                "rule `{}` of `{deployment}` and rule `{}` of the published deployment `{other_name}` both write `{}`, and \
                 one could delete the other's rows; bind another target, or run `rulebound revoke {other_name}`",
                write.plan.rule,
                other.plan.rule,
                other.binding.relation,
                other_name = other.plan.deployment,
            );
        }
    }
    Ok(())
}

/// Omits documents that fail verification, as nothing can run from them.
pub(super) async fn load_verified<T: Document>(
    transaction: &mut Transaction,
    ids: &[Id],
    trust: &TrustedKeys,
) -> Result<Vec<T>> {
    if ids.is_empty() {
        return Ok(Vec::new());
    }
    let ids: Vec<String> = ids.iter().map(|id| format!("'{id}'")).collect();
    let sql = format!("SELECT {DOCUMENT_COLUMNS} FROM documents d WHERE d.id IN ({})", ids.join(", "));
    let rows: Vec<DocumentRow> =
        sqlx::query_as(AssertSqlSafe(sql)).fetch_all(transaction).await.map_err(to_store_error)?;
    let verified =
        rows.into_iter().filter_map(|row| StoredDocument::try_from(row).and_then(|stored| stored.verify(trust)).ok());
    Ok(verified.map(|verified| verified.document).collect())
}
