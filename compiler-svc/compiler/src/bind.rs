//! Binds the datasets of a rule to snapshots of real tables, and checks that their types are compatible.

use rulebound_core::{
    Dialect, Result, ensure,
    names::{Label, Name, Relation, find_closest_name, format_names},
    types::DataType,
};
use rulebound_plan::{
    InputIndex, PlanRelations,
    documents::{
        Access, Binding, Column, Contract, Dataset, DatasourceProfile, Field, Incremental, Output, Snapshot, Storage,
    },
    logical::build_invalid_plan_error,
};
use rulebound_sql::{
    floats::FloatFormat,
    program::{QUARANTINE_COLUMNS, QUARANTINE_KEY},
};

use crate::check::describe_conversion;

pub struct BoundRule {
    /// Where the stages are: the datasource of the target, or else of the source.
    pub datasource: DatasourceProfile,
    /// It has no quarantine, whose columns are fixed.
    pub tables: PlanRelations<BoundTable>,
}

impl BoundRule {
    pub fn get_input(&self, index: InputIndex) -> Result<&BoundTable> {
        self.tables.get_input(index).ok_or_else(|| build_invalid_plan_error(format!("input {index} is not bound")))
    }
}

pub struct BoundTable {
    pub dataset: Label,
    pub datasource: DatasourceProfile,
    pub relation: Relation,
    pub is_view: bool,
    pub columns: Vec<(Field, Column)>,
    /// The columns of each of the snapshot's `btree_indexes`, including undeclared ones.
    pub btree_indexes: Vec<Vec<Column>>,
}

/// Takes the relations in the order of [`Contract::list_required_bindings`], and reports every mismatch.
pub fn bind_rule(contract: &Contract, relations: &[(&Binding, &Snapshot)]) -> Result<BoundRule> {
    let named = PlanRelations::from_stored_order(contract, relations.iter().copied())?;
    let mut problems = Vec::new();
    let mut bind = |dataset, &(binding, snapshot): &(&Binding, &Snapshot)| {
        bind_table(dataset, binding.access, snapshot, &mut problems)
    };
    let target = contract.output.as_ref().zip(named.target);
    let tables = PlanRelations {
        source: bind(&contract.source, &named.source),
        lookups: contract.lookups.iter().zip(&named.lookups).map(|(dataset, lookup)| bind(dataset, lookup)).collect(),
        target: target.map(|(output, relation)| bind(&output.dataset, &relation)),
        quarantine: None,
    };
    if let Some((output, (_, snapshot))) = target {
        check_target(output, snapshot, &mut problems);
        let name = format!("`{}`", snapshot.relation);
        if problems.iter().any(|problem| problem.contains(&name)) {
            problems.push(format!(
                "No table is ever altered for you. If {name} is only a draft, drop it and use `--create-tables`"
            ));
        }
    }
    if let Some((_, snapshot)) = named.quarantine {
        check_quarantine(snapshot, &mut problems);
    }
    if contract.get_incremental() == Some(&Incremental::Changes) {
        check_change_tracking(named.source.1, &mut problems);
    }
    let datasource = tables.target.as_ref().unwrap_or(&tables.source).datasource.clone();
    tables.list_inputs().for_each(|input| check_json_transfer(input, datasource.dialect, &mut problems));
    ensure!(problems.is_empty(), BindingMismatch, "{}", problems.join("\n"));
    let is_consistent = |(_, snapshot): &(_, &Snapshot)| {
        snapshot.datasource.name != datasource.name || snapshot.datasource == datasource
    };
    ensure!(
        relations.iter().all(is_consistent),
        AttestationMismatch,
        "the snapshots are of different databases; capture them again"
    );
    Ok(BoundRule { datasource, tables })
}

fn check_change_tracking(source: &Snapshot, problems: &mut Vec<String>) {
    let reason = match source.datasource.dialect {
        Dialect::Postgres => source.schema.unwritable_reason.as_deref(),
        Dialect::Mysql => Some("MySQL does not show which transaction wrote a row"),
    };
    let relation = &source.relation;
    problems.extend(
        reason.map(|reason| format!("`incremental: changes` cannot follow `{relation}`: {reason}. Use a `cursor`")),
    );
}

