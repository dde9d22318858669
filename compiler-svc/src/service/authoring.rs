//! Releases flows, binds deployments, and compiles plans and trials.

use rulebound_compiler_core::{SourceFile, check_deployment, check_flow, compile, tools::trials};
use rulebound_core::{
    Result, ensure,
    names::{Label, Name},
};
use rulebound_plan::{
    documents::{DatasourceProfile, Deployment, Document, Id, Release, RuleVersion, Status},
    signing::SignedDocument,
};
use rulebound_service::{Context, auth::Caller};
use rulebound_sql as sql;

use super::{CompilerService, PlanSummary, run_blocking};

pub struct ReleasedFlow {
    pub id: Id,
    /// Each rule's name and version, in dependency order.
    pub rule_versions: Vec<(Label, Id)>,
}

impl CompilerService {
    pub(crate) async fn release_flow(&self, caller: &Caller, flow: SourceFile) -> Result<ReleasedFlow> {
        let Context { store, key, trust } = &*self.context;
        let checked =
            run_blocking(move || check_flow(&flow.text).map_err(|problems| problems.into_error(&flow))).await?;
        let mut rule_versions = Vec::new();
        for version in &checked.versions {
            let id = store.save_document(version, key, trust, caller.name()).await?;
            rule_versions.push((version.rule.clone(), id));
        }
        Ok(ReleasedFlow { id: store.save_document(&checked.release, key, trust, caller.name()).await?, rule_versions })
    }

    /// Stores a new revision, and returns its id and the deployment's name.
    pub(crate) async fn create_deployment(
        &self,
        caller: &Caller,
        release_id: Id,
        file: SourceFile,
    ) -> Result<(Id, Label)> {
        let Context { store, key, trust } = &*self.context;
        let release = store.load_document::<Release>(release_id, trust).await?.document;
        let documents = store.load_documents(release.rules.iter().map(|rule| rule.version)).await?;
        let versions =
            release.rules.iter().map(|rule| Ok(documents.verify::<RuleVersion>(rule.version, trust)?.document));
        let versions = versions.collect::<Result<Vec<_>>>()?;
        let deployment = run_blocking(move || {
            check_deployment(&file.text, &release, &versions).map_err(|problems| problems.into_error(&file))
        })
        .await?;
        caller.require_datasources(&deployment.list_datasources())?;
        // Replacing a revision requires access to its datasources too.
        if let Some(previous) = store.find_latest_revision(&deployment.name, trust).await? {
            caller.require_datasources(&previous.list_datasources())?;
        }
        let id = store.save_as_latest(&deployment, key, caller.name()).await?;
        Ok((id, deployment.name))
    }

    pub(crate) async fn compile_plan(
        &self,
        caller: &Caller,
        deployment_id: Id,
        version_id: Id,
        snapshot_ids: &[String],
    ) -> Result<PlanSummary> {
        let Context { store, key, trust } = &*self.context;
        let documents = store.load_documents([deployment_id, version_id]).await?;
        let deployment = documents.verify::<Deployment>(deployment_id, trust)?;
        caller.require_datasources(&deployment.list_datasources())?;
        let version = documents.verify::<RuleVersion>(version_id, trust)?;
        ensure!(
            documents.get_status(version_id) == Some(Status::Published),
            NotPublished,
            "this version of rule `{}` is retired",
            version.rule
        );
        // `compile` rejects a rule version that the deployment does not bind.
        let bindings = deployment.resolve_bindings(&version.contract).unwrap_or_default();
        let snapshots = self.snapshot_index.load_snapshots(&self.context, snapshot_ids, &bindings).await?;
        let plan = run_blocking(move || {
            let candidates: Vec<_> = snapshots.iter().map(|snapshot| (snapshot.id, &snapshot.document)).collect();
            let plan = compile(&deployment, &version, &candidates)?;
            let attested =
                plan.relations.iter().filter_map(|relation| candidates.iter().find(|(id, _)| *id == relation.snapshot));
            sql::verify_queries(
                &plan,
                &version.contract,
                &attested.map(|(_, snapshot)| *snapshot).collect::<Vec<_>>(),
            )?;
            Ok(plan)
        });
        let plan = plan.await?;
        let id = store.save_document(&plan, key, trust, caller.name()).await?;
        store.record_compiled_plan(deployment_id, &plan.rule, id).await?;
        let status = store.load_documents([id]).await?.get_status(id);
        Ok(PlanSummary { rule: plan.rule, id, rule_version: version_id, status, backend: Some(plan.backend) })
    }

    /// Returns a signed trial, which is not stored.
    pub(crate) async fn compile_preview(&self, caller: &Caller, plan_id: Id) -> Result<SignedDocument> {
        let bundle = self.load_plan_bundle(caller, plan_id).await?;
        let trial = run_blocking(move || trials::compile_preview(bundle)).await?;
        SignedDocument::sign(&trial, &self.context.key, caller.name())
    }

    /// Returns one signed trial for each rule that has tests. They are not stored.
    pub(crate) async fn compile_tests(
        &self,
        caller: &Caller,
        flow: SourceFile,
        datasource: DatasourceProfile,
        temporary_schema: Name,
    ) -> Result<Vec<SignedDocument>> {
        caller.require_datasources(std::slice::from_ref(&datasource.name))?;
        let trials = run_blocking(move || {
            let checked = check_flow(&flow.text).map_err(|problems| problems.into_error(&flow))?;
            trials::compile_tests(&checked, &datasource, &temporary_schema)
        });
        trials.await?.iter().map(|trial| SignedDocument::sign(trial, &self.context.key, caller.name())).collect()
    }
}
