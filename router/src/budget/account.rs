//! One request's use of the budget.

use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Poll;

use parking_lot::Mutex;
use tokio::task::{block_in_place, spawn_blocking};

use super::held::KeyId;
use super::{Budget, Kind, Sending, Work};
use crate::error::Error;

/// Memory is taken in these steps, so that a reply's every token does not take the budget's lock.
const PAGE: usize = 4 << 10;
/// Work with no more memory than this takes well under a millisecond. It waits for no turn, and needs no stepping aside.
const TRIFLE: usize = 512 << 10;
const MOST_ECHO_WORK: usize = 4 << 20;

tokio::task_local! {
    static CURRENT: Account;
}

/// Its clones draw for the same request.
#[derive(Clone)]
pub(crate) struct Account(Arc<Inner>);

struct Inner {
    budget: Budget,
    key: KeyId,
    held: AtomicUsize,
    /// This is `None` unless a [`Scope`] runs the request.
    running: Mutex<Option<Running>>,
}

#[derive(Default)]
struct Running {
    kept: Vec<Held>,
    place: Place,
    /// What the code that has stepped aside may use.
    work: Option<Work>,
    /// Whether its reply has begun, so that its client decides when it runs.
    is_streaming: bool,
}

/// Where a request's own code runs.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Place {
    #[default]
    OnTheRuntime,
    AsideNext,
    Aside,
}

/// Held memory, which goes back to the budget when this is dropped.
pub(crate) struct Held {
    account: Account,
    bytes: usize,
}

/// Runs a request's code with its account as the current one. Dropping it frees what the account has kept.
pub(crate) struct Scope(Account);

impl Budget {
    pub(crate) fn open(&self, key: KeyId) -> Account {
        Account(Arc::new(Inner { budget: self.clone(), key, held: AtomicUsize::new(0), running: Mutex::default() }))
    }
}

impl Account {
    /// The account of the request whose handler or stream is running. A thread or a task that it starts has none.
    pub(crate) fn current() -> Option<Self> {
        CURRENT.try_with(Self::clone).ok()
    }

    /// Takes memory that stays in use for as long as a client or the model takes. It never waits: without room the
    /// error is a 429, or a 413 if there never would be any.
    pub(crate) fn hold(&self, bytes: usize) -> Result<Held, Error> {
        let mut held = Held { account: self.clone(), bytes: 0 };
        held.resize(bytes).map(|()| held)
    }

    /// Counts memory that is in use already and cannot be given up, whether or not there is room.
    pub(crate) fn hold_anyway(&self, bytes: usize) -> Held {
        let pages = bytes.next_multiple_of(PAGE);
        self.0.budget.0.held.force(self.0.key, pages);
        self.0.held.fetch_add(pages, Ordering::Relaxed);
        Held { account: self.clone(), bytes }
    }

    /// Refuses at once a request that is going to need more than one may hold.
    pub(crate) fn check_size(&self, bytes: usize) -> Result<(), Error> {
        self.0.budget.0.held.check_size(bytes)
    }

    /// All that it holds now.
    pub(crate) fn held(&self) -> usize {
        self.0.held.load(Ordering::Relaxed)
    }

    /// Waits for the memory for a piece of work. Code that has stepped aside passes its own turn on.
    pub(crate) async fn work(&self, kind: Kind, bytes: usize) -> Work {
        let own = self.with_running(|running| running.work.take_if(|_| running.place == Place::Aside)).flatten();
        self.0.budget.0.work.enter(self.0.key, kind, bytes, own).await
    }

    /// Runs a `job` that needs up to `bytes` meanwhile, in its turn and on a thread that may block. What it returns must
    /// be [held](Account::hold).
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        bytes: usize,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Error> {
        let work = if bytes > TRIFLE { Some(self.work(Kind::Text, bytes).await) } else { None };
        // The work goes along, so that clients who leave cannot pile up jobs without bound.
        Ok(spawn_blocking(move || (job(), work).0).await?)
    }