fn check_json_transfer(input: &BoundTable, target_dialect: Dialect, problems: &mut Vec<String>) {
    let rounds_numbers = match (input.datasource.dialect, target_dialect) {
        (Dialect::Postgres, Dialect::Mysql) => true,
        (Dialect::Postgres, Dialect::Postgres) | (Dialect::Mysql, Dialect::Postgres | Dialect::Mysql) => false,
    };
    let json_columns = input.columns.iter().filter(|(field, _)| rounds_numbers && field.ty == DataType::Json);
    problems.extend(json_columns.map(|(field, _)| {
        format!("MySQL would round the numbers in `{}`: read it as text, through a view", field.name)
    }));
}

fn bind_table(dataset: &Dataset, access: Access, snapshot: &Snapshot, problems: &mut Vec<String>) -> BoundTable {
    let (relation, dialect) = (&snapshot.relation, snapshot.datasource.dialect);
    let mut columns = Vec::new();
    for field in &dataset.columns {
        let (name, ty) = (&field.name, field.ty);
        let Some(column) = snapshot.schema.find_column(name) else {
            let suggestion = find_closest_name(name, snapshot.schema.columns.iter().map(|column| &*column.name));
            let help = suggestion.map(|suggestion| format!("; did you mean `{suggestion}`?")).unwrap_or_default();
            problems
                .push(dialect.check_name(name).err().unwrap_or(format!("`{relation}` has no column `{name}`{help}")));
            continue;
        };
        let is_compatible =
            if access == Access::Read { can_read(ty, column, dialect) } else { can_write(ty, column, dialect) };
        if !is_compatible {
            let help = suggest_type_fix(ty, column, access, dialect);
            problems
                .push(format!("`{name}` is {ty} in `{}`, and {} in `{relation}`: {help}", dataset.name, column.native));
        }
        columns.push((field.clone(), column.clone()));
    }
    let resolve_index =
        |names: &Vec<Name>| names.iter().filter_map(|name| snapshot.schema.find_column(name).cloned()).collect();
    BoundTable {
        btree_indexes: snapshot.schema.btree_indexes.iter().map(resolve_index).collect(),
        dataset: dataset.name.clone(),
        datasource: snapshot.datasource.clone(),
        relation: relation.clone(),
        is_view: snapshot.schema.view.is_some(),
        columns,
    }
}

fn suggest_type_fix(declared: DataType, column: &Column, access: Access, dialect: Dialect) -> String {
    let (is_source, Some(natural)) = (access == Access::Read, column.storage.get_natural_type()) else {
        let help =
            if access == Access::Read { "read it through a view that converts it" } else { "change the column's type" };
        return format!("that column type is not supported; {help}");
    };
    if !is_source && !can_write(natural, column, dialect) {
        return "a float with a scale rounds on assignment; change the column to DOUBLE, FLOAT or DECIMAL".into();
    }
    let (from, to) = if is_source { (natural, declared) } else { (declared, natural) };
    match describe_conversion(&column.name, from, to) {
        Some(conversion) => format!("declare it {natural}, and {conversion}"),
        None if is_source => format!("declare it {natural}, or read it through a view that converts it to {declared}"),
        None => format!("{from} cannot be cast to {to}; change the column's type to {declared}"),
    }
}

fn has_enough_digits(container: Option<(u32, u32)>, content: Option<(u32, u32)>) -> bool {
    container.zip(content).is_some_and(|(container, content)| container.0 >= content.0 && container.1 >= content.1)
}

/// Whether the storage represents the type, for reading and writing. The planner adds per-row constraints for the
/// rest.
fn is_compatible_storage(ty: DataType, storage: &Storage, dialect: Dialect) -> bool {
    let is_mysql = dialect == Dialect::Mysql;
    match *storage {
        Storage::UnboundedDecimal => ty.is_exact_number(),
        Storage::Integer { bytes, unsigned: true }
            if (Storage::Integer { bytes, unsigned: false }).get_natural_type() == Some(ty) =>
        {
            true
        }
        Storage::Boolean if ty.is_integer() => is_mysql,
        Storage::Text { max_chars, .. } if ty == DataType::Uuid => {
            is_mysql && max_chars.is_none_or(|chars| chars >= 36)
        }
        Storage::Timestamp { .. } | Storage::Timestamptz { .. } if is_mysql => ty.has_date() && ty.has_time(),
        _ => storage.get_natural_type() == Some(ty.without_length()),
    }
}

fn can_read(ty: DataType, column: &Column, dialect: Dialect) -> bool {
    let stored = column.storage.get_natural_type();
    let is_lossless_widening = has_enough_digits(ty.get_digits(), stored.and_then(DataType::get_digits))
        && (!ty.is_integer() || stored.is_some_and(DataType::is_integer));
    is_lossless_widening || is_compatible_storage(ty, &column.storage, dialect) || ty.is_text() && column.is_zerofill()
}

