//! Which of a record's fields, or of a header's columns, has the text.

use penstock_records::same_name;

use crate::service::{Service, Task};

/// `inputs` wins over the field that --input-key names, as on TGI's routes. A name in another letter case comes last.
pub(super) fn text_among<'a>(service: &Service, names: impl Iterator<Item = &'a str> + Clone) -> Option<usize> {
    let exact = |key: &str| names.clone().position(|name| name.trim() == key);
    let alike = |key: &str| names.clone().position(|name| same_name(name, key));
    let named = || service.input_key.as_deref().and_then(|key| exact(key).or_else(|| alike(key)));
    exact("inputs").or_else(named).or_else(|| alike("inputs"))
}

pub(super) fn pair_among<'a>(service: &Service, mut names: impl Iterator<Item = &'a str>) -> Option<usize> {
    names.position(|name| same_name(name, "text_pair")).filter(|_| matches!(service.task(), Task::Classify(_)))
}
