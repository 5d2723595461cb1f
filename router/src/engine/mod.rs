//! The loop that drives the shards. It has its own thread, and never waits on a client or the tokenizer.

use std::collections::HashMap;
use std::io::{self, BufReader, Write};
use std::mem::replace;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};

use metrics::{Counter, Gauge, counter, gauge};
use penstock_protocol::{Frame, StepOutput};
use penstock_scheduler::{Event, Guide, Limits, Load, Request, RequestId, Scheduler, Speculation};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;

enum Command {
    /// The channel is unbounded so that a slow reader stalls nobody. The request's length bounds it.
    Submit(RequestId, Request, Option<Box<dyn Guide>>, UnboundedSender<Event>),
    StopChoice(RequestId, u32),
    Leave(RequestId),
}

/// Resolves when the loop has ended.
type Ending = oneshot::Receiver<io::Result<()>>;

#[derive(Clone)]
pub struct Engine {
    commands: mpsc::Sender<Command>,
    submitted: Arc<AtomicU64>,
}

/// A request in the engine. Dropping it cancels whatever is left of the request.
pub(crate) struct Ticket {
    id: RequestId,
    commands: mpsc::Sender<Command>,
    /// It closes early only if the engine has stopped.
    pub(crate) events: UnboundedReceiver<Event>,
}

impl Engine {
    /// Starts the loop on the sockets of shards that are ready.
    pub fn start(shards: Vec<UnixStream>, limits: Limits) -> io::Result<(Self, Ending)> {
        Self::start_with(shards, limits, Speculation::default(), false)
    }

    /// As [`Engine::start`], with drafts. If it `overlaps`, the shards keep two steps in flight: they answer a step when
    /// they get the next.
    pub fn start_with(
        shards: Vec<UnixStream>,
        limits: Limits,
        speculation: Speculation,
        overlaps: bool,
    ) -> io::Result<(Self, Ending)> {
        let ((commands, inbox), (ended, ending)) = (mpsc::channel(), oneshot::channel());
        std::thread::Builder::new().name("engine".into()).spawn(move || {
            let shards = Shards { links: shards.into_iter().map(BufReader::new).collect(), frame: Frame::default() };
            let mut driver =
                Driver { scheduler: Scheduler::speculating(limits, speculation), clients: HashMap::new(), overlaps };
            _ = ended.send(driver.run(shards, &inbox));
        })?;
        Ok((Self { commands, submitted: Arc::default() }, ending))
    }

    pub(crate) fn submit(&self, request: Request, guide: Option<Box<dyn Guide>>) -> Ticket {
        let (id, (sender, events)) = (self.submitted.fetch_add(1, Ordering::Relaxed), unbounded_channel());
        _ = self.commands.send(Command::Submit(id, request, guide, sender));
        Ticket { id, commands: self.commands.clone(), events }
    }
}

impl Ticket {
    pub(crate) fn stop_choice(&self, choice: u32) {
        _ = self.commands.send(Command::StopChoice(self.id, choice));
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        _ = self.commands.send(Command::Leave(self.id));
    }
}

struct Driver {
    scheduler: Scheduler,
    clients: HashMap<RequestId, UnboundedSender<Event>>,
    overlaps: bool,
}

impl Driver {
    fn run(&mut self, mut shards: Shards, inbox: &mpsc::Receiver<Command>) -> io::Result<()> {
        let (mut events, mut unanswered, meters) = (Vec::new(), false, Meters::new());
        loop {
            inbox.try_iter().for_each(|command| self.obey(command));
            // With nothing to plan ahead, an empty step asks for the answer to the one in flight.
            let step = self.scheduler.plan().unwrap_or_default();
            let has_work = !step.is_empty();
            // The next step is on its way before the last one's results wake any client.
            if has_work || unanswered {
                shards.send(&step)?;
            }
            meters.show(self.scheduler.load());
            for (id, event) in events.drain(..) {
                self.clients.get(&id).map(|client| client.send(event));
            }
            let was_unanswered = replace(&mut unanswered, has_work && self.overlaps);
            if was_unanswered {
                events = self.scheduler.absorb(shards.receive()?);
            }
            if step.masked {
                shards.send(&self.scheduler.masks(&mut events))?;
            }
            self.scheduler.recycle(step);
            if has_work && !self.overlaps {
                events.extend(self.scheduler.absorb(shards.receive()?));
            } else if !has_work && !was_unanswered {
                let Ok(command) = inbox.recv() else { return Ok(()) };
                self.obey(command);
            }
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Submit(id, request, guide, client) => {
                self.clients.insert(id, client);
                self.scheduler.submit_guided(id, request, guide);
            }
            Command::StopChoice(id, choice) => self.scheduler.cancel(id, Some(choice)),
            Command::Leave(id) => {
                self.clients.remove(&id);
                self.scheduler.cancel(id, None);
            }
        }
    }
}

struct Shards {
    links: Vec<BufReader<UnixStream>>,
    frame: Frame,
}

impl Shards {
    fn send(&mut self, message: &impl serde::Serialize) -> io::Result<()> {
        let bytes = self.frame.encode(message)?;
        self.links.iter_mut().try_for_each(|link| link.get_mut().write_all(bytes))
    }

    /// Only the first shard reports tokens. The others say that they are done.
    fn receive(&mut self) -> io::Result<StepOutput> {
        let output = self.frame.receive(&mut self.links[0])?;
        self.links[1..].iter_mut().try_for_each(|link| self.frame.receive::<StepOutput>(link).map(drop))?;
        Ok(output)
    }
}

/// The engine's metrics, looked up once rather than in every step.
struct Meters {
    waiting: Gauge,
    running: Gauge,
    blocks_in_use: Gauge,
    preemptions: Counter,
    /// Drafted and accepted tokens, from n-grams and from the draft model.
    drafts: [(Counter, Counter); 2],
}

impl Meters {
    fn new() -> Self {
        Self {
            waiting: gauge!("tgi_queue_size"),
            running: gauge!("tgi_batch_current_size"),
            blocks_in_use: gauge!("penstock_kv_blocks_in_use"),
            preemptions: counter!("penstock_preemptions"),
            drafts: ["ngrams", "model"].map(|from| {
                (
                    counter!("penstock_drafted_tokens", "from" => from),
                    counter!("penstock_accepted_tokens", "from" => from),
                )
            }),
        }
    }

    fn show(&self, load: Load) {
        self.waiting.set(load.waiting as f64);
        self.running.set(load.running as f64);
        self.blocks_in_use.set(load.blocks_in_use as f64);
        self.preemptions.absolute(load.preemptions);
        for ((drafted, accepted), counts) in self.drafts.iter().zip([load.from_ngrams, load.from_model]) {
            drafted.absolute(counts.drafted);
            accepted.absolute(counts.accepted);
        }
    }
}
