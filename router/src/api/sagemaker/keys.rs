//! Which of a record's fields, or of a header's columns, has the text.

use penstock_records::same_name;

use crate::service::{Service, Task};

pub(super) struct Keys {
    /// The field that --input-key names.
    pub(super) named: Option<String>,
    takes_pairs: bool,
}

impl Keys {
    pub(super) fn of(service: &Service) -> Self {
        Self { named: service.input_key.clone(), takes_pairs: matches!(service.task(), Task::Classify(_)) }
    }

    /// `inputs` wins, as on TGI's routes. A name in another letter case comes last.
    pub(super) fn text_among<'a>(&self, names: impl Iterator<Item = &'a str> + Clone) -> Option<usize> {
        let exact = |key: &str| names.clone().position(|name| name.trim() == key);
        let named = || self.named.as_deref().and_then(|key| exact(key).or_else(|| position_of(names.clone(), key)));
        exact("inputs").or_else(named).or_else(|| position_of(names.clone(), "inputs"))
    }

    pub(super) fn pair_among<'a>(&self, names: impl Iterator<Item = &'a str>) -> Option<usize> {
        position_of(names, "text_pair").filter(|_| self.takes_pairs)
    }
}

fn position_of<'a>(mut names: impl Iterator<Item = &'a str>, key: &str) -> Option<usize> {
    names.position(|name| same_name(name, key))
}
