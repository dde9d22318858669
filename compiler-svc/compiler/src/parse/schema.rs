//! JSON Schemas of the files, for editors. Like the deserializer, they accept any scalar as text or as a list of one.

use rulebound_core::{
    names::{Label, Name},
    types::DataType,
};
use rulebound_plan::{
    documents::{Strategy, Threshold},
    logical::{Case, OnFailure},
};
use serde_json::{Map, Value, json};

use super::{
    ExpressionText, Literal, OrderedMap, Recovered, Spanned,
    fields::Shorthand,
    syntax,
    syntax::{BackendChoice, CheckOutcome, ColumnType, MaskMethod},
};

pub struct FileSchemas {
    pub flow: String,
    pub deployment: String,
}

pub fn build_file_schemas() -> FileSchemas {
    fn build_schema<T: JsonSchema>(title: &str) -> String {
        let mut schema = SchemaDefinitions::default();
        let root = T::describe(&mut schema);
        let version = "http://json-schema.org/draft-07/schema#";
        format!("{:#}\n", json!({"$schema": version, "title": title, "allOf": [root], "definitions": schema.0}))
    }
    FileSchemas {
        flow: build_schema::<syntax::Flow>("Rulebound flow"),
        deployment: build_schema::<syntax::Deployment>("Rulebound deployment"),
    }
}

pub trait JsonSchema {
    fn describe(schema: &mut SchemaDefinitions) -> Value;
}

/// The object definitions generated so far.
#[derive(Default)]
pub struct SchemaDefinitions(Map<String, Value>);

pub struct Property {
    names: Vec<&'static str>,
    description: &'static str,
    is_required: bool,
    describe: fn(&mut SchemaDefinitions) -> Value,
}

impl Property {
    pub fn new<T: JsonSchema>(name: &'static str, description: &'static str, is_required: bool) -> Self {
        Self { names: vec![name], description: description.trim(), is_required, describe: T::describe }
    }

    pub fn rename(self, name: &'static str) -> Self {
        Self { names: vec![name], ..self }
    }

    pub fn alias(mut self, name: &'static str) -> Self {
        self.names.push(name);
        self
    }
}

impl SchemaDefinitions {
    pub fn define_object(&mut self, name: &str, keys: &[Property]) -> Value {
        if !self.0.contains_key(name) {
            // The placeholder ends the recursion: a lookup's steps can contain lookups.
            self.0.insert(name.into(), Value::Null);
            let (mut properties, mut required) = (Map::new(), vec![json!({"type": "object"})]);
            for key in keys {
                let value = match ((key.describe)(self), key.description) {
                    (value, "") => value,
                    (value, description) => json!({"description": description, "allOf": [value]}),
                };
                properties.extend(key.names.iter().map(|name| (name.to_string(), value.clone())));
                let spellings: Vec<_> = key.names.iter().map(|name| json!({"required": [name]})).collect();
                required.extend(key.is_required.then(|| json!({"oneOf": spellings})));
            }
            let object = json!({"properties": properties, "additionalProperties": false, "allOf": required});
            self.0.insert(name.into(), object);
        }
        json!({"$ref": format!("#/definitions/{name}")})
    }
}

fn build_scalar_schema() -> Value {
    json!({"type": ["string", "number", "boolean"]})
}

/// Keywords are case-insensitive: `pattern` validates them, and `enum` is for completion.
fn build_keyword_schema(keywords: impl Iterator<Item = String> + Clone) -> Value {
    let to_case_insensitive_pattern = |keyword: String| -> String {
        keyword
            .chars()
            .map(|c| if c.is_alphabetic() { format!("[{c}{}]", c.to_ascii_uppercase()) } else { c.into() })
            .collect()
    };
    let pattern = format!("^({})$", keywords.clone().map(to_case_insensitive_pattern).collect::<Vec<_>>().join("|"));
    json!({"type": "string", "anyOf": [{"enum": keywords.collect::<Vec<_>>()}, {"pattern": pattern}]})
}

/// Each line gives an impl's parameters, its type, and its schema.
macro_rules! impl_json_schema {
    ($([$($parameter:tt)*] $type:ty, |$schema:pat_param| $value:expr;)*) => {$(
        impl<$($parameter)*> JsonSchema for $type {
            fn describe($schema: &mut SchemaDefinitions) -> Value {
                $value
            }
        }
    )*};
}

impl_json_schema! {
    [] String, |_| build_scalar_schema();
    [] Label, |_| build_scalar_schema();
    [] Name, |_| build_scalar_schema();
    [] Threshold, |_| build_scalar_schema();
    [] ExpressionText, |_| json!({"type": ["string", "number", "boolean", "null"]});
    [] Literal, |schema| ExpressionText::describe(schema);
    [] bool, |_| json!({"type": "boolean"});
    [] u32, |_| json!({"type": "integer", "minimum": 0});
    [] DataType, |_| json!({"type": "string", "examples": DataType::list_examples().collect::<Vec<_>>()});
    [] ColumnType, |schema| DataType::describe(schema);
    [] Strategy, |_| build_keyword_schema(Strategy::ALL.iter().map(ToString::to_string));
    [] OnFailure, |_| build_keyword_schema(OnFailure::ALL.iter().map(ToString::to_string));
    [] Case, |_| build_keyword_schema(Case::ALL.iter().map(ToString::to_string));
    [] MaskMethod, |_| build_keyword_schema(MaskMethod::ALL.iter().map(ToString::to_string));
    [] BackendChoice, |_| build_keyword_schema(BackendChoice::ALL.iter().map(ToString::to_string));
    [] CheckOutcome, |_| build_keyword_schema(CheckOutcome::ALL.iter().map(ToString::to_string));
    [T: JsonSchema] Option<T>, |schema| T::describe(schema);
    [T: JsonSchema] Spanned<T>, |schema| T::describe(schema);
    [T: JsonSchema] Recovered<T>, |schema| T::describe(schema);
    [T: JsonSchema] Shorthand<T>, |schema| json!({"anyOf": [build_scalar_schema(), T::describe(schema)]});
    [K, V: JsonSchema] OrderedMap<K, V>, |schema| json!({"type": "object", "additionalProperties": V::describe(schema)});
    [T: JsonSchema] Vec<T>, |schema| {
        let item = T::describe(schema);
        json!({"anyOf": [{"type": "array", "items": item}, {"allOf": [build_scalar_schema(), item]}]})
    };
}
