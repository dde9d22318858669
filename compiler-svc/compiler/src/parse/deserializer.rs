//! A serde deserializer over the YAML tree. It records each error with its span, and continues.

use std::{cell::RefCell, fmt};

use rulebound_core::names::find_closest_name;
use serde::de::{self, DeserializeOwned, DeserializeSeed, IntoDeserializer, Visitor};

use super::{
    fields::{EXPRESSION_TYPE_NAME, SPANNED_TYPE_NAME},
    yaml::{Node, Style, Value},
};
use crate::diagnostics::{Problem, Problems, bail_problem};

pub fn deserialize_node<T: DeserializeOwned>(node: &Node, problems: &mut Problems) -> Option<T> {
    NodeDeserializer { node, problems: &RefCell::new(problems) }.deserialize_seed(std::marker::PhantomData).ok()
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Problem {}

impl de::Error for Problem {
    fn custom<T: fmt::Display>(message: T) -> Self {
        message.to_string().into()
    }

    fn unknown_field(field: &str, expected: &'static [&'static str]) -> Self {
        Self::unknown_name("key", field, expected.iter().copied())
    }

    fn unknown_variant(variant: &str, expected: &'static [&'static str]) -> Self {
        Self::unknown_name("option", variant, expected.iter().copied())
    }

    fn missing_field(field: &'static str) -> Self {
        Self::new(format!("the key `{field}` is missing")).with_help(format!("add `{field}:`"))
    }

    fn duplicate_field(field: &'static str) -> Self {
        Self::new(format!("`{field}` is given twice")).with_help("remove one")
    }
}

#[derive(Clone, Copy)]
struct NodeDeserializer<'a, 'p> {
    node: &'a Node,
    problems: &'a RefCell<&'p mut Problems>,
}

impl<'a> NodeDeserializer<'a, '_> {
    fn with_node(self, node: &'a Node) -> Self {
        Self { node, ..self }
    }

    fn report_problem(self, problem: Problem) -> Problem {
        self.problems.borrow_mut().add(problem.with_span(self.node.span));
        Problem::already_reported()
    }

    fn deserialize_seed<'de, S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Problem> {
        seed.deserialize(self).map_err(|problem| self.report_problem(problem))
    }

    fn expect_scalar(self) -> Result<&'a str, Problem> {
        if self.node.as_plain_scalar() == Some("") {
            bail_problem!(
                "a value is missing",
                "write `\"\"` for empty text, and put quotes around text that starts with `#`"
            );
        }
        let help = "put it in quotes if it is text that contains brackets or `: `";
        self.node.as_scalar().ok_or_else(|| Problem::new("expected one value, not a list or map").with_help(help))
    }

    fn expect_map(self) -> Result<&'a [(Node, Node)], Problem> {
        match &*self.node.value {
            Value::Map(entries) => Ok(entries),
            Value::Scalar(..) | Value::List(_) => bail_problem!("expected a map", "write `key: value` entries here"),
        }
    }
}

macro_rules! deserialize_from_str {
    ($($method:ident $visit:ident $expected:literal,)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
            let text = self.expect_scalar()?;
            let invalid = |_| Problem::new(format!("`{text}` is not valid here")).with_help($expected);
            visitor.$visit(text.to_lowercase().parse().map_err(invalid)?)
        }
    )*};
}

