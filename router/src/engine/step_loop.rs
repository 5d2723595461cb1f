//! The continuous batching loop: take commands, plan a step, send it, deliver the last step's events, and wait for the
//! shards.

mod adapters;

use std::io;
use std::mem::{replace, take};
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use penstock_protocol::ToShard;
use penstock_scheduler::{Event, Failure, Limits, RequestId, Scheduler};

use super::cores::CoreClaim;
use super::link::Link;
use super::masks::MaskPool;
use super::metrics::EngineMetrics;
use super::shared::{Command, EngineOptions, Shared};
use crate::error::Error;

/// After a request that may have crashed the shards is gone, this many answered steps count as a recovery.
const STEPS_TO_RECOVER: u8 = 4;
/// An idle loop asks the shards this often about the adapters that they are loading.
const LOAD_POLL: Duration = Duration::from_millis(1);

pub(super) struct StepLoop {
    scheduler: Scheduler,
    shared: Arc<Shared>,
    masks: Arc<MaskPool>,
    /// How long the last step took without its wait for masks, and how long the one in flight has waited.
    step_time: Duration,
    mask_wait: Duration,
    link: Option<Link>,
    /// See [`EngineOptions::overlaps`].
    overlaps: bool,
    /// Whether overlapping shards hold a step's output, which they send when they get the next step or a flush.
    is_output_pending: bool,
    /// The last step's events, which are delivered once the next step is on its way.
    events: Vec<(RequestId, Event)>,
    /// When the oldest step in flight began to have the shards to itself.
    busy_since: Instant,
    /// The steps answered so far towards [`STEPS_TO_RECOVER`], while they are being counted.
    healthy_steps: Option<u8>,
    /// Whether the shards are loading an adapter, and how long the step since they last did took.
    loads_adapters: bool,
    last_step: Option<Duration>,
    /// There is none unless other models compute on the same cores.
    cores: Option<CoreClaim>,
    /// Whether the scheduler has emptied the KV cache, and the shards have yet to.
    is_cache_stale: bool,
    metrics: EngineMetrics,
}

impl StepLoop {
    pub(super) fn new(limits: Limits, options: EngineOptions, shared: Arc<Shared>, masks: Arc<MaskPool>) -> Self {
        Self {
            metrics: EngineMetrics::new(&limits),
            scheduler: Scheduler::new(limits, options.speculation),
            shared,
            masks,
            step_time: Duration::ZERO,
            mask_wait: Duration::ZERO,
            link: None,
            overlaps: options.overlaps,
            is_output_pending: false,
            events: Vec::new(),
            busy_since: Instant::now(),
            healthy_steps: None,
            cores: None,
            is_cache_stale: false,
            loads_adapters: false,
            last_step: None,
        }
    }

    pub(super) fn run(mut self, inbox: &mpsc::Receiver<Command>) {
        loop {
            inbox.try_iter().for_each(|command| self.handle(command));
            if let Some(mut link) = self.link.take() {
                match self.step(&mut link) {
                    Ok(has_worked) => {
                        self.link = Some(link);
                        if has_worked {
                            continue;
                        }
                    }
                    Err(error) => {
                        self.recover();
                        link.end(Err(error));
                    }
                }
            }
            self.cores.iter_mut().for_each(CoreClaim::rest);
            self.report_load();
            match inbox.recv_timeout(if self.loads_adapters { LOAD_POLL } else { Duration::MAX }) {
                Ok(command) => self.handle(command),
                Err(mpsc::RecvTimeoutError::Timeout) => {}
                Err(_) => return self.link.take().into_iter().for_each(|link| link.end(Ok(()))),
            }
        }
    }

    /// Returns whether there was anything to do.
    fn step(&mut self, link: &mut Link) -> io::Result<bool> {
        if take(&mut self.is_cache_stale) {
            link.send(&ToShard::EmptyCache)?;
        }
        let may_step = self.tend_adapters(link)?;
        self.masks.begin_asking(self.step_time);
        let (began, step) = (Instant::now(), may_step.then(|| self.scheduler.plan()).flatten());
        if !self.is_output_pending {
            self.busy_since = began;
        }
        let (has_work, is_masked) = (step.is_some(), step.as_ref().is_some_and(|step| step.masked));
        let reports_drafts = step.as_ref().is_some_and(|step| step.reports_drafts);
        if let Some(step) = &step {
            self.metrics.begin_step(step, began);
            if let Some(part) = self.cores.as_mut().and_then(CoreClaim::begin_step) {
                link.send(&ToShard::UseThreads(part))?;
            }
        }
        // The next step is on its way before the last one's events wake any client.
        let message = step.map_or(ToShard::Flush, ToShard::Step);
        if has_work || self.is_output_pending {
            link.send(&message)?;
        }
        self.report_load();
        self.deliver();
        let was_pending = replace(&mut self.is_output_pending, has_work && self.overlaps);
        if was_pending {
            self.absorb(link)?;
        }
        if is_masked {
            let drafts = if reports_drafts { link.receive_drafts()? } else { Vec::new() };
            self.masks.begin_asking(self.step_time);
            let (asked, masks) = (Instant::now(), self.scheduler.masks(drafts, &mut self.events));
            self.mask_wait = asked.elapsed();
            link.send(&ToShard::Masks(masks))?;
        }
        if let ToShard::Step(step) = message {
            self.scheduler.recycle(step);
        }
        if has_work && !self.overlaps {
            self.absorb(link)?;
        }
        Ok(has_work || was_pending)
    }

