//! The engine drives the shards with the scheduler's steps. Its step loop has its own thread, and never waits on a
//! client or the tokenizer. It outlives its shards: requests wait while it has none, and go on with the next ones.

mod activity;
mod adapter_cache;
mod clients;
mod cores;
mod link;
mod masks;
mod metrics;
mod shared;
mod step_loop;

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};

use penstock_protocol::PoolingInput;
use penstock_scheduler::{Event, GrammarMatcher, Limits, Request, RequestId};
use tokio::sync::Semaphore;
use tokio::sync::mpsc::{Receiver, channel};

pub use self::activity::Activity;
use self::activity::Open;
pub use self::adapter_cache::AdapterVersion;
use self::cores::CoreClaim;
pub use self::cores::Cores;
pub use self::link::Disconnect;
use self::link::Link;
use self::masks::MaskPool;
pub use self::shared::EngineOptions;
use self::shared::{Command, Shared};
use self::step_loop::StepLoop;
use crate::budget::Account;
use crate::error::Error;
use crate::keys::{Call, TokenCounter};
use crate::telemetry::ModelLabel;

/// A handle on the step loop, which ends when the last handle is dropped.
#[derive(Clone)]
pub struct Engine {
    pub model: ModelLabel,
    pub activity: Activity,
    options: EngineOptions,
    commands: mpsc::Sender<Command>,
    shared: Arc<Shared>,
    masks: Arc<MaskPool>,
    /// Whose share and prefix cache the requests that are submitted through this handle draw on.
    pub(crate) call: Call,
    /// The adapter that those requests run with.
    adapter: Option<Arc<Hold>>,
}

/// It keeps an adapter loaded.
struct Hold {
    version: AdapterVersion,
    _handle: RequestHandle,
    _guard: Box<dyn Send + Sync>,
}

/// A submitted request's stream of events. Dropping it cancels whatever is left of the request.
pub(crate) struct RequestHandle {
    id: RequestId,
    commands: mpsc::Sender<Command>,
    events: Receiver<Result<Event, Error>>,
    _open: Open,
    _adapter: Option<Arc<Hold>>,
}

impl Engine {
    /// Starts a step loop that waits for shards to be [attached](Engine::attach), at first and whenever it loses them.
    pub fn spawn(limits: Limits, options: EngineOptions, model: ModelLabel) -> io::Result<Self> {
        let (commands, inbox) = mpsc::channel();
        let engine = Self {
            model: model.clone(),
            activity: Activity::default(),
            options,
            commands,
            shared: Arc::default(),
            masks: Arc::new(MaskPool::spawn()?),
            call: Call::default(),
            adapter: None,
        };
        let (shared, masks) = (engine.shared.clone(), engine.masks.clone());
        std::thread::Builder::new().name("engine".into()).spawn(move || {
            let _model = model.enter();
            StepLoop::new(limits, options, shared, masks).run(&inbox);
        })?;
        Ok(engine)
    }

    /// Hands the loop the sockets of shards that are ready, and whose KV cache is empty.
    pub fn attach(&self, shards: Vec<UnixStream>) -> io::Result<Disconnect> {
        let (link, ending) = Link::new(shards, self.options.step_timeout)?;
        self.shared.has_shards.store(true, Ordering::Relaxed);
        _ = self.commands.send(Command::Attach(link));
        Ok(ending)
    }

    /// Tells the loop that its shards are gone, which it would not notice while it is idle.
    pub fn detach(&self) {
        self.shared.has_shards.store(false, Ordering::Relaxed);
        _ = self.commands.send(Command::Detach);
    }

    /// Limits the prefix cache to about this many tokens, where it would otherwise fill the whole KV cache.
    pub fn limit_prefix_cache(&self, tokens: usize) {
        _ = self.commands.send(Command::LimitPrefixCache(tokens));
    }

    /// Sets the memory that loaded adapters may take.
    pub(crate) fn limit_adapters(&self, bytes: usize) {
        self.shared.adapters.lock().budget = bytes;
    }

