//! The statements that find the changed rows in the source of an incremental rule.

use rulebound_core::{Dialect, Reason, Result, ensure, names::Name, types::DataType};
use rulebound_plan::{
    InputIndex, Param, Sql,
    documents::{Dataset, Field, Incremental, Snapshot, to_canonical_json},
};

use super::{
    ImportProgram, ListedStatement, Purpose, Statement, build_cast, build_group_predicate, build_row_count,
    statement::StatementBuilder,
};
use crate::{
    Select, SqlType,
    printer::Filter,
    stage,
    syntax::{get_syntax, join_sql},
};

/// Checksums are compared modulo this number, below which JSON represents every integer exactly.
pub const CHECKSUM_MODULUS: i64 = 1 << 52;

/// Unless stated otherwise, these statements run in one snapshot of the source, in its separate session.
pub struct IncrementalProgram {
    source_dialect: Dialect,
    /// For `incremental: changes`. Before the export, selects the oldest running transaction and the identity of the
    /// source's storage.
    pub read_source_state: Option<Statement>,
    pub export_all: Statement,
    /// Exports the rows that changed since [`Param::Since`].
    pub export_changed: Statement,
    /// Exports all other rows.
    pub export_unchanged: Statement,
    /// Selects the checksum and the row count of the whole source.
    pub checksum_source: Statement,
    /// Selects each group with its checksum, ordered by group.
    pub checksum_groups: Statement,
}

impl IncrementalProgram {
    /// Each export selects `exported_columns` from `query`, as `s`.
    pub(super) fn build(
        incremental: &Incremental,
        (source, dataset): (&Snapshot, &Dataset),
        query: &Select,
        exported_columns: &str,
    ) -> Result<Self> {
        let source_dialect = source.datasource.dialect;
        let cast_to_text = |number: &str| build_cast(source_dialect, number, DataType::Text);
        let (read_source_state, [prefix, suffix]) = match incremental {
            Incremental::Changes => build_transaction_id_queries(source, dataset)?,
            Incremental::Cursor { column, .. } => (None, build_cursor_predicate(source, column)),
        };
        let export_prefix = format!("SELECT {exported_columns} FROM (\n");
        let export_all = Statement::new(Purpose::Export(stage::INCREMENTAL_SOURCE), query.to_sql(source_dialect));
        let build_filtered_export = |purpose, prefix, suffix| {
            let sql = query.to_filtered_sql(source_dialect, Some(Filter { prefix, param: Param::Since, suffix }));
            Statement::new(purpose, sql).enclose(&export_prefix, "\n) AS s")
        };
        let project_columns = |names: &[Name]| -> Result<Sql> {
            let mut query = query.clone();
            query.projection.retain(|(_, name)| names.contains(name));
            ensure!(
                query.projection.len() == names.len(),
                SqlRefused,
                "the plan does not assign its source rows to groups"
            );
            Ok(query.to_sql(source_dialect))
        };
        let (group, checksum) =
            (cast_to_text("s.source_group"), cast_to_text(&build_checksum_aggregate(source_dialect)));
        let checksum_source =
            Statement::new(Purpose::ChecksumSource, project_columns(&[stage::get_key_hash_column()])?)
                .enclose(&format!("SELECT {checksum}, {} FROM (\n", build_row_count(source_dialect)), "\n) AS s");
        let group_columns = [stage::get_source_group_column(), stage::get_key_hash_column()];
        let checksum_groups = Statement::new(Purpose::ChecksumGroups, project_columns(&group_columns)?).enclose(
            &format!("SELECT {group}, {checksum} FROM (\n"),
            "\n) AS s GROUP BY s.source_group ORDER BY s.source_group",
        );
        Ok(Self {
            source_dialect,
            read_source_state,
            export_unchanged: build_filtered_export(
                Purpose::ExportUnchanged,
                format!("NOT ({prefix}"),
                format!("{suffix})"),
            ),
            export_changed: build_filtered_export(Purpose::ExportChanged, prefix, suffix),
            checksum_source,
            checksum_groups,
            export_all: export_all.enclose(&export_prefix, "\n) AS s"),
        })
    }

    /// Exports the unchanged rows of `groups`, which is not empty.
    pub fn build_export_unchanged_groups(&self, groups: &[i64]) -> Statement {
        let predicate = build_group_predicate(self.source_dialect, "s.source_group", groups);
        self.export_unchanged.clone().enclose("", &format!(" WHERE {predicate}"))
    }

    pub(super) fn list_source_statements(&self) -> Vec<ListedStatement> {
        let reads = [&self.export_changed, &self.export_unchanged, &self.checksum_source, &self.checksum_groups];
        let statements = [&self.export_all].into_iter().chain(&self.read_source_state).chain(reads);
        statements.map(|statement| ListedStatement::in_input_session(statement, InputIndex::SOURCE)).collect()
    }
}