    fn absorb(&mut self, link: &mut Link) -> io::Result<()> {
        let output = link.receive()?;
        let answered = Instant::now();
        self.metrics.note_drafts(&output);
        let took = *self.last_step.insert(answered - replace(&mut self.busy_since, answered));
        self.step_time = took.saturating_sub(take(&mut self.mask_wait));
        let events = self.scheduler.absorb(output, took);
        self.metrics.note_starts(&events);
        self.events.extend(events);
        self.metrics.end_step(answered);
        self.healthy_steps = self.healthy_steps.map(|steps| steps + 1);
        if self.healthy_steps.take_if(|steps| *steps == STEPS_TO_RECOVER).is_some() {
            self.shared.recoveries.fetch_add(1, Ordering::Relaxed);
        }
        Ok(())
    }

    fn report_load(&mut self) {
        self.metrics.set_load(self.scheduler.load());
        *self.shared.cache_blocks.lock() = self.scheduler.cache_blocks();
    }

    fn deliver(&mut self) {
        let record = |latency| self.metrics.inter_token_latency.iter().for_each(|it| it.record(latency));
        for id in self.shared.clients.deliver(take(&mut self.events), record) {
            self.scheduler.cancel(id, None);
        }
    }

    /// Deals with the loss of the shards, and with them of the KV cache and the steps in flight.
    fn recover(&mut self) {
        self.shared.has_shards.store(false, Ordering::Relaxed);
        self.deliver();
        self.is_output_pending = false;
        self.cores.iter_mut().for_each(CoreClaim::forget_shards);
        self.metrics.fail_steps();
        self.lose_adapters();
        self.healthy_steps = self.healthy_steps.and(Some(0));
        if let Some(id) = self.scheduler.restart() {
            self.healthy_steps = Some(0);
            self.metrics.poison_requests.increment(1);
            self.shared.clients.fail(id, Failure::PoisonRequest.into());
        }
    }

    fn handle(&mut self, command: Command) {
        match command {
            Command::Generate(id, _, ref request, _) if !self.join_adapter(id, request.adapter) => {}
            Command::Pool(id, _, ref inputs) if !self.join_adapter(id, inputs[0].adapter) => {}
            Command::TendAdapters => {}
            Command::Generate(id, owner, request, grammar) => self.scheduler.submit(id, owner, request, grammar),
            Command::Pool(id, owner, inputs) => self.scheduler.submit_pooling(id, owner, inputs),
            Command::StopChoice(id, choice) => self.scheduler.cancel(id, Some(choice)),
            Command::Cancel(id) => {
                // A poison request whose client times out and retries never stays long enough to be identified, so a
                // suspected request that leaves counts too.
                if self.scheduler.suspects(id) {
                    self.healthy_steps.get_or_insert(0);
                }
                self.shared.clients.remove(id);
                self.shared.adapters.lock().leave(id);
                self.scheduler.cancel(id, None);
            }
            Command::MaskReady => {}
            Command::LimitPrefixCache(tokens) => self.scheduler.limit_prefix_cache(tokens),
            Command::ResizeCache { blocks, empties } => {
                self.is_cache_stale |= self.scheduler.resize_cache(blocks, empties);
                self.metrics.set_blocks(blocks);
            }
            Command::ShareCores(claim) => self.cores = Some(claim),
            Command::Attach(link) => {
                self.handle(Command::Detach);
                self.link = Some(link);
                self.shared.has_shards.store(true, Ordering::Relaxed);
            }
            Command::Detach => {
                if let Some(link) = self.link.take() {
                    self.recover();
                    link.end(Ok(()));
                }
            }
        }
    }
}

impl Drop for StepLoop {
    fn drop(&mut self) {
        self.shared.has_shards.store(false, Ordering::Relaxed);
        self.shared.clients.abort_all(Error::Incomplete);
    }
}