impl<'de> de::Deserializer<'de> for NodeDeserializer<'_, '_> {
    type Error = Problem;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        match &*self.node.value {
            Value::Scalar(..) if matches!(self.node.as_plain_scalar(), Some("null" | "Null" | "NULL" | "~")) => {
                visitor.visit_unit()
            }
            Value::Scalar(..) => visitor.visit_str(self.expect_scalar()?),
            Value::List(_) => self.deserialize_seq(visitor),
            Value::Map(_) => self.deserialize_map(visitor),
        }
    }

    deserialize_from_str! {
        deserialize_bool visit_bool "write `true` or `false`",
        deserialize_u32 visit_u32 "write a non-negative integer",
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        visitor.visit_str(self.expect_scalar()?)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        self.deserialize_str(visitor)
    }

    fn deserialize_identifier<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        self.deserialize_str(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        visitor.visit_some(self)
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        visitor.visit_unit()
    }

    /// A scalar is accepted as a list of one item.
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        let items = match &*self.node.value {
            Value::List(items) => items.as_slice(),
            Value::Scalar(text, Style::Plain) if !text.contains(',') => std::slice::from_ref(self.node),
            Value::Scalar(_, style) if *style != Style::Plain => std::slice::from_ref(self.node),
            Value::Scalar(..) | Value::Map(_) => {
                bail_problem!("expected a list", "write `[a, b]`, or start each item with `- `")
            }
        };
        visitor.visit_seq(ListAccess { deserializer: self, items: items.iter() })
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        visitor.visit_map(FieldAccess {
            deserializer: self,
            entries: self.expect_map()?.iter(),
            field_names: None,
            value: self.node,
        })
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        field_names: &'static [&str],
        visitor: V,
    ) -> Result<V::Value, Problem> {
        visitor.visit_map(FieldAccess {
            deserializer: self,
            entries: self.expect_map()?.iter(),
            field_names: Some(field_names),
            value: self.node,
        })
    }

    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value, Problem> {
        visitor.visit_enum(self.expect_scalar()?.to_lowercase().into_deserializer())
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, name: &str, visitor: V) -> Result<V::Value, Problem> {
        if let (EXPRESSION_TYPE_NAME, Value::Scalar(text, Style::SingleQuoted)) = (name, &*self.node.value)
            && text.chars().all(|c| c.is_alphanumeric() || "_.-".contains(c))
        {
            bail_problem!(
                "YAML removes the quotes around '{text}'",
                "write \"'{text}'\" for the text, or {text} with no quotes"
            );
        }
        if name != SPANNED_TYPE_NAME {
            return visitor.visit_newtype_struct(self).map_err(|problem| self.report_problem(problem));
        }
        visitor.visit_seq(SpannedAccess {
            deserializer: self,
            bounds: [self.node.span.start, self.node.span.end].into_iter(),
        })
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i32 i64 u8 u16 u64 f32 f64 char bytes byte_buf unit unit_struct tuple tuple_struct
    }
}

struct ListAccess<'a, 'p> {
    deserializer: NodeDeserializer<'a, 'p>,
    items: std::slice::Iter<'a, Node>,
}

impl<'de> de::SeqAccess<'de> for ListAccess<'_, '_> {
    type Error = Problem;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Problem> {
        self.items.next().map(|item| self.deserializer.with_node(item).deserialize_seed(seed)).transpose()
    }
}

struct SpannedAccess<'a, 'p> {
    deserializer: NodeDeserializer<'a, 'p>,
    bounds: std::array::IntoIter<usize, 2>,
}

impl<'de> de::SeqAccess<'de> for SpannedAccess<'_, '_> {
    type Error = Problem;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Problem> {
        match self.bounds.next() {
            Some(bound) => seed.deserialize(bound.into_deserializer()).map(Some),
            None => self.deserializer.deserialize_seed(seed).map(Some),
        }
    }
}

struct FieldAccess<'a, 'p> {
    deserializer: NodeDeserializer<'a, 'p>,
    entries: std::slice::Iter<'a, (Node, Node)>,
    field_names: Option<&'static [&'static str]>,
    value: &'a Node,
}

impl<'de> de::MapAccess<'de> for FieldAccess<'_, '_> {
    type Error = Problem;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Problem> {
        for (key, value) in self.entries.by_ref() {
            self.value = value;
            let key_text = key.as_scalar().unwrap_or_default();
            let Some(field_names) = self.field_names.filter(|field_names| !field_names.contains(&key_text)) else {
                return self.deserializer.with_node(key).deserialize_seed(seed).map(Some);
            };
            self.deserializer.with_node(key).report_problem(de::Error::unknown_field(key_text, field_names));
            // Continuing with the suggested key also reports the errors in its value.
            let is_absent = |suggestion: &&str| {
                self.deserializer
                    .expect_map()
                    .is_ok_and(|entries| entries.iter().all(|(key, _)| key.as_scalar() != Some(suggestion)))
            };
            if let Some(suggestion) = find_closest_name(key_text, field_names.iter().copied()).filter(is_absent) {
                return seed.deserialize(suggestion.into_deserializer()).map(Some);
            }
        }
        Ok(None)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Problem> {
        self.deserializer.with_node(self.value).deserialize_seed(seed)
    }
}
