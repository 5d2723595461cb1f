//! Between two steps, the loop lets the shards load adapters for a short while, and tells requests how that went.

use std::io;
use std::time::Duration;

use metrics::{counter, gauge};
use penstock_protocol::{AdapterFailure, AdapterId, AdapterOrders, ToShard};
use penstock_scheduler::{Event, RequestId};

use super::StepLoop;
use crate::engine::adapter_cache::Verdicts;
use crate::engine::link::Link;
use crate::error::Error;

/// Loading takes one part in so many of a step's time from the streams, within these bounds.
const LOADING_PART: u32 = 4;
const LOADING_TIME: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(20)];

impl StepLoop {
    /// Returns whether a step may run.
    pub(super) fn tend_adapters(&mut self, link: &mut Link) -> io::Result<bool> {
        let mut verdicts = Verdicts::new();
        let orders = self.shared.adapters.lock().plan(&mut verdicts);
        self.announce(verdicts);
        self.loads_adapters = orders.is_some();
        let Some(orders) = orders else { return Ok(true) };
        let [least, most] = LOADING_TIME;
        let time = self.last_step.take().map_or(most, |took| (took / LOADING_PART).clamp(least, most));
        link.send(&ToShard::Adapters(AdapterOrders { time, ..orders }))?;
        self.deliver();
        let (answers, mut verdicts) = (link.receive_adapter_loads()?, Verdicts::new());
        let mut cache = self.shared.adapters.lock();
        cache.absorb(answers, &mut verdicts);
        let ((count, bytes), may_step) = (cache.usage(), !cache.is_restoring());
        counter!("penstock_adapter_loads").absolute(cache.loads);
        drop(cache);
        gauge!("penstock_adapters_loaded").set(count as f64);
        gauge!("penstock_adapter_bytes").set(bytes as f64);
        self.announce(verdicts);
        Ok(may_step)
    }

    /// Returns whether a request with this `adapter` may be submitted, and otherwise fails it.
    pub(super) fn join_adapter(&mut self, id: RequestId, adapter: Option<AdapterId>) -> bool {
        let has_joined = adapter.is_none_or(|adapter| self.shared.adapters.lock().join(id, adapter));
        self.announce(Verdicts::from_iter((!has_joined).then_some((id, Err(AdapterFailure::Replaced)))));
        has_joined
    }

    pub(super) fn lose_adapters(&mut self) {
        let mut verdicts = Verdicts::new();
        self.shared.adapters.lock().lose_shards(&mut verdicts);
        self.loads_adapters = false;
        self.announce(verdicts);
    }

    fn announce(&mut self, verdicts: Verdicts) {
        for (id, verdict) in verdicts {
            let error = match verdict {
                Ok(()) => {
                    self.events.push((id, Event::Started { cached_tokens: 0 }));
                    continue;
                }
                Err(AdapterFailure::Refused(error)) => Error::of_adapter(&error),
                Err(AdapterFailure::Replaced) => Error::Unavailable(
                    "the adapter was replaced before it could be loaded; send the request again".into(),
                ),
            };
            self.shared.clients.fail(id, error);
            self.scheduler.cancel(id, None);
        }
    }
}
