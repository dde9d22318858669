//! The identity of a datasource, which binds a plan to one database.

use rulebound_core::{Reason, Result, bail, ensure};
use rulebound_plan::documents::DatasourceProfile;
use uuid::Uuid;

use super::{StateSchema, is_state_inaccessible};
use crate::Session;

/// The prefix of the `uid` of a datasource that is identified by its server, and not by its state schema.
const SERVER_IDENTITY_PREFIX: &str = "server:";

impl StateSchema<'_> {
    pub async fn assign_uid(&self, session: &mut Session) -> Result<()> {
        let sql = format!(
            "INSERT INTO {} VALUES (1, '{}') {}",
            self.quote_table("identity"),
            Uuid::new_v4(),
            self.0.connector.build_ignore_conflict_clause("singleton")
        );
        session.run_batch(&sql).await.map(drop).map_err(self.add_error_context())
    }

    /// Identifies the datasource by the `uid` in its state schema.
    pub async fn read_profile(&self, session: &mut Session) -> Result<DatasourceProfile> {
        let rows = session
            .run_batch(&format!("SELECT uid FROM {}", self.quote_table("identity")))
            .await
            .map_err(self.add_error_context())?;
        let uid = rows
            .first()
            .ok_or_else(|| self.add_error_context()(Reason::MissingRelation.with_message("")))?
            .get_text(0)
            .into();
        self.build_profile(session, uid).await
    }

    async fn build_profile(&self, session: &mut Session, uid: String) -> Result<DatasourceProfile> {
        let capabilities = session.get_server_info().await?.capabilities.clone();
        Ok(DatasourceProfile { name: self.0.name.clone(), uid, dialect: self.0.connector.get_dialect(), capabilities })
    }

    async fn read_server_profile(&self, session: &mut Session) -> Result<DatasourceProfile> {
        let identity = self.0.connector.read_server_identity(session).await?;
        self.build_profile(session, format!("{SERVER_IDENTITY_PREFIX}{identity}")).await
    }

    /// For a datasource that is only read, and so may have no state schema. Requires an open transaction.
    pub async fn read_source_profile(&self, session: &mut Session) -> Result<DatasourceProfile> {
        session.run_batch("SAVEPOINT identity_read").await?;
        match self.read_profile(session).await {
            Err(error) if is_state_inaccessible(&error) => {
                session.run_batch("ROLLBACK TO SAVEPOINT identity_read").await?;
                self.read_server_profile(session).await
            }
            profile => profile,
        }
    }

    /// Refuses a database other than the one that a plan was compiled for.
    pub async fn verify_identity(&self, session: &mut Session, attested_profile: &DatasourceProfile) -> Result<()> {
        let name = &self.0.name;
        ensure!(
            self.0.connector.get_dialect() == attested_profile.dialect,
            WrongDatasource,
            "`{name}` is no longer a {} database",
            attested_profile.dialect
        );
        let live_profile = match attested_profile.uid.starts_with(SERVER_IDENTITY_PREFIX) {
            true => self.read_server_profile(session).await,
            false => self.read_profile(session).await,
        };
        let live_profile = live_profile.map_err(|error| match error.reason {
            Reason::MissingRelation => Reason::WrongDatasource.with_message(error.message),
            _ => error,
        })?;
        ensure!(
            live_profile.uid == attested_profile.uid,
            WrongDatasource,
            "`{name}` is not the database that the plan was compiled for; check its URL, or apply the flow again"
        );
        if let Some(capability) = attested_profile.capabilities.difference(&live_profile.capabilities).next() {
            bail!(UnsupportedDatasource, "`{name}` no longer has `{capability}`; apply the flow again");
        }
        Ok(())
    }
}
