//! SQL expressions as a hash-consed DAG, so that common subexpressions are found and computed once.
//!
//! Every node must be safe to evaluate on any row, as [`super::layers`] may hoist it out of an enclosing `CASE`.

use std::{cell::RefCell, collections::HashMap};

use rulebound_core::{Dialect, names::Name, types::DataType};
use rulebound_plan::Param;
use rulebound_sql::{Constant, Function, Infix, Op, Postfix, SqlType, is_safe_literal};

use super::dialect::{self, DialectLowering};

/// An operand always has a lower id than the nodes that use it.
pub type NodeId = usize;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum GraphNode {
    /// A column of the relation or stage that is being read.
    Input(Name),
    /// A column of a join, which depends on the join's `keys`.
    Joined {
        join: usize,
        column: Name,
        keys: Vec<NodeId>,
    },
    Constant(Constant),
    Apply(Op, Vec<NodeId>),
    /// Evaluated on few rows, so it is not worth hoisting.
    Cold(NodeId),
    /// Must be computed in an inner query.
    Materialized(NodeId),
}

impl GraphNode {
    pub fn list_operands(&self) -> &[NodeId] {
        match self {
            Self::Apply(_, operands) | Self::Joined { keys: operands, .. } => operands,
            Self::Cold(inner) | Self::Materialized(inner) => std::slice::from_ref(inner),
            Self::Input(_) | Self::Constant(_) => &[],
        }
    }
}

pub struct ExpressionGraph {
    pub dialect: Dialect,
    pub lowering: Box<dyn DialectLowering>,
    nodes: RefCell<Vec<GraphNode>>,
    ids: RefCell<HashMap<GraphNode, NodeId>>,
}

/// An expression in a [`Graph`].
#[derive(Clone, Copy)]
pub struct Term<'g> {
    pub graph: &'g ExpressionGraph,
    pub id: NodeId,
}

impl ExpressionGraph {
    pub fn new(datasource: &rulebound_plan::documents::DatasourceProfile) -> Self {
        let lowering = dialect::create_dialect_lowering(datasource);
        Self { dialect: datasource.dialect, lowering, nodes: RefCell::default(), ids: RefCell::default() }
    }

    pub fn borrow_nodes(&self) -> std::cell::Ref<'_, Vec<GraphNode>> {
        self.nodes.borrow()
    }

    pub fn intern(&self, node: GraphNode) -> Term<'_> {
        let id = *self.ids.borrow_mut().entry(node).or_insert_with_key(|node| {
            let mut nodes = self.nodes.borrow_mut();
            nodes.push(node.clone());
            nodes.len() - 1
        });
        Term { graph: self, id }
    }

    pub fn input(&self, name: &Name) -> Term<'_> {
        self.intern(GraphNode::Input(name.clone()))
    }

    pub fn apply<'g>(&'g self, op: Op, operands: impl IntoIterator<Item = Term<'g>>) -> Term<'g> {
        self.intern(GraphNode::Apply(op, operands.into_iter().map(|operand| operand.id).collect()))
    }

    pub fn param(&self, param: Param) -> Term<'_> {
        self.intern(GraphNode::Constant(Constant::Param(param)))
    }

    pub fn boolean(&self, value: bool) -> Term<'_> {
        self.intern(GraphNode::Constant(Constant::Bool(value)))
    }

    pub fn null(&self, ty: DataType) -> Term<'_> {
        self.lowering.convert(self.intern(GraphNode::Constant(Constant::Null)), ty)
    }

    /// A numeric literal. Never a value from a rule.
    pub fn number(&self, number: impl ToString) -> Term<'_> {
        let text = number.to_string();
        match text.strip_prefix('-') {
            Some(digits) => self.number(digits).negated(),
            None => self.intern(GraphNode::Constant(Constant::Number(text))),
        }
    }

    /// A string literal, as a function argument. Never a value from a rule.
    pub fn literal(&self, text: &str) -> Term<'_> {
        if is_safe_literal(text, self.dialect) {
            self.intern(GraphNode::Constant(Constant::Literal(text.into())))
        } else {
            self.text(text)
        }
    }

    /// A bound parameter for a value from a rule, in canonical form.
    pub fn typed_constant(&self, value: Option<&str>, ty: DataType) -> Term<'_> {
        match value {
            None => self.null(ty),
            Some(text) if ty == DataType::Boolean => self.boolean(text == "true"),
            Some(text) => self.lowering.build_constant(self, text, ty),
        }
    }

    pub fn text(&self, text: &str) -> Term<'_> {
        self.typed_constant(Some(text), DataType::Text)
    }

    /// Long chains are bracketed in groups, as the engines' parsers recurse along them.
    pub fn chain_infix<'g>(&'g self, infix: Infix, terms: impl IntoIterator<Item = Term<'g>>) -> Term<'g> {
        let terms: Vec<_> = terms.into_iter().collect();
        match terms.as_slice() {
            [] => self.boolean(infix == Infix::And),
            [single_term] => *single_term,
            short_chain if short_chain.len() <= 8 => self.apply(Op::Infix(infix), terms),
            long_chain => self.chain_infix(
                infix,
                long_chain.chunks(8).map(|chunk| self.chain_infix(infix, chunk.to_vec())).collect::<Vec<_>>(),
            ),
        }
    }

    pub fn conjunction<'g>(&'g self, terms: impl IntoIterator<Item = Term<'g>>) -> Term<'g> {
        self.chain_infix(Infix::And, terms)
    }

    pub fn disjunction<'g>(&'g self, terms: impl IntoIterator<Item = Term<'g>>) -> Term<'g> {
        self.chain_infix(Infix::Or, terms)
    }

    pub fn case<'g>(
        &'g self,
        branches: impl IntoIterator<Item = (Term<'g>, Term<'g>)>,
        otherwise: Option<Term<'g>>,
    ) -> Term<'g> {
        let operands: Vec<_> = branches.into_iter().flat_map(<[Term; 2]>::from).chain(otherwise).collect();
        match operands.as_slice() {
            [single_term] => *single_term,
            _ => self.apply(Op::Case, operands),
        }
    }

    pub fn concat<'g>(&'g self, parts: impl IntoIterator<Item = Term<'g>>) -> Term<'g> {
        self.lowering.concat(self, parts.into_iter().collect())
    }
}

