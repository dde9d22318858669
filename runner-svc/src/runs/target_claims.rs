//! The checks of `TARGET_SHARED` that need the target's database: partitions, and other metadata stores.

use rulebound_connectors::{Datasource, Session, state::StateSchema, target_writers::TargetWriterStore};
use rulebound_core::{
    Result, bail, ensure,
    names::{Label, Relation},
};
use rulebound_plan::documents::{Access, Deployment, Plan, Publication};
use rulebound_service::Context;
use rulebound_store::TargetWrite;

use super::RunRequest;

/// Records the deployment as a writer of the plan's target, unless it or another writer could delete the other's rows.
pub async fn claim_target(
    context: &Context,
    (datasource, session): (&Datasource, &mut Session),
    (publication, plan): (&Publication, &Plan),
    request: &RunRequest,
) -> Result<()> {
    let (Some(mut write), Some(target)) = (TargetWrite::from_plan(plan), plan.get_target()) else { return Ok(()) };
    let (deployment, target, writer_store) = (&plan.deployment, &target.relation, TargetWriterStore(datasource));
    let (strategy_deletes, run_deletes) = (write.deletes, write.deletes || request.rebuild);
    let overlapping_tables = datasource.connector.list_overlapping_tables(session, target).await?;
    // Every later claim was checked against a recorded one, but a partition may have been attached since.
    if overlapping_tables.is_empty() && !request.rebuild {
        let recorded = writer_store.load_writers(session, [target]).await?;
        if recorded.values().any(|writers| writers.get(deployment) == Some(&strategy_deletes)) {
            return Ok(());
        }
    }
    let revision = context.store.load_document::<Deployment>(publication.revision, &context.trust).await?.document;
    let current_targets: Vec<&Relation> = list_targets(&revision, &datasource.name).collect();
    if run_deletes && !overlapping_tables.is_empty() {
        if let Some(other) = current_targets.iter().find(|other| overlapping_tables.contains(other)) {
            bail!(
                TargetShared,
                "`{deployment}` writes both `{target}` and `{other}`, which share rows, and rule `{}` could delete those \
                 of the other; bind another target",
                plan.rule
            );
        }
        (write.deletes, write.overlapping_tables) = (true, &overlapping_tables);
        context.store.check_target(deployment, write, &context.trust).await?;
    }

    writer_store.begin_update(session).await?;
    let tables: Vec<&Relation> = overlapping_tables.iter().chain([target]).collect();
    let mut recorded = writer_store.load_writers(session, tables).await?;
    let is_new_writer = !recorded.entry(target).or_default().contains_key(deployment);
    let is_takeover = request.rebuild && request.allow_deletes;
    for (table, old_writers) in recorded {
        let mut writers = old_writers.clone();
        for (other, other_deletes) in &old_writers {
            if other == deployment || !(run_deletes || *other_deletes) {
                continue;
            }
            // Conflicts within this store have been ruled out, so such a record is stale.
            let is_in_store = match StateSchema(datasource).find_last_publication(session, other).await? {
                Some((_, publication_id)) => context.store.has_document(publication_id).await?,
                None => false,
            };
            ensure!(
                is_in_store || is_takeover,
                TargetShared,
                "`{table}` is written by the deployment `{other}` of another metadata store, and it or rule `{}` of \
                 `{deployment}` could delete the other's rows. Bind another target; or, in that store, run `rulebound revoke \
                 {other}` and then `rulebound run {other}` once; or take the table over and replace all its rows with \
                 `--rebuild --allow-deletes`",
                plan.rule
            );
            writers.remove(other);
        }
        if table == target {
            writers.insert(deployment.clone(), strategy_deletes);
        }
        if writers != old_writers {
            writer_store.save_writers(session, table, &writers).await?;
        }
    }
    if is_new_writer {
        remove_claims(context, (datasource, session), deployment, &current_targets).await?;
    }
    writer_store.commit_update(session).await
}

/// Removes a revoked deployment from the writers of all its targets in one datasource.
pub async fn release_targets(
    context: &Context,
    (datasource, session): (&Datasource, &mut Session),
    publication: &Publication,
) -> Result<()> {
    let revision = context.store.load_document::<Deployment>(publication.revision, &context.trust).await?;
    if !revision.writes_to(&datasource.name) {
        return Ok(());
    }
    let writer_store = TargetWriterStore(datasource);
    writer_store.begin_update(session).await?;
    remove_claims(context, (datasource, session), &publication.deployment, &[]).await?;
    writer_store.commit_update(session).await
}

/// Removes the deployment from the writers of each table that it ever wrote, except `retained_tables`.
async fn remove_claims(
    context: &Context,
    (datasource, session): (&Datasource, &mut Session),
    deployment: &Label,
    retained_tables: &[&Relation],
) -> Result<()> {
    let writer_store = TargetWriterStore(datasource);
    let revisions = context.store.list_published_revisions(deployment, &context.trust).await?;
    let tables = revisions.iter().flat_map(|revision| list_targets(revision, &datasource.name));
    let tables: Vec<&Relation> = tables.filter(|table| !retained_tables.contains(table)).collect();
    for (table, mut writers) in writer_store.load_writers(session, tables).await? {
        if writers.remove(deployment).is_some() {
            writer_store.save_writers(session, table, &writers).await?;
        }
    }
    Ok(())
}

fn list_targets<'a>(revision: &'a Deployment, datasource: &'a Label) -> impl Iterator<Item = &'a Relation> {
    let bindings = revision.bindings.iter().filter(move |binding| binding.datasource == *datasource);
    bindings.filter(|binding| matches!(binding.access, Access::Write(_))).map(|binding| &binding.relation)
}