    /// Waits until the shards have this adapter, and returns a handle whose requests run with it. What `guard` then
    /// makes lasts as long as they and the handle do.
    pub(crate) async fn with_adapter<G: Send + Sync + 'static>(
        &self,
        version: AdapterVersion,
        guard: impl FnOnce() -> G,
    ) -> Result<Self, Error> {
        let mut is_held = false;
        let mut handle = self.enqueue(0, |id| {
            is_held = self.shared.adapters.lock().hold(id, self.call.owner(), &version);
            Command::TendAdapters
        });
        if !is_held {
            handle.next().await?;
        }
        let hold = Hold { version, _handle: handle, _guard: Box::new(guard()) };
        Ok(Self { adapter: Some(Arc::new(hold)), ..self.clone() })
    }

    pub(crate) fn adapter(&self) -> Option<&AdapterVersion> {
        self.adapter.as_ref().map(|hold| &hold.version)
    }

    /// Has its shards use only a part of their `threads` while other engines step on these `cores`.
    pub fn share_cores(&self, cores: Cores, threads: usize) {
        _ = self.commands.send(Command::ShareCores(CoreClaim::new(cores, threads)));
    }

    /// How many blocks of the KV cache hold memory, and how many it may use.
    pub fn cache_blocks(&self) -> (usize, usize) {
        *self.shared.cache_blocks.lock()
    }

    /// Lets a KV cache on the CPU use this many `blocks`: no fewer than at first, and no more than its shards have. Its
    /// memory is given back if it `empties`, or holds more than that.
    pub fn resize_cache(&self, blocks: usize, empties: bool) {
        _ = self.commands.send(Command::ResizeCache { blocks, empties });
    }

    /// How often the shards have gone on serving once a request that may have crashed them was gone.
    pub fn recoveries(&self) -> u64 {
        self.shared.recoveries.load(Ordering::Relaxed)
    }

    /// Fails the requests that it has now with this `reason`.
    pub fn fail_open(&self, reason: &str) {
        self.shared.clients.fail_all(&Error::Unavailable(reason.into()));
    }

    /// Fails every request with this `reason`, and all that come later, whatever the loop is waiting for. Returns how
    /// many there were.
    pub fn abort_all(&self, reason: &str) -> usize {
        self.shared.clients.abort_all(Error::Unavailable(reason.into()))
    }

    pub(crate) fn has_shards(&self) -> bool {
        self.shared.has_shards.load(Ordering::Relaxed)
    }

    /// Counts an input of so many `tokens` for the call's key, and returns what counts the rest.
    pub(crate) fn count_input(&self, tokens: usize) -> TokenCounter {
        let _model = self.model.enter();
        self.call.count_input(tokens)
    }

    pub(crate) fn submit(&self, mut request: Request, grammar: Option<Box<dyn GrammarMatcher>>) -> RequestHandle {
        let commands = self.commands.clone();
        let wake = move || _ = commands.send(Command::MaskReady);
        let grammar = grammar
            .map(|matcher| self.masks.offload(self.call.owner().call, matcher, self.options.speculation.tokens, wake));
        request.cache_salt = self.call.cache_salt(request.cache_salt.take());
        request.adapter = self.adapter().map(|version| version.id);
        // One step may bring a token for each choice, or all of a beam search's tokens.
        let burst = if request.search.beams() > 1 { request.max_new_tokens } else { request.search.choices() as usize };
        self.enqueue(burst, |id| Command::Generate(id, self.call.owner(), request, grammar))
    }

    /// A vector for each input, from a model that classifies or embeds.
    pub(crate) async fn pool(&self, mut inputs: Vec<PoolingInput>) -> Result<Vec<Vec<f32>>, Error> {
        inputs.iter_mut().for_each(|input| input.adapter = self.adapter().map(|version| version.id));
        if inputs.is_empty() {
            return Ok(Vec::new());
        }
        match self.enqueue(1, |id| Command::Pool(id, self.call.owner(), inputs)).next().await? {
            Event::Pooled(vectors) => Ok(vectors),
            Event::Failed(failure) => Err(failure.into()),
            event => unreachable!("a pooling request got {event:?}"),
        }
    }

    /// `burst` is the most tokens or lists of vectors that one step may bring the request.
    fn enqueue(&self, burst: usize, command: impl FnOnce(RequestId) -> Command) -> RequestHandle {
        // Besides those, the channel holds the start, the prompt's logprobs and an error.
        let capacity = self.options.unread_tokens.get().saturating_add(burst + 3).min(Semaphore::MAX_PERMITS);
        let (sender, events) = channel(capacity);
        let id = self.shared.next_id.fetch_add(1, Ordering::Relaxed);
        if self.shared.clients.add(id, sender, Account::current().map(|account| account.hold_anyway(0))) {
            let _model = self.model.enter();
            self::metrics::note_arrival();
            _ = self.commands.send(command(id));
        }
        RequestHandle {
            id,
            commands: self.commands.clone(),
            _open: self.activity.open(),
            _adapter: self.adapter.clone(),
            events,
        }
    }
}

impl RequestHandle {
    pub(crate) async fn next(&mut self) -> Result<Event, Error> {
        self.events.recv().await.ok_or(Error::Incomplete)?
    }

    pub(crate) fn stop_choice(&self, choice: u32) {
        _ = self.commands.send(Command::StopChoice(self.id, choice));
    }
}

impl Drop for RequestHandle {
    fn drop(&mut self) {
        _ = self.commands.send(Command::Cancel(self.id));
    }
}
