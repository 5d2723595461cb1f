//! The loop itself: take commands, plan a step, send it, hand out the last one's results, and wait for the shards.

use std::io;
use std::mem::{replace, take};
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use penstock_scheduler::{Event, Failure, Limits, Load, Packer, RequestId, Scheduler};

use super::error::EngineError;
use super::link::Link;
use super::meters::{Meters, Method};
use super::{Command, Shared};

/// Answered steps that show the shards to be sound, once a request that may have killed them is gone.
const STEPS_OF_PROOF: u8 = 4;

pub(super) struct Driver {
    /// A model gets requests for only one of these two.
    scheduler: Scheduler,
    packer: Packer,
    shared: Arc<Shared>,
    is_supervised: bool,
    link: Option<Link>,
    /// Those of the last step, which go out once the next is on its way.
    events: Vec<(RequestId, Event)>,
    /// Whether the shards keep a step's answer until they get the next step.
    is_unanswered: bool,
    /// How many of those have come, from when such a request went until there are enough.
    proof: Option<u8>,
    meters: Meters,
}

impl Driver {
    pub(super) fn new(limits: Limits, shared: Arc<Shared>, is_supervised: bool) -> Self {
        Self {
            meters: Meters::new(&limits),
            packer: Packer::new(limits.prefill_tokens),
            scheduler: Scheduler::speculating(limits, shared.options.speculation),
            shared,
            is_supervised,
            link: None,
            events: Vec::new(),
            is_unanswered: false,
            proof: None,
        }
    }

    pub(super) fn run(mut self, inbox: &mpsc::Receiver<Command>) {
        loop {
            inbox.try_iter().for_each(|command| self.obey(command));
            if let Some(mut link) = self.link.take() {
                match self.turn(&mut link) {
                    Ok(has_worked) => {
                        self.link = Some(link);
                        if has_worked {
                            continue;
                        }
                    }
                    Err(error) if !self.is_supervised => return link.end(Err(error)),
                    Err(error) => {
                        self.recover();
                        link.end(Err(error));
                    }
                }
            }
            self.show_load();
            match inbox.recv() {
                Ok(command) => self.obey(command),
                Err(_) => return self.link.take().into_iter().for_each(|link| link.end(Ok(()))),
            }
        }
    }

    /// Returns whether there was anything to do.
    fn turn(&mut self, link: &mut Link) -> io::Result<bool> {
        Ok(self.encode(link)? || self.generate(link)?)
    }

    fn encode(&mut self, link: &mut Link) -> io::Result<bool> {
        let (began, passages) = (Instant::now(), self.packer.plan());
        if passages.is_empty() {
            return Ok(false);
        }
        self.meters.begin(Method::Prefill, began);
        link.send(&passages)?;
        self.show_load();
        let vectors = link.receive()?;
        let answered = Instant::now();
        for (id, encoded) in self.packer.absorb(vectors) {
            self.shared.clients.give_vectors(id, encoded.map_err(|it| Failure::Step(it).into()));
        }
        self.end_step(answered);
        Ok(true)
    }

    fn generate(&mut self, link: &mut Link) -> io::Result<bool> {
        // With nothing to plan ahead, an empty step asks for the answer to the one in flight.
        let (began, step) = (Instant::now(), self.scheduler.plan().unwrap_or_default());
        let (has_work, overlaps) = (!step.is_empty(), self.shared.options.overlaps);
        if has_work {
            self.meters.begin(Method::of(&step), began);
        }
        // The next step is on its way before the last one's results wake any client.
        if has_work || self.is_unanswered {
            link.send(&step)?;
        }
        self.show_load();
        self.hand_out();
        let was_unanswered = replace(&mut self.is_unanswered, has_work && overlaps);
        if was_unanswered {
            self.absorb(link)?;
        }
        if step.masked {
            link.send(&self.scheduler.masks(&mut self.events))?;
        }
        self.scheduler.recycle(step);
        if has_work && !overlaps {
            self.absorb(link)?;
        }
        Ok(has_work || was_unanswered)
    }

    fn absorb(&mut self, link: &mut Link) -> io::Result<()> {
        let output = link.receive()?;
        let answered = Instant::now();
        self.meters.note_drafts(&output);
        let events = self.scheduler.absorb(output);
        self.meters.note_starts(&events);
        if self.events.is_empty() {
            self.events = events
        } else {
            self.events.extend(events)
        }
        self.end_step(answered);
        Ok(())
    }

    fn end_step(&mut self, answered: Instant) {
        self.meters.end(answered);
        self.proof = self.proof.map(|steps| steps + 1);
        if self.proof.take_if(|steps| *steps == STEPS_OF_PROOF).is_some() {
            self.shared.recoveries.fetch_add(1, Ordering::Relaxed);
        }
    }

    fn hand_out(&mut self) {
        let (events, gaps) = (take(&mut self.events).into_iter(), &self.meters.between_tokens);
        for id in self.shared.clients.give_events(events, |gap| gaps.record(gap)) {
            self.scheduler.cancel(id, None);
        }
    }

    fn show_load(&mut self) {
        let (load, packed) = (self.scheduler.load(), self.packer.load());
        self.meters.show(Load {
            waiting: load.waiting + packed.waiting,
            running: load.running + packed.running,
            ..load
        });
    }

    /// The shards are gone, with the steps in flight and the cache.
    fn recover(&mut self) {
        self.shared.has_shards.store(false, Ordering::Relaxed);
        self.hand_out();
        self.is_unanswered = false;
        self.meters.fail();
        self.proof = self.proof.and(Some(0));
        if let Some(culprit) = self.scheduler.restart().or(self.packer.restart()) {
            self.proof = Some(0);
            self.meters.culprits.increment(1);
            self.shared.clients.fail(culprit, Failure::PoisonRequest.into());
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Generate(id, request, guide) => self.scheduler.submit_guided(id, request, guide),
            Command::Encode(id, passages) => self.packer.submit(id, passages),
            Command::StopChoice(id, choice) => self.scheduler.cancel(id, Some(choice)),
            Command::Leave(id) => {
                // A client that times out and asks again is never there long enough to be blamed.
                if self.scheduler.suspects(id) || self.packer.suspects(id) {
                    self.proof.get_or_insert(0);
                }
                self.shared.clients.forget(id);
                self.scheduler.cancel(id, None);
                self.packer.cancel(id);
            }
            Command::LimitPrefixCache(tokens) => self.scheduler.limit_prefix_cache(tokens),
            Command::Attach(link) => {
                self.obey(Command::Detach);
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

impl Drop for Driver {
    fn drop(&mut self) {
        self.shared.has_shards.store(false, Ordering::Relaxed);
        self.shared.clients.dismiss(EngineError::Stopped);
    }
}
