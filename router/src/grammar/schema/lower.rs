//! Writes the forms of a schema as a schema that has nothing which llguidance refuses.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::forms::{Form, Size};
use super::read::read;
use super::rules::{Id, NEVER};
use super::shapes::{Solver, conjunction};

/// The numbers of the nodes for any value, and for none.
const ANYTHING: usize = 0;
const NOTHING: usize = 1;

/// Returns `None` if the schema contradicts itself. It `notes` what it has left out.
pub(super) fn lower(schema: Value, notes: &mut Vec<String>) -> Result<Option<Value>, String> {
    let (rules, root) = read(schema)?;
    let mut solver = Solver::new(rules);
    let mut conjunctions: Vec<Vec<Id>> = vec![Vec::new(), vec![NEVER]];
    let mut numbers: HashMap<Vec<Id>, usize> = conjunctions.iter().cloned().zip(0..).collect();
    let mut number = |rules: Vec<Id>, all: &mut Vec<Vec<Id>>| {
        *numbers.entry(rules).or_insert_with_key(|rules| {
            all.push(rules.clone());
            all.len() - 1
        })
    };
    let root = number(conjunction(vec![root]), &mut conjunctions);
    let mut nodes = vec![vec![Form::Leaf(json!({}))], Vec::new()];
    while let Some(rules) = conjunctions.get(nodes.len()) {
        let forms = solver.forms(rules);
        if solver.rules.is_exhausted() {
            return Err("its choices and negations combine in too many ways; make it simpler".into());
        }
        nodes.push(forms.into_iter().map(|form| form.map(|rules| number(rules, &mut conjunctions))).collect());
    }

    let mut writer = Writer { is_possible: vec![false; nodes.len()], mixes_names_and_patterns: true };
    // A node is possible once one of its forms needs only nodes that are. So endless recursion never is.
    let mut has_grown = true;
    while std::mem::take(&mut has_grown) {
        for (node, forms) in nodes.iter().enumerate().rev() {
            if !writer.is_possible[node] && forms.iter().any(|form| writer.can_write(form)) {
                (writer.is_possible[node], has_grown) = (true, true);
            }
        }
    }
    if solver.needs_memory {
        return Err("no grammar can keep its `uniqueItems`, except for the values of a short `enum`".into());
    }
    let keywords = Vec::from_iter(solver.narrowed.iter().map(|keyword| format!("`{keyword}`"))).join(", ");
    if !writer.is_possible[root] {
        let refusal = format!("no grammar can ensure that an output is valid, because of its {keywords}");
        return if keywords.is_empty() { Ok(None) } else { Err(refusal) };
    }
    if !keywords.is_empty() {
        notes.push(format!("A schema's grammar leaves out some valid outputs, because of its {keywords}"));
    }
    let mut schema = writer.schema(&nodes, root);
    // llguidance intersects a property's schema with that of a pattern that it matches, and cannot if they recurse.
    if super::check::check(schema.clone()).is_err() {
        writer.mixes_names_and_patterns = false;
        schema = writer.schema(&nodes, root);
    }
    Ok(Some(schema))
}

struct Writer {
    is_possible: Vec<bool>,
    mixes_names_and_patterns: bool,
}

impl Writer {
    fn schema(&self, nodes: &[Vec<Form<usize>>], root: usize) -> Value {
        let definitions = nodes.iter().enumerate().filter(|(node, _)| self.is_possible[*node]).map(|(node, forms)| {
            let options = forms.iter().filter(|form| self.can_write(form)).map(|form| self.write(form));
            (node.to_string(), json!({"anyOf": Value::from_iter(options)}))
        });
        json!({"$ref": format!("#/$defs/{root}"), "$defs": Map::from_iter(definitions)})
    }

    fn can_write(&self, form: &Form<usize>) -> bool {
        match form {
            Form::Leaf(_) => true,
            Form::Array { prefix, rest, size } => {
                prefix.iter().chain([rest]).take(size.least).all(|&item| self.is_possible[item])
            }
            Form::Object { named, required, patterned, rest, size } => {
                let possible = Vec::from_iter(named.iter().filter(|it| self.is_possible[it.1]).map(|(name, _)| name));
                let is_open = self.is_possible[*rest] || patterned.iter().any(|it| self.is_possible[it.1]);
                required.iter().all(|name| possible.contains(&name))
                    && size.most.is_none_or(|most| required.len() <= most)
                    // Only one undeclared property counts, since a second could repeat its name.
                    && size.least <= possible.len() + usize::from(is_open)
            }
        }
    }

    fn reference(&self, node: usize) -> Value {
        match node {
            ANYTHING => true.into(),
            _ if node == NOTHING || !self.is_possible[node] => false.into(),
            _ => json!({"$ref": format!("#/$defs/{node}")}),
        }
    }

    fn references(&self, nodes: &[(String, usize)]) -> Map<String, Value> {
        nodes.iter().map(|(key, node)| (key.clone(), self.reference(*node))).collect()
    }

    fn write(&self, form: &Form<usize>) -> Value {
        match form {
            Form::Leaf(schema) => schema.clone(),
            Form::Array { prefix, rest, size } => {
                let prefix = Value::from_iter(prefix.iter().map(|&item| self.reference(item)));
                sized(json!({"type": "array", "prefixItems": prefix, "items": self.reference(*rest)}), "Items", *size)
            }
            Form::Object { named, required, patterned, rest, size } => {
                let (mut named, mut patterned) = (self.references(named), self.references(patterned));
                let (mut required, mut rest, mut size) = (required.clone(), self.reference(*rest), *size);
                // llguidance would hold a named property to an impossible pattern too.
                let is_kept = |it: &Value| *it == true || *it != false && self.mixes_names_and_patterns;
                if !patterned.values().all(is_kept) && named.values().any(|it| *it != false) {
                    patterned.retain(|_, it| is_kept(it));
                    rest = false.into();
                }
                if size.least <= required.len() {
                    size.least = 0;
                }
                if (size.least > 0 || size.most.is_some()) && fit_count(&mut named, &mut required, &mut size) {
                    (patterned, rest) = (Map::new(), false.into());
                }
                let mut object = json!({"type": "object", "required": required, "additionalProperties": rest});
                (object["properties"], object["patternProperties"]) = (named.into(), patterned.into());
                sized(object, "Properties", size)
            }
        }
    }
}

/// Of optional properties llguidance can count only whether there is one, and only if no others are allowed. This
/// requires or forbids some, so that it need count no further. Returns whether others must be forbidden.
fn fit_count(named: &mut Map<String, Value>, required: &mut Vec<String>, size: &mut Size) -> bool {
    let optional = named.iter().filter(|(name, schema)| **schema != false && !required.contains(name));
    let mut optional = Vec::from_iter(optional.map(|(name, _)| name.clone()));
    let missing = size.least.saturating_sub(required.len());
    if optional.is_empty() || optional.len() < missing {
        required.append(&mut optional);
        return false;
    }
    required.extend(optional.drain(..missing.saturating_sub(1)));
    if let Some(room) = size.most.map(|most| most - required.len()).filter(|&room| room != 1) {
        optional.iter().skip(room).for_each(|name| named[name] = false.into());
        size.most = None;
    }
    true
}

fn sized(mut schema: Value, of: &str, size: Size) -> Value {
    schema[format!("min{of}")] = size.least.into();
    size.most.into_iter().for_each(|most| schema[format!("max{of}")] = most.into());
    schema
}
