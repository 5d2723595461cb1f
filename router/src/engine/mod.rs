//! The loop that drives the shards. It has its own thread, and never waits on a client or the tokenizer. It outlives
//! its shards: requests wait while it has none, and go on with the next.

mod clients;
mod driver;
mod error;
mod link;
mod meters;

use std::io;
use std::num::NonZeroUsize;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use penstock_protocol::PoolingInput;
use penstock_scheduler::{Event, GrammarMatcher, Limits, Request, RequestId, Speculation};
use tokio::sync::mpsc::{Receiver, channel};
use tokio::sync::{Semaphore, oneshot};

use self::clients::{Client, Clients};
use self::driver::Driver;
pub(crate) use self::error::EngineError;
use self::link::Link;

enum Command {
    Generate(RequestId, Request, Option<Box<dyn GrammarMatcher>>),
    Encode(RequestId, Vec<PoolingInput>),
    StopChoice(RequestId, u32),
    Leave(RequestId),
    LimitPrefixCache(usize),
    Attach(Link),
    Detach,
}

/// Resolves when the loop is done with its shards: with the error if it has lost them, and with none if every handle on
/// it is gone. A shard that kept it waiting past the step timeout gives `TimedOut`.
pub type Disconnect = oneshot::Receiver<io::Result<()>>;

#[derive(Clone, Copy)]
pub struct EngineOptions {
    pub speculation: Speculation,
    /// Whether the shards keep two steps in flight: they answer a step when they get the next.
    pub overlaps: bool,
    pub step_timeout: Option<Duration>,
    /// How far a request's output may get ahead of its reader.
    pub unread_tokens: NonZeroUsize,
}

#[derive(Clone)]
pub struct Engine {
    commands: mpsc::Sender<Command>,
    shared: Arc<Shared>,
}

struct Shared {
    options: EngineOptions,
    clients: Clients,
    submitted: AtomicU64,
    recoveries: AtomicU64,
    has_shards: AtomicBool,
    is_draining: AtomicBool,
}

/// A request's place in the engine. Dropping it cancels whatever is left of the request.
struct Seat {
    id: RequestId,
    commands: mpsc::Sender<Command>,
}

pub(crate) struct RequestHandle {
    seat: Seat,
    events: Receiver<Result<Event, EngineError>>,
}

impl Engine {
    /// Starts the loop on the sockets of shards that are ready. It ends with them.
    pub fn start(shards: Vec<UnixStream>, limits: Limits) -> io::Result<(Self, Disconnect)> {
        Self::start_with(shards, limits, Speculation::default(), false)
    }

    /// As [`Engine::start`], with drafts, and with shards that may [overlap](EngineOptions::overlaps) their steps.
    pub fn start_with(
        shards: Vec<UnixStream>,
        limits: Limits,
        speculation: Speculation,
        overlaps: bool,
    ) -> io::Result<(Self, Disconnect)> {
        let options = EngineOptions { speculation, overlaps, step_timeout: None, unread_tokens: NonZeroUsize::MAX };
        let engine = Self::spawn(limits, options, false)?;
        let ending = engine.attach(shards)?;
        Ok((engine, ending))
    }

    /// Starts a loop that waits for shards to be [attached](Engine::attach), at first and whenever it loses them.
    pub fn supervised(limits: Limits, options: EngineOptions) -> io::Result<Self> {
        Self::spawn(limits, options, true)
    }

    fn spawn(limits: Limits, options: EngineOptions, is_supervised: bool) -> io::Result<Self> {
        let (clients, submitted, recoveries, has_shards, is_draining) = Default::default();
        let shared = Arc::new(Shared { options, clients, submitted, recoveries, has_shards, is_draining });
        let ((commands, inbox), its_own) = (mpsc::channel(), shared.clone());
        let run = move || Driver::new(limits, its_own, is_supervised).run(&inbox);
        std::thread::Builder::new().name("engine".into()).spawn(run)?;
        Ok(Self { commands, shared })
    }