    /// Lets the caller's code, from here to where it next waits, use `bytes` and block: it runs in its turn, while the
    /// runtime's other tasks move to another thread. So a handler needs no care for the size of what it reads or writes.
    pub(crate) async fn step_aside(&self, bytes: usize) {
        if bytes <= TRIFLE {
            return;
        }
        let has_enough =
            |it: &Running| it.place == Place::AsideNext || it.work.as_ref().is_some_and(|work| work.covers(bytes));
        while let Some((has_enough, is_streaming)) = self.with_running(|it| (has_enough(it), it.is_streaming)) {
            // A stream takes no turn, since a client that stopped reading would keep it.
            let work = if is_streaming || has_enough { None } else { Some(self.work(Kind::Text, bytes).await) };
            let is_aside = self.with_running(|running| {
                running.work = work.or(running.work.take());
                running.place = if running.place == Place::Aside { Place::Aside } else { Place::AsideNext };
                running.place == Place::Aside
            });
            if is_aside != Some(false) {
                return;
            }
            tokio::task::yield_now().await;
        }
    }

    /// Steps aside to write a reply from all that it holds, which takes `bytes` more.
    pub(crate) async fn step_aside_to_reply(&self, bytes: usize) {
        let kept = self.with_running(|running| running.kept.iter().map(Held::bytes).sum()).unwrap_or(0);
        // What is kept is the request, and a reply at most copies that. It may be a file, whose every record replies.
        self.step_aside(bytes + self.held().saturating_sub(kept) + kept.min(MOST_ECHO_WORK)).await;
    }

    /// Refuses a large reply while the key's earlier ones are unread.
    pub(crate) fn check_unread(&self) -> Result<(), Error> {
        self.0.budget.0.unread.check(self.0.key)
    }

    pub(crate) fn begin_sending(&self, bytes: usize) -> Arc<Sending> {
        self.0.budget.0.unread.add(self.0.key, bytes)
    }

    fn with_running<T>(&self, change: impl FnOnce(&mut Running) -> T) -> Option<T> {
        self.0.running.lock().as_mut().map(change)
    }
}

impl Held {
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn grow(&mut self, bytes: usize) -> Result<(), Error> {
        self.resize(self.bytes.saturating_add(bytes))
    }

    /// Making it smaller never fails.
    pub(crate) fn resize(&mut self, bytes: usize) -> Result<(), Error> {
        let Inner { budget, key, held, .. } = &*self.account.0;
        let (old, new) = (self.bytes.next_multiple_of(PAGE), bytes.min(usize::MAX / 4).next_multiple_of(PAGE));
        if new > old {
            budget.0.held.take(*key, new - old, held.load(Ordering::Relaxed) + (new - old))?;
            held.fetch_add(new - old, Ordering::Relaxed);
        } else if new < old {
            budget.0.held.give_back(*key, old - new);
            held.fetch_sub(old - new, Ordering::Relaxed);
        }
        self.bytes = bytes;
        Ok(())
    }

    /// Holds it until the request's handler has returned a whole reply, or its stream has ended.
    pub(crate) fn keep(self) {
        self.account.clone().with_running(|running| running.kept.push(self));
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        _ = self.resize(0);
    }
}

impl Scope {
    pub(crate) fn new(account: Account) -> Self {
        *account.0.running.lock() = Some(Running::default());
        Self(account)
    }

    pub(crate) fn account(&self) -> &Account {
        &self.0
    }

    pub(crate) fn begin_stream(&self) {
        self.0.with_running(|running| running.is_streaming = true);
    }

    /// Polls the request's handler or its stream. The runtime must have several threads.
    pub(crate) fn poll<T>(&self, poll: impl FnOnce() -> Poll<T>) -> Poll<T> {
        let scoped = || CURRENT.sync_scope(self.0.clone(), poll);
        let steps_aside = self.0.with_running(|running| {
            running.place = if running.place == Place::AsideNext { Place::Aside } else { Place::OnTheRuntime };
            running.place == Place::Aside
        });
        if steps_aside != Some(true) {
            return scoped();
        }
        let polled = block_in_place(scoped);
        drop(self.0.with_running(|running| (take(&mut running.place), running.work.take())));
        polled
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        // What it has kept refers to the account, and would otherwise never be dropped.
        let running = self.0.0.running.lock().take();
        drop(running);
    }
}
