//! Direct access to an environment's metadata store and signing keys, bypassing the services.

use rulebound_api::{
    from_status,
    proto::{PublishRequest, TestPlanRequest},
};
use rulebound_core::Result;
use rulebound_plan::{
    documents::{Document, Id, Plan, PlanBody, Publication, RuleVersion, Snapshot, StageAccounting},
    signing::{SigningKey, TrustedKeys},
};
use rulebound_sql as sql;
use rulebound_store::Store;
use sqlx::{AssertSqlSafe, Connection, Row, SqliteConnection, sqlite::SqliteConnectOptions};

use super::TestEnvironment;

pub type PlanMutation = fn(&mut Plan);

pub struct StoreAccess {
    pub store: Store,
    pub compiler_key: SigningKey,
    pub runner_key: SigningKey,
    pub trust: TrustedKeys,
    connection: SqliteConnection,
}

impl StoreAccess {
    pub async fn new(env: &TestEnvironment) -> Self {
        let [compiler_key, runner_key] = ["compiler", "runner"].map(|name| {
            rulebound_service::key_files::read_signing_key(&env.resolve_path(&format!(".rulebound/{name}.key")))
                .unwrap()
        });
        let trust = TrustedKeys {
            compiler_keys: vec![compiler_key.get_public_key()],
            runner_keys: vec![runner_key.get_public_key()],
        };
        let file = SqliteConnection::connect_with(
            &SqliteConnectOptions::new().filename(env.resolve_path(".rulebound/store.db")),
        )
        .await
        .unwrap();
        Self { store: env.load_config().open_store().await.unwrap(), compiler_key, runner_key, trust, connection: file }
    }

    /// Executes `sql` on the SQLite file, and returns each row's values as text.
    pub async fn try_execute_sql(&mut self, sql: &str, values: &[&str]) -> sqlx::Result<Vec<Vec<String>>> {
        let rows = values
            .iter()
            .fold(sqlx::query(AssertSqlSafe(sql)), |query, value| query.bind(*value))
            .fetch_all(&mut self.connection)
            .await?;
        Ok(rows.iter().map(|row| (0..row.len()).map(|index| row.get_unchecked(index)).collect()).collect())
    }

    pub async fn execute_sql(&mut self, sql: &str, values: &[&str]) -> Vec<Vec<String>> {
        self.try_execute_sql(sql, values).await.unwrap()
    }

    pub async fn load_document<T: Document>(&self, id: Id) -> T {
        self.store.load_document(id, &self.trust).await.unwrap().document
    }

    pub async fn load_publication(&self) -> Publication {
        self.store.find_latest_publication(&"d".parse().unwrap(), &self.trust).await.unwrap().unwrap().document
    }

    pub async fn load_published_plan(&self) -> Plan {
        self.load_document(self.load_publication().await.plans[0].plan).await
    }

    /// The statements that the runner builds from a plan.
    pub async fn build_statements(&self, plan: &Plan) -> Vec<sql::program::ListedStatement> {
        let mut snapshots: Vec<Snapshot> = Vec::new();
        for relation in &plan.relations {
            snapshots.push(self.load_document(relation.snapshot).await);
        }
        let contract = self.load_document::<RuleVersion>(plan.rule_version).await.contract;
        sql::verify_queries(plan, &contract, &snapshots.iter().collect::<Vec<_>>()).unwrap().list_statements()
    }

    /// Signs `plan` with the trusted key, then tests and publishes it through the services.
    pub async fn publish_plan(&self, env: &TestEnvironment, plan: &Plan) -> Result<()> {
        let plan_hash = self.store.save_document(plan, &self.compiler_key, &self.trust, "test").await?.to_string();
        env.clients.runner()?.test_plan(TestPlanRequest { plan_hash: plan_hash.clone() }).await.map_err(from_status)?;
        let request = PublishRequest {
            deployment_id: self.load_publication().await.revision.to_string(),
            plan_hashes: vec![plan_hash],
            after_number: 0,
        };
        env.clients.compiler()?.publish(request).await.map_err(from_status)?;
        Ok(())
    }
}

pub fn get_accounting_mut(plan: &mut Plan, stage_index: usize) -> &mut StageAccounting {
    let PlanBody::Write(pipeline) = &mut plan.body else { panic!("the plan does not write") };
    pipeline.stages[stage_index].accounting.as_mut().unwrap()
}