fn can_write(ty: DataType, column: &Column, dialect: Dialect) -> bool {
    let stored = column.storage.get_natural_type();
    let is_lossless_widening = has_enough_digits(stored.and_then(DataType::get_digits), ty.get_digits())
        && (ty.is_integer() || !stored.is_some_and(DataType::is_integer));
    let rounds_on_assignment = FloatFormat::from_column(column, dialect).is_some_and(|format| format.has_scale);
    !rounds_on_assignment && (is_lossless_widening || is_compatible_storage(ty, &column.storage, dialect))
}

fn check_writable(
    snapshot: &Snapshot,
    key: &[Name],
    get_written_type: impl Fn(&Column) -> Option<DataType>,
    problems: &mut Vec<String>,
) {
    let relation = &snapshot.relation;
    problems.extend(
        snapshot.schema.unwritable_reason.iter().map(|reason| format!("`{relation}` cannot be written: {reason}")),
    );
    for column in &snapshot.schema.columns {
        let (name, charset) = (&column.name, column.collation.as_ref().map(|collation| &*collation.charset));
        problems.extend(match (get_written_type(column), charset) {
            (None, _) if !column.optional && column.storage.get_natural_type().is_none() => {
                Some(format!("`{relation}` requires `{name}`, whose type is not supported: give it a default"))
            }
            (None, _) if !column.optional => {
                Some(format!("`{relation}` requires `{name}`: declare it, or give it a default"))
            }
            (Some(_), _) if !column.is_writable(key.contains(name)) => Some(match column.is_always_identity {
                true => format!(
                    "`{name}` of `{relation}` is GENERATED ALWAYS AS IDENTITY and cannot be updated: make it the \
                     dataset's `key`, leave it out of the dataset, or alter it to GENERATED BY DEFAULT"
                ),
                false => format!("`{relation}` computes `{name}` itself: leave it out of the dataset"),
            }),
            (Some(ty), Some(charset)) if ty.is_text() && !matches!(charset, "utf8mb4" | "UTF8") => Some(format!(
                "`{name}` of `{relation}` is in {charset}, which cannot hold all text: convert it to utf8mb4"
            )),
            _ => None,
        });
    }
}

fn check_target(output: &Output, snapshot: &Snapshot, problems: &mut Vec<String>) {
    let (relation, dataset) = (&snapshot.relation, &output.dataset);
    check_writable(
        snapshot,
        &dataset.key,
        |column| dataset.columns.iter().find(|field| field.name == column.name).map(|field| field.ty),
        problems,
    );
    if !dataset.key.is_empty() && !snapshot.schema.has_key(&dataset.key) {
        let key = format_names(&dataset.key);
        problems.push(format!("`{relation}` has no primary key or unique constraint on exactly {key}, over whole values and all rows: add one"));
    }
    let nullable = dataset.key.iter().filter(|name| {
        output.strategy.can_delete() && snapshot.schema.find_column(name).is_some_and(|column| column.nullable)
    });
    problems.extend(nullable.map(|name| {
        format!("`{}` finds rows by key, and `{name}` of `{relation}` may be NULL: make it NOT NULL", output.strategy)
    }));
}

fn check_quarantine(snapshot: &Snapshot, problems: &mut Vec<String>) {
    let (relation, schema) = (&snapshot.relation, &snapshot.schema);
    let has_column = |(name, ty): &(&str, DataType)| {
        schema.find_column(name).is_some_and(|column| can_write(*ty, column, snapshot.datasource.dialect))
    };
    let is_exact = |name: &&str| {
        schema.find_column(name).is_some_and(|column| column.collation.as_ref().is_none_or(|collation| collation.exact))
    };
    let has_expected_key = matches!(schema.keys.as_slice(), [key] if key.len() == QUARANTINE_KEY.len() && key.iter().all(|name| QUARANTINE_KEY.contains(&&**name)));
    if !has_expected_key || !QUARANTINE_COLUMNS.iter().all(has_column) || !QUARANTINE_KEY.iter().all(is_exact) {
        return problems
            .push(format!("`{relation}` is not a quarantine table: name a new one, and apply with `--create-tables`"));
    }
    check_writable(
        snapshot,
        &[],
        |column| QUARANTINE_COLUMNS.iter().find(|(name, _)| *name == &*column.name).map(|(_, ty)| *ty),
        problems,
    );
}