    /// Hands it the sockets of shards that are ready, and have nothing in their cache.
    pub fn attach(&self, shards: Vec<UnixStream>) -> io::Result<Disconnect> {
        let (link, ending) = Link::new(shards, self.shared.options.step_timeout)?;
        self.shared.has_shards.store(true, Ordering::Relaxed);
        _ = self.commands.send(Command::Attach(link));
        Ok(ending)
    }

    /// Says that its shards are gone, which it would not notice while it is idle.
    pub fn detach(&self) {
        self.shared.has_shards.store(false, Ordering::Relaxed);
        _ = self.commands.send(Command::Detach);
    }

    /// Keeps about this many tokens of requests that have ended, where it would otherwise fill the whole pool.
    pub fn limit_prefix_cache(&self, tokens: usize) {
        _ = self.commands.send(Command::LimitPrefixCache(tokens));
    }

    /// How often the shards have gone on serving once a request that may have killed them was gone.
    pub fn recoveries(&self) -> u64 {
        self.shared.recoveries.load(Ordering::Relaxed)
    }

    /// From now on it says that it is not ready. It still serves what it is given.
    pub fn drain(&self) {
        self.shared.is_draining.store(true, Ordering::Relaxed);
    }

    /// Fails every request with this `reason`, and all that come later, whatever the loop is waiting for. Returns how
    /// many there were.
    pub fn abort_all(&self, reason: &str) -> usize {
        self.drain();
        self.shared.clients.dismiss(EngineError::Aborted(reason.into()))
    }

    /// Why a new request had better go to another server.
    pub(crate) fn unready_reason(&self) -> Option<&'static str> {
        match (self.shared.is_draining.load(Ordering::Relaxed), self.shared.has_shards.load(Ordering::Relaxed)) {
            (true, _) => Some("the server is stopping"),
            (false, false) => Some("the model's processes are restarting"),
            (false, true) => None,
        }
    }

    pub(crate) fn submit(&self, request: Request, guide: Option<Box<dyn GrammarMatcher>>) -> RequestHandle {
        // One step may bring a token for each choice, or all of a beam search's. Beside the tokens come the start, the
        // prompt's scores and an error.
        let burst = if request.search.beams() > 1 { request.max_new_tokens } else { request.search.choices() as usize };
        let capacity = self.shared.options.unread_tokens.get().saturating_add(burst + 3).min(Semaphore::MAX_PERMITS);
        let (sender, events) = channel(capacity);
        let seat = self.seat(Client::of_tokens(sender), |id| Command::Generate(id, request, guide));
        RequestHandle { seat, events }
    }

    /// A vector for each passage, from a model that has only an encoder.
    pub(crate) async fn pool(&self, passages: Vec<PoolingInput>) -> Result<Vec<Vec<f32>>, EngineError> {
        if passages.is_empty() {
            return Ok(Vec::new());
        }
        let (sender, vectors) = oneshot::channel();
        let _seat = self.seat(Client::Vectors(sender), |id| Command::Encode(id, passages));
        vectors.await.or(Err(EngineError::Stopped))?
    }

    fn seat(&self, client: Client, command: impl FnOnce(RequestId) -> Command) -> Seat {
        let id = self.shared.submitted.fetch_add(1, Ordering::Relaxed);
        if self.shared.clients.admit(id, client) {
            meters::note_arrival();
            _ = self.commands.send(command(id));
        }
        Seat { id, commands: self.commands.clone() }
    }
}

impl RequestHandle {
    pub(crate) async fn next(&mut self) -> Result<Event, EngineError> {
        self.events.recv().await.ok_or(EngineError::Stopped)?
    }

    pub(crate) fn stop_choice(&self, choice: u32) {
        _ = self.seat.commands.send(Command::StopChoice(self.seat.id, choice));
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        _ = self.commands.send(Command::Leave(self.id));
    }
}
