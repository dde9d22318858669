//! Converts an expression graph to nested queries. A costly common subexpression is computed once, in an inner query.

use std::collections::BTreeSet;

use rulebound_core::{Error, Reason, Result, names::Name};
use rulebound_sql::{Alias, Constant, Expr, Function, Infix, Join, Op, Select, Source, stage};

use super::graph::{ExpressionGraph, GraphNode, NodeId, Term};

/// Keeps expressions within the depth that the verifier and the engines' parsers accept.
const MAX_DEPTH: usize = 40;
/// The number of nodes that may be duplicated in the text to avoid an inner query.
const MAX_REPEATED_SIZE: usize = 400;

/// The right side of a join, whose keys are its first columns.
#[derive(Clone)]
pub struct JoinInput {
    pub source: Source,
    pub keys: Vec<NodeId>,
}

/// A query without its `FROM` clause.
pub struct Layer {
    items: Vec<(Expr, Name)>,
    joins: Vec<Join>,
}

impl Layer {
    pub fn into_select(self, from: Source) -> Select {
        Select { joins: self.joins, ..Select::new(self.items, from) }
    }
}

pub fn to_fenced_subquery(select: Select) -> Source {
    Source::Query(Box::new(Select { is_optimization_fence: true, ..select }))
}

#[derive(Clone, Copy, Default)]
struct NodeStatistics {
    uses: usize,
    /// Uses outside cold branches.
    hot_uses: usize,
    cost: usize,
    /// The cost of its costliest subexpression that is also used elsewhere.
    shared_cost: usize,
    size: usize,
    depth: usize,
    /// The innermost layer that can compute it.
    level: usize,
    is_materialized: bool,
    has_window: bool,
}

impl NodeStatistics {
    fn get_first_usable_level(self) -> usize {
        self.level + usize::from(self.is_materialized)
    }
}

struct Layout<'a> {
    nodes: &'a [GraphNode],
    statistics: Vec<NodeStatistics>,
    layer_cost: usize,
    join_inputs: &'a [JoinInput],
    /// The nodes that the current layer reads from the next inner one.
    carried_nodes: BTreeSet<NodeId>,
    /// The joins of the current layer.
    joins: Vec<usize>,
}

/// Innermost first.
pub fn build_layers(
    graph: &ExpressionGraph,
    outputs: &[(Term, Name)],
    join_inputs: &[JoinInput],
) -> Result<Vec<Layer>> {
    build_layers_with_cost(graph.lowering.get_layer_cost(), graph, outputs, join_inputs)
}

/// Adds layers only to bound the size of the text, so that the engine can stream rows and filter them early.
pub fn build_flat_layers(graph: &ExpressionGraph, outputs: &[(Term, Name)]) -> Result<Vec<Layer>> {
    build_layers_with_cost(usize::MAX, graph, outputs, &[])
}

fn build_layers_with_cost(
    layer_cost: usize,
    graph: &ExpressionGraph,
    outputs: &[(Term, Name)],
    join_inputs: &[JoinInput],
) -> Result<Vec<Layer>> {
    let nodes = graph.borrow_nodes();
    let statistics = vec![NodeStatistics::default(); nodes.len()];
    let mut layout = Layout {
        nodes: &nodes,
        statistics,
        layer_cost,
        join_inputs,
        carried_nodes: BTreeSet::new(),
        joins: Vec::new(),
    };
    layout.count_uses(outputs);
    layout.choose_materialized_nodes();
    let top_level =
        outputs.iter().map(|(term, _)| layout.get_statistics(term.id).get_first_usable_level()).max().unwrap_or(0);
    let mut items: Vec<_> = outputs.iter().map(|(term, name)| (term.id, name.clone())).collect();
    let mut layers = Vec::new();
    for level in (0..=top_level).rev() {
        layers.push(layout.build_layer(items, level)?);
        items = std::mem::take(&mut layout.carried_nodes).into_iter().map(|id| (id, get_carried_column(id))).collect();
    }
    layers.reverse();
    Ok(layers)
}

/// All the layers as one query.
pub fn nest_layers(layers: impl IntoIterator<Item = Layer>, from: Source) -> Select {
    let mut select: Option<Select> = None;
    for layer in layers {
        select = Some(layer.into_select(select.map_or(from.clone(), to_fenced_subquery)));
    }
    select.unwrap_or(Select::new(Vec::new(), from))
}