/// Imports the source of an incremental rule into its first stage.
pub struct IncrementalImport {
    pub program: IncrementalProgram,
    /// Imports the whole source.
    pub import: ImportProgram,
    /// With a cursor, selects its highest value in the stage.
    pub find_highest_cursor: Option<Statement>,
}

impl IncrementalImport {
    /// `dialect` is that of the target, and `query` is the export of `import`.
    pub(super) fn build(
        dialect: Dialect,
        incremental: &Incremental,
        (source, dataset): (&Snapshot, &Dataset),
        import: ImportProgram,
        query: &Select,
    ) -> Result<Self> {
        let source_dialect = source.datasource.dialect;
        let exported_columns = import.columns.iter().map(|column| {
            let value = format!("s.{}", source_dialect.quote_identifier(&column.name));
            let is_number = [stage::get_source_group_column(), stage::get_key_hash_column()].contains(&column.name);
            if is_number { build_cast(source_dialect, &value, DataType::Text) } else { value }
        });
        let program =
            IncrementalProgram::build(incremental, (source, dataset), query, &join_sql(exported_columns, ", "))?;
        let find_highest_cursor = match incremental {
            Incremental::Changes => None,
            Incremental::Cursor { column, .. } => Some(build_find_high_watermark(dialect, dataset, column)?),
        };
        Ok(Self {
            import: ImportProgram { export: program.export_all.clone(), ..import },
            program,
            find_highest_cursor,
        })
    }

    pub(super) fn list_statements(&self) -> Vec<ListedStatement> {
        let statements = [&self.import.create_table].into_iter().chain(&self.find_highest_cursor);
        statements.map(ListedStatement::in_run_session).chain(self.program.list_source_statements()).collect()
    }
}

/// An aggregate of `s.key_hash`. It is a sum, so the checksums of disjoint subsets add up to that of their union.
pub fn build_checksum_aggregate(dialect: Dialect) -> String {
    build_cast(dialect, &format!("mod(coalesce(sum(s.key_hash), 0), {CHECKSUM_MODULUS})"), DataType::Bigint)
}

/// Also returns the predicate for changed rows, before and after the placeholder of the watermark.
fn build_transaction_id_queries(source: &Snapshot, dataset: &Dataset) -> Result<(Option<Statement>, [String; 2])> {
    let dialect = source.datasource.dialect;
    let sql = get_syntax(dialect).get_transaction_id_sql().ok_or_else(|| {
        Reason::SqlRefused
            .with_message(format!("`incremental: changes` needs transaction ids, which {dialect} does not expose"))
    })?;
    let columns: Vec<&Name> = dataset.columns.iter().map(|field| &field.name).collect();
    let params =
        vec![Param::Value(dialect.quote_relation(&source.relation)), Param::Value(to_canonical_json(&columns)?)];
    let read_state = Statement::new(Purpose::ReadSourceState, Sql { text: sql.read_source_state, params });
    Ok((Some(read_state), sql.changed_predicate.map(String::from)))
}

/// A row without a cursor value always counts as changed. The subquery casts the watermark only once.
fn build_cursor_predicate(source: &Snapshot, column: &Field) -> [String; 2] {
    let dialect = source.datasource.dialect;
    let cursor = format!("s.{}", dialect.quote_identifier(&column.name));
    let ty = match column.ty {
        // Outside UTC the cursor is that of a `UtcView`, and in UTC both types compare alike.
        DataType::Timestamptz if source.schema.view.is_some() => DataType::Timestamp,
        ty if ty.is_integer() => DataType::Bigint,
        ty => ty,
    };
    [
        format!("{} OR {cursor} >= (SELECT CAST(", get_syntax(dialect).build_is_null(&cursor)),
        format!(" AS {}))", SqlType::Of(ty).get_name(dialect)),
    ]
}

fn build_find_high_watermark(dialect: Dialect, dataset: &Dataset, column: &Field) -> Result<Statement> {
    let column_index = dataset.find_column_index(&column.name).ok_or_else(|| {
        Reason::AttestationMismatch
            .with_message(format!("the cursor `{}` is not a column of `{}`", column.name, dataset.name))
    })?;
    let (mut builder, cursor) =
        (StatementBuilder::new(dialect), format!("s.{}", stage::get_value_column(column_index)));
    let (watermark, predicate) = if column.ty.is_integer() {
        (format!("max({cursor})"), "TRUE".into())
    } else {
        // One row dated in the future would otherwise hide every change until then.
        let now = build_cast(dialect, &builder.bind_text(Param::Now), DataType::Timestamp);
        (build_cast(dialect, &format!("max({cursor})"), DataType::Timestamp), format!("{cursor} <= (SELECT {now})"))
    };
    let (watermark, table) =
        (build_cast(dialect, &watermark, DataType::Text), stage::get_table_name(stage::INCREMENTAL_SOURCE));
    let text = format!("SELECT {watermark} FROM {table} AS s WHERE {predicate}");
    Ok(builder.finish(Purpose::FindHighWatermark, text))
}
