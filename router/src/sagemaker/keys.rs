//! Which of a record's fields, or of a header's columns, has the text.

use crate::Service;
use crate::encoding::Task;

pub(super) struct Keys {
    /// By --input-key.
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
        let named = || self.named.as_deref().and_then(|key| exact(key).or_else(|| alike(names.clone(), key)));
        exact("inputs").or_else(named).or_else(|| alike(names.clone(), "inputs"))
    }

    pub(super) fn pair_among<'a>(&self, names: impl Iterator<Item = &'a str>) -> Option<usize> {
        alike(names, "text_pair").filter(|_| self.takes_pairs)
    }
}

fn alike<'a>(mut names: impl Iterator<Item = &'a str>, key: &str) -> Option<usize> {
    let key = key.trim().chars().flat_map(char::to_lowercase);
    names.position(|name| name.trim().chars().flat_map(char::to_lowercase).eq(key.clone()))
}