macro_rules! infix {
    ($($method:ident $infix:ident,)*) => {$(
        pub fn $method(self, other: impl Operand<'g>) -> Self {
            self.infix(Infix::$infix, other)
        }
    )*};
}

macro_rules! postfix {
    ($($method:ident $postfix:ident,)*) => {$(
        pub fn $method(self) -> Self {
            self.graph.apply(Op::Postfix(Postfix::$postfix), [self])
        }
    )*};
}

impl<'g> Term<'g> {
    infix! {
        and And, or Or, eq Equal, not_eq NotEqual, lt Less, lt_eq LessOrEqual, gt Greater,
        gt_eq GreaterOrEqual, plus Add, minus Subtract, times Multiply,
    }
    postfix! { is_null IsNull, is_not_null IsNotNull, is_true IsTrue, is_not_true IsNotTrue, is_not_false IsNotFalse, }

    pub fn get_dialect(self) -> &'g dyn DialectLowering {
        &*self.graph.lowering
    }

    pub fn infix(self, infix: Infix, other: impl Operand<'g>) -> Self {
        self.graph.apply(Op::Infix(infix), [self, other.term(self.graph)])
    }

    pub fn unary(self, op: Op) -> Self {
        self.graph.apply(op, [self])
    }

    pub fn logical_not(self) -> Self {
        self.unary(Op::Not)
    }

    pub fn negated(self) -> Self {
        self.unary(Op::Negate)
    }

    pub fn between(self, low: impl Operand<'g>, high: impl Operand<'g>) -> Self {
        self.gt_eq(low).and(self.lt_eq(high))
    }

    pub fn in_list(self, values: impl IntoIterator<Item = impl Operand<'g>>) -> Self {
        self.graph.apply(Op::In, std::iter::once(self).chain(values.into_iter().map(|value| value.term(self.graph))))
    }

    /// Calls a function with this as its first argument.
    pub fn call(self, function: Function, others: impl Arguments<'g>) -> Self {
        self.graph.apply(Op::Call(function), std::iter::once(self).chain(others.terms(self.graph)))
    }

    pub fn char_length(self) -> Self {
        self.call(Function::CharLength, ())
    }

    pub fn coalesce(self, other: impl Operand<'g>) -> Self {
        self.call(Function::Coalesce, (other,))
    }

    pub fn null_unless(self, condition: Self) -> Self {
        self.graph.case([(condition, self)], None)
    }

    pub fn if_else(self, then: impl Operand<'g>, otherwise: impl Operand<'g>) -> Self {
        self.graph.case([(self, then.term(self.graph))], Some(otherwise.term(self.graph)))
    }

    /// A plain `CAST`, for a value that is known to fit.
    pub fn cast(self, ty: DataType) -> Self {
        self.unary(Op::Cast(SqlType::Of(ty)))
    }

    /// A cast to the representation that `ty` has between steps.
    pub fn convert(self, ty: DataType) -> Self {
        self.get_dialect().convert(self, ty)
    }

    pub fn matches(self, pattern: &str) -> Self {
        self.get_dialect().matches(self, pattern)
    }

    pub fn matches_fully(self, pattern: &str) -> Self {
        self.matches(&format!("^(?:{pattern}){}", crate::regex::get_end_anchor(self.graph.dialect)))
    }

    pub fn mark_cold(self) -> Self {
        self.graph.intern(GraphNode::Cold(self.id))
    }

    pub fn materialize(self) -> Self {
        let is_column =
            matches!(self.graph.borrow_nodes().get(self.id), Some(GraphNode::Input(_) | GraphNode::Materialized(_)));
        if is_column { self } else { self.graph.intern(GraphNode::Materialized(self.id)) }
    }
}

/// A term, or a literal of the compiler.
pub trait Operand<'g> {
    fn term(self, graph: &'g ExpressionGraph) -> Term<'g>;
}

impl<'g> Operand<'g> for Term<'g> {
    fn term(self, _: &'g ExpressionGraph) -> Term<'g> {
        self
    }
}

impl<'g> Operand<'g> for i64 {
    fn term(self, graph: &'g ExpressionGraph) -> Term<'g> {
        graph.number(self)
    }
}

impl<'g> Operand<'g> for &str {
    fn term(self, graph: &'g ExpressionGraph) -> Term<'g> {
        graph.literal(self)
    }
}

/// A tuple of operands.
pub trait Arguments<'g> {
    fn terms(self, graph: &'g ExpressionGraph) -> Vec<Term<'g>>;
}

macro_rules! arguments {
    ($(($($type:ident $index:tt),*))*) => {$(
        impl<'g, $($type: Operand<'g>),*> Arguments<'g> for ($($type,)*) {
            fn terms(self, _graph: &'g ExpressionGraph) -> Vec<Term<'g>> {
                vec![$(self.$index.term(_graph)),*]
            }
        }
    )*};
}

arguments! { () (A 0) (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3, E 4) }
