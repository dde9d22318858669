//! Compiles a flow with no database, against snapshots that are derived from its datasets.

use rulebound_compiler_core::{SourceFile, check_flow, compile};
use rulebound_core::{
    Dialect, Result,
    names::{Label, Name, Relation},
    types::DataType,
};
use rulebound_plan::documents::{
    Access, Backend, Binding, Capability, Collation, Column, DatasourceProfile, Deployment, Id, Plan, RuleVersion,
    Snapshot, Storage, TableSchema,
};
use rulebound_sql::program::{QUARANTINE_COLUMNS, QUARANTINE_KEY};

/// Each dataset is bound to `data.NAME` in the datasource `shop`, and the quarantine to `data.quarantine`.
pub struct OfflineDeployment {
    pub deployment: Deployment,
    pub versions: Vec<RuleVersion>,
    pub snapshots: Vec<Snapshot>,
}

#[derive(Clone)]
pub struct CompiledRule {
    pub plan: Plan,
    pub version: RuleVersion,
    /// One for each of the plan's relations.
    pub snapshots: Vec<Snapshot>,
}

impl OfflineDeployment {
    pub fn new(flow: &str, dialect: Dialect) -> Self {
        let file = SourceFile { name: "flow.yaml".into(), text: flow.into() };
        let checked = check_flow(flow).unwrap_or_else(|problems| panic!("{}", problems.into_error(&file)));
        let datasource = build_datasource("shop", dialect);
        let (mut bindings, mut snapshots) = (Vec::new(), Vec::<Snapshot>::new());
        for RuleVersion { contract, .. } in &checked.versions {
            let mut datasets = contract.list_inputs().chain(contract.output.iter().map(|output| &output.dataset));
            for (dataset_name, access) in contract.list_required_bindings() {
                let (table_name, columns, key): (&str, Vec<_>, _) = match datasets.next() {
                    Some(dataset) => (
                        &dataset.name,
                        dataset.columns.iter().map(|field| (field.name.clone(), field.ty)).collect(),
                        dataset.key.clone(),
                    ),
                    None => (
                        "quarantine",
                        QUARANTINE_COLUMNS.iter().map(|(name, ty)| (Name::from_internal(name), *ty)).collect(),
                        QUARANTINE_KEY.iter().map(Name::from_internal).collect(),
                    ),
                };
                let relation = Relation { schema: Name::from_internal("data"), name: table_name.parse().unwrap() };
                if snapshots.iter().all(|snapshot| snapshot.relation != relation) {
                    let schema = build_schema(dialect, columns, &key);
                    snapshots.push(Snapshot { datasource: datasource.clone(), relation: relation.clone(), schema });
                }
                let (dataset, datasource) = (dataset_name.clone(), datasource.name.clone());
                bindings.push(Binding { dataset, datasource, relation, access, allow_cascade: false });
            }
        }
        let release = Id::hash_json(&checked.release).unwrap();
        let deployment = Deployment {
            backend: Default::default(),
            name: checked.release.flow,
            release,
            rules: checked.release.rules,
            bindings,
        };
        Self { deployment, versions: checked.versions, snapshots }
    }

    pub fn with_backend(mut self, backend: Backend) -> Self {
        self.deployment.backend = Some(backend);
        self
    }

    pub fn get_schema_mut(&mut self, dataset: &str) -> &mut TableSchema {
        &mut self.get_snapshot_mut(dataset).schema
    }

    /// Binds an input to the datasource `remote`. Its columns keep their descriptions.
    pub fn move_to_remote_datasource(&mut self, dataset: &str, dialect: Dialect) {
        let datasource = build_datasource("remote", dialect);
        for binding in self.deployment.bindings.iter_mut().filter(|binding| &*binding.dataset == dataset) {
            assert_eq!(binding.access, Access::Read, "`{dataset}` must be an input");
            binding.datasource = datasource.name.clone();
        }
        self.get_snapshot_mut(dataset).datasource = datasource;
    }

    fn get_snapshot_mut(&mut self, dataset: &str) -> &mut Snapshot {
        self.snapshots.iter_mut().find(|snapshot| &*snapshot.relation.name == dataset).unwrap()
    }

    /// In dependency order.
    pub fn compile_rules(&self) -> Result<Vec<CompiledRule>> {
        let snapshots: Vec<_> =
            self.snapshots.iter().map(|snapshot| (Id::hash_json(snapshot).unwrap(), snapshot)).collect();
        let find_snapshot = |id: Id| snapshots.iter().find(|(known_id, _)| *known_id == id).unwrap().1.clone();
        let compile_rule = |version: &RuleVersion| {
            let plan = compile(&self.deployment, version, &snapshots)?;
            let snapshots = plan.relations.iter().map(|relation| find_snapshot(relation.snapshot)).collect();
            Ok(CompiledRule { plan, version: version.clone(), snapshots })
        };
        self.versions.iter().map(compile_rule).collect()
    }
}

fn build_datasource(name: &str, dialect: Dialect) -> DatasourceProfile {
    let regex = match dialect {
        Dialect::Postgres => Capability::PostgresRegex,
        Dialect::Mysql => Capability::IcuRegex,
    };
    DatasourceProfile {
        name: name.parse::<Label>().unwrap(),
        uid: format!("uid-of-{name}"),
        dialect,
        capabilities: [Capability::Utc, Capability::CodePointOrder, Capability::HalfAwayFromZero, regex].into(),
    }
}

fn build_schema(dialect: Dialect, columns: Vec<(Name, DataType)>, key: &[Name]) -> TableSchema {
    let build_column = |(name, ty): (Name, DataType)| {
        let storage = get_storage(dialect, ty);
        let collation = (dialect == Dialect::Mysql && matches!(storage, Storage::Text { .. })).then(|| Collation {
            name: Name::from_internal("utf8mb4_0900_bin"),
            charset: Name::from_internal("utf8mb4"),
            exact: true,
        });
        let nullable = !key.contains(&name);
        let native = ty.to_string();
        Column {
            name,
            native,
            storage,
            nullable,
            collation,
            generated: false,
            is_always_identity: false,
            optional: nullable,
        }
    };
    TableSchema {
        columns: columns.into_iter().map(build_column).collect(),
        keys: Vec::from_iter((!key.is_empty()).then(|| key.iter().cloned().collect())),
        ..TableSchema::default()
    }
}

fn get_storage(dialect: Dialect, ty: DataType) -> Storage {
    let is_postgres = dialect == Dialect::Postgres;
    let build_integer = |bytes| Storage::Integer { bytes, unsigned: false };
    let build_text = |max_chars| Storage::Text { max_chars, max_bytes: None, padded: false };
    match ty {
        DataType::Boolean => Storage::Boolean,
        DataType::Smallint => build_integer(2),
        DataType::Integer => build_integer(4),
        DataType::Bigint => build_integer(8),
        DataType::Decimal { precision, scale } => Storage::Decimal { precision, scale, unsigned: false },
        DataType::Double => Storage::Double,
        DataType::Text => build_text(None),
        DataType::Varchar(length) => build_text(Some(length)),
        DataType::Uuid if is_postgres => Storage::Uuid,
        DataType::Uuid => build_text(Some(36)),
        DataType::Date => Storage::Date,
        DataType::Time => Storage::Time { digits: 6 },
        DataType::Timestamptz if is_postgres => Storage::Timestamptz { digits: 6 },
        DataType::Timestamp | DataType::Timestamptz => Storage::Timestamp { digits: 6 },
        DataType::Json => Storage::Json { verbatim: false },
        DataType::Binary => Storage::Binary { max_bytes: None, padded: false },
    }
}