fn get_carried_column(id: NodeId) -> Name {
    Name::from_internal(format!("v{id}"))
}

/// In units of about 20 ms for a million rows.
fn get_operator_cost(op: &Op) -> usize {
    use Function::*;
    match op {
        Op::RowNumber { .. } | Op::CountOverPartition => 1_000,
        Op::Call(RegexpLike | RegexpReplace | RegexpSubstr | Sha256 | JsonObject) | Op::Infix(Infix::Matches) => 40,
        Op::Call(Translate | Lower | Upper | Trim | Replace | Round | Mod | Div) | Op::Cast(_) => 4,
        Op::Collate(_) | Op::Postfix(_) | Op::Not | Op::Case | Op::ConvertToUtf8 => 0,
        _ => 1,
    }
}

impl Layout<'_> {
    fn get_statistics(&self, id: NodeId) -> NodeStatistics {
        self.statistics.get(id).copied().unwrap_or_default()
    }

    fn record_use(&mut self, id: NodeId, is_hot: bool) {
        if let Some(statistics) = self.statistics.get_mut(id) {
            statistics.uses += 1;
            statistics.hot_uses += usize::from(is_hot);
        }
    }

    fn count_uses(&mut self, outputs: &[(Term, Name)]) {
        outputs.iter().for_each(|(term, _)| self.record_use(term.id, true));
        for (id, node) in self.nodes.iter().enumerate().rev() {
            let NodeStatistics { uses, hot_uses, .. } = self.get_statistics(id);
            for operand in node.list_operands().iter().filter(|_| uses > 0) {
                self.record_use(*operand, hot_uses > 0 && !matches!(node, GraphNode::Cold(_)));
            }
        }
    }

    fn choose_materialized_nodes(&mut self) {
        for (id, node) in self.nodes.iter().enumerate() {
            let mut node_statistics = self.get_statistics(id);
            if node_statistics.uses == 0 {
                continue;
            }
            let mut is_constant = !matches!(node, GraphNode::Input(_) | GraphNode::Joined { .. });
            for operand in node.list_operands().iter().map(|operand| self.get_statistics(*operand)) {
                node_statistics.level = node_statistics.level.max(operand.get_first_usable_level());
                is_constant &= operand.depth == 0;
                if !operand.is_materialized && !matches!(node, GraphNode::Joined { .. }) {
                    (node_statistics.cost, node_statistics.size) =
                        (node_statistics.cost + operand.cost, node_statistics.size + operand.size);
                    node_statistics.depth = node_statistics.depth.max(operand.depth);
                    node_statistics.has_window |= operand.has_window;
                    let shared = if operand.hot_uses > 1 { operand.cost } else { operand.shared_cost };
                    node_statistics.shared_cost =
                        node_statistics.shared_cost.max(if matches!(node, GraphNode::Cold(_)) { 0 } else { shared });
                }
            }
            node_statistics.size += 1;
            node_statistics.has_window |= matches!(node, GraphNode::Apply(op, _) if op.is_window());
            // The engines compute a small constant once, and it has no depth that matters.
            is_constant &= node_statistics.size < 10 && !matches!(node, GraphNode::Materialized(_));
            node_statistics.depth = if is_constant { 0 } else { node_statistics.depth + 1 };
            node_statistics.cost = match node {
                GraphNode::Apply(op, _) if !is_constant => node_statistics.cost + get_operator_cost(op),
                GraphNode::Materialized(_) => node_statistics.cost,
                _ => 0,
            };
            let is_costly_to_repeat = node_statistics.cost * node_statistics.hot_uses.saturating_sub(1)
                > self.layer_cost
                || (node_statistics.size - 1) * (node_statistics.uses - 1) > MAX_REPEATED_SIZE;
            // Two sorts may put equal rows in different orders, so a window is computed exactly once.
            let is_unrepeatable = node_statistics.has_window && node_statistics.uses > 1;
            node_statistics.is_materialized = matches!(node, GraphNode::Materialized(_))
                || !is_constant && is_costly_to_repeat
                || is_unrepeatable
                || node_statistics.depth > MAX_DEPTH;
            // Materializing a materialized node adds no layer.
            if let GraphNode::Materialized(inner) = node {
                node_statistics.level = self.get_statistics(*inner).level;
            }
            if let Some(statistics) = self.statistics.get_mut(id) {
                *statistics = node_statistics;
            }
        }
    }

    fn build_layer(&mut self, items: Vec<(NodeId, Name)>, level: usize) -> Result<Layer> {
        // A join's alias is its index in the layer, so all joins are found before any expression is built.
        let mut joins = BTreeSet::new();
        items.iter().for_each(|(id, _)| self.find_joins(*id, level, &mut joins));
        self.joins = joins.iter().copied().collect();
        let items = items.into_iter().map(|(id, name)| Ok((self.build_expression(id, level)?, name)));
        let mut items: Vec<_> = items.collect::<Result<_>>()?;
        if items.is_empty() {
            items.push((Expr::Constant(Constant::Bool(true)), Name::from_internal("present")));
        }
        let joins = joins.into_iter().enumerate().map(|(alias_index, join)| self.build_join(alias_index, join, level));
        Ok(Layer { items, joins: joins.collect::<Result<_>>()? })
    }

    /// Whether the layer at `level` reads the node from the next inner layer.
    fn is_carried(&self, id: NodeId, level: usize) -> bool {
        let statistics = self.get_statistics(id);
        // Where the inner query exists anyway, using it is free. It should not compute a shared part twice.
        let is_reused = statistics.hot_uses > 1 || statistics.hot_uses == 1 && statistics.size > 100;
        let is_worth_carrying = is_reused && statistics.cost >= 4 && 2 * statistics.shared_cost < statistics.cost;
        let is_column = matches!(self.nodes.get(id), Some(GraphNode::Input(_) | GraphNode::Joined { .. }));
        statistics.level < level
            && (statistics.is_materialized || is_column || is_worth_carrying && !statistics.has_window)
    }

    fn find_joins(&self, id: NodeId, level: usize, joins: &mut BTreeSet<usize>) {
        let Some(node) = self.nodes.get(id).filter(|_| !self.join_inputs.is_empty() && !self.is_carried(id, level))
        else {
            return;
        };
        if !matches!(node, GraphNode::Joined { join, .. } if !joins.insert(*join)) {
            node.list_operands().iter().for_each(|operand| self.find_joins(*operand, level, joins));
        }
    }

    fn build_expression(&mut self, id: NodeId, level: usize) -> Result<Expr> {
        Ok(match self.nodes.get(id).ok_or_else(|| build_missing_error("node", id))? {
            // The same column under two names would be stored and sorted twice.
            GraphNode::Materialized(inner) if self.is_carried(*inner, level) => self.build_expression(*inner, level)?,
            _ if self.is_carried(id, level) => {
                self.carried_nodes.insert(id);
                Expr::Column(Alias::From, get_carried_column(id))
            }
            GraphNode::Input(name) => Expr::Column(Alias::From, name.clone()),
            GraphNode::Joined { join, column, .. } => {
                Expr::Column(Alias::Join(self.joins.partition_point(|other| other < join)), column.clone())
            }
            GraphNode::Constant(constant) => Expr::Constant(constant.clone()),
            GraphNode::Apply(op, operands) => Expr::Apply(op.clone(), self.build_expressions(operands, level)?),
            GraphNode::Cold(inner) | GraphNode::Materialized(inner) => self.build_expression(*inner, level)?,
        })
    }

    fn build_expressions(&mut self, ids: &[NodeId], level: usize) -> Result<Vec<Expr>> {
        ids.iter().map(|id| self.build_expression(*id, level)).collect()
    }

    fn build_join(&mut self, alias_index: usize, join: usize, level: usize) -> Result<Join> {
        let input = self.join_inputs.get(join).ok_or_else(|| build_missing_error("join", join))?;
        Ok(Join::from_keys(input.source.clone(), alias_index, self.build_expressions(&input.keys, level)?))
    }
}

fn build_missing_error(kind: &str, index: usize) -> Error {
    Reason::Internal.with_message(format!("the expression graph has no {kind} {index}"))
}

/// Names the terms as the value columns of a stage.
pub fn name_value_columns<'g>(terms: impl IntoIterator<Item = Term<'g>>) -> Vec<(Term<'g>, Name)> {
    terms.into_iter().enumerate().map(|(index, term)| (term, stage::get_value_column(index))).collect()
}
