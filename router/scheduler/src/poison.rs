//! Poison-request isolation: finds the request that crashes the shards, among those that only happened to be running.
//!
//! After one crash they all go on together. Those that are running at the next crash too, without having made progress,
//! are then run one at a time. One that is running at a third crash was alone, so it is the poison request.

use std::collections::BTreeMap;

use crate::RequestId;

const CRASHES_BEFORE_ISOLATION: u8 = 2;
/// How many answered steps clear a request that generates. It takes more than one, since a fault may lie in decoding
/// alone, and a resumed request's first answer comes from a prefill.
const ANSWERS_THAT_CLEAR: u8 = 4;

#[derive(Default)]
pub(crate) struct PoisonDetector {
    /// The requests that were running at a crash, and have not been cleared since.
    suspected: BTreeMap<RequestId, Record>,
}

#[derive(Default)]
struct Record {
    crashes: u8,
    answers: u8,
}

impl PoisonDetector {
    pub(crate) fn suspects_any(&self) -> bool {
        !self.suspected.is_empty()
    }

    pub(crate) fn suspects(&self, id: RequestId) -> bool {
        self.suspected.contains_key(&id)
    }

    /// Notes a crash while these requests ran, each named once. Returns the poison request, if it is now known.
    pub(crate) fn note_crash(&mut self, running: &[RequestId]) -> Option<RequestId> {
        for &id in running {
            let record = self.suspected.entry(id).or_default();
            *record = Record { crashes: record.crashes.saturating_add(1), answers: 0 };
        }
        let &[only] = running else { return None };
        (self.suspected[&only].crashes > CRASHES_BEFORE_ISOLATION).then_some(only).inspect(|&id| self.clear(id))
    }

    pub(crate) fn note_answer(&mut self, id: RequestId) {
        let Some(record) = self.suspected.get_mut(&id) else { return };
        record.answers += 1;
        if record.answers == ANSWERS_THAT_CLEAR {
            self.clear(id);
        }
    }

    pub(crate) fn clear(&mut self, id: RequestId) {
        self.suspected.remove(&id);
    }

    /// The request that must run alone, if there is one. Requests that are no longer `unfinished` are forgotten.
    pub(crate) fn isolated(&mut self, unfinished: impl Fn(RequestId) -> bool) -> Option<RequestId> {
        self.suspected.retain(|&id, _| unfinished(id));
        self.suspected.iter().find(|(_, record)| record.crashes >= CRASHES_BEFORE_ISOLATION).map(|(&id, _)| id)
    }
}
