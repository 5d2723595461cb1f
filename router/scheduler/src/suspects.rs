//! Finds the request that kills the shards, among those that only happened to be running.
//!
//! After one death they all go on together. Those that are there again at the next death, before they have come any
//! further, are tried one at a time. One that is there a third time was alone, and is the culprit.

use std::collections::BTreeMap;

use crate::RequestId;

const DEATHS_TO_BE_TRIED: u8 = 2;

pub(crate) struct Suspects {
    records: BTreeMap<RequestId, Record>,
    /// How many answered steps clear a suspect.
    alibi: u8,
}

#[derive(Default)]
struct Record {
    deaths: u8,
    answers: u8,
}

impl Suspects {
    pub(crate) fn cleared_by(alibi: u8) -> Self {
        Self { records: BTreeMap::new(), alibi }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    pub(crate) fn has(&self, id: RequestId) -> bool {
        self.records.contains_key(&id)
    }

    /// Notes a death while these requests ran, each named once. Returns the culprit, if it is now known.
    pub(crate) fn accuse(&mut self, present: &[RequestId]) -> Option<RequestId> {
        for &id in present {
            let record = self.records.entry(id).or_default();
            *record = Record { deaths: record.deaths.saturating_add(1), answers: 0 };
        }
        let &[only] = present else { return None };
        (self.records[&only].deaths > DEATHS_TO_BE_TRIED).then(|| self.records.remove(&only)).map(|_| only)
    }

    pub(crate) fn note_answer(&mut self, id: RequestId) {
        let Some(record) = self.records.get_mut(&id) else { return };
        record.answers += 1;
        if record.answers == self.alibi {
            self.records.remove(&id);
        }
    }

    /// The one request that may run, if any is to be tried. It forgets those that are no longer `unfinished`.
    pub(crate) fn on_trial(&mut self, unfinished: impl Fn(RequestId) -> bool) -> Option<RequestId> {
        self.records.retain(|&id, _| unfinished(id));
        self.records.iter().find(|(_, record)| record.deaths >= DEATHS_TO_BE_TRIED).map(|(&id, _)| id)
    }
}
