//! The one owner of a device's memory. A model is loaded only once the owner has room for its weights and its share, so
//! all of them together stay within the total.

use std::time::{Duration, Instant};

use futures::future::select_all;
use indicatif::HumanBytes;
use penstock_protocol::LoadError;
use penstock_router::engine::Engine;
use tokio::sync::{Mutex, watch};
use tokio::time::timeout;

use super::division::{self, Needs};

/// How long a model waits for a busy one to give way.
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Owner {
    total: usize,
    level: usize,
    /// One for each of the server's models, on whatever device.
    accounts: watch::Sender<Vec<Account>>,
    /// Models get room in the order in which they asked, so one that has given way cannot take it straight back.
    queue: Mutex<()>,
}

#[derive(Clone, Default)]
struct Account {
    /// The weights and the share. It is zero for a model that has no share here.
    size: usize,
    /// The room of a model that stays loaded is kept for it, even while it has failed.
    stays_loaded: bool,
    has_room: bool,
    /// It is here while the model is loaded.
    engine: Option<Engine>,
    cache: Option<Lendable>,
    must_leave: bool,
}

/// A KV cache that may borrow and lend.
#[derive(Clone, Copy)]
pub struct Lendable {
    pub block_bytes: usize,
    /// The blocks that it can always have, and the most that it would use.
    pub share: usize,
    pub most: usize,
    /// When it last lost what it held because a loan was called in.
    pub recalled: Option<Instant>,
}

impl Owner {
    /// `needs` are those of the models that could be checked at the start, out of so many `models`.
    pub fn new(total: usize, models: usize, needs: impl IntoIterator<Item = Needs>) -> Self {
        let accounts = watch::Sender::new(vec![Account::default(); models]);
        Self { total, level: division::level(needs, total), accounts, queue: Mutex::default() }
    }

    /// Gives the model at this `place` its share, out of what the others' leave.
    pub fn share(&self, place: usize, needs: Needs) -> Result<usize, LoadError> {
        let mut outcome = Ok(0);
        self.accounts.send_modify(|accounts| {
            accounts[place] = Account::default();
            let sizes = |stays: bool| accounts.iter().filter(move |it| it.stays_loaded == stays).map(|it| it.size);
            let largest_leaving = sizes(false).max().filter(|_| needs.stays_loaded).unwrap_or(0);
            let left = self.total.saturating_sub(sizes(true).sum::<usize>() + largest_leaving);
            let share = needs.share_at(self.level).min(left.saturating_sub(needs.fixed));
            if needs.fixed + needs.least_share > left {
                return outcome = Err(self.no_room(needs.fixed + needs.least_share, left));
            }
            accounts[place] =
                Account { size: needs.fixed + share, stays_loaded: needs.stays_loaded, ..Account::default() };
            outcome = Ok(share);
        });
        outcome
    }

    fn no_room(&self, needed: usize, left: usize) -> LoadError {
        let [needed, left, total] = [needed, left, self.total].map(|bytes| HumanBytes(bytes as u64));
        LoadError::new(
            format!("it needs {needed} for its weights and cache, and the other models leave {left} of {total}"),
            "Let large models take turns with --load-on-demand, quantize them, lower --max-batch-total-tokens, or give \
             the server more memory.",
        )
    }

    /// Makes room for the model, by unloading the others that have been idle longest. Returns false if they stay busy.
    pub async fn admit(&self, place: usize) -> bool {
        if self.accounts.borrow()[place].stays_loaded && self.take_room(place) {
            return true;
        }
        let waiting = async {
            let (_turn, mut changes) = (self.queue.lock().await, self.accounts.subscribe());
            while !self.take_room(place) {
                let accounts = changes.borrow_and_update().clone();
                // One that is on its way out may leave enough.
                let is_any_leaving = accounts.iter().any(|account| account.must_leave);
                tokio::select! {
                    _ = changes.changed() => {}
                    Some(idle) = longest_idle(&accounts), if !is_any_leaving => {
                        self.accounts.send_modify(|accounts| accounts[idle].must_leave = accounts[idle].has_room);
                    }
                }
            }
        };
        timeout(PATIENCE, waiting).await.is_ok()
    }

    fn take_room(&self, place: usize) -> bool {
        self.accounts.send_if_modified(|accounts| {
            let counts = |(other, it): &(usize, &Account)| *other == place || it.has_room || it.stays_loaded;
            let taken: usize = accounts.iter().enumerate().filter(counts).map(|(_, it)| it.size).sum();
            accounts[place].has_room = taken <= self.total;
            accounts[place].has_room
        })
    }

    /// Notes that the model has been loaded into its room.
    pub fn note_loaded(&self, place: usize, engine: Engine, cache: Option<Lendable>) {
        self.accounts.send_modify(|accounts| (accounts[place].engine, accounts[place].cache) = (Some(engine), cache));
    }

    /// Waits until a loaded model has less of a KV cache than it would use.
    pub async fn borrower(&self) {
        let borrows = |account: &Account| account.cache.is_some_and(|cache| cache.most > cache.share);
        _ = self.accounts.subscribe().wait_for(|accounts| accounts.iter().any(borrows)).await;
    }

    /// The memory that no model has room in, and the loaded models' KV caches, each with its place.
    pub fn caches(&self) -> (usize, Vec<(usize, Engine, Lendable)>) {
        let accounts = self.accounts.borrow();
        let taken = accounts.iter().filter(|it| it.has_room || it.stays_loaded).map(|it| it.size).sum();
        (
            self.total.saturating_sub(taken),
            accounts
                .iter()
                .enumerate()
                .filter_map(|(place, it)| Some((place, it.engine.clone()?, it.cache?)))
                .collect(),
        )
    }

    pub fn note_recall(&self, place: usize) {
        self.accounts.send_modify(|all| all[place].cache.iter_mut().for_each(|it| it.recalled = Some(Instant::now())));
    }

    /// Waits until another model needs this one's room.
    pub async fn eviction(&self, place: usize) {
        _ = self.accounts.subscribe().wait_for(|accounts| accounts[place].must_leave).await;
    }

    /// Takes back the room of a model whose shards have ended.
    pub fn release(&self, place: usize) {
        self.accounts.send_modify(|accounts| {
            let Account { size, stays_loaded, .. } = accounts[place];
            accounts[place] = Account { size, stays_loaded, ..Account::default() };
        });
    }
}

/// Waits until a model that may be unloaded is idle, and returns the place of the one that has been so longest.
async fn longest_idle(accounts: &[Account]) -> Option<usize> {
    let leaving = accounts.iter().enumerate().filter(|(_, account)| !account.stays_loaded);
    let mut loaded: Vec<(usize, &Engine)> =
        leaving.filter_map(|(place, it)| Some((place, it.engine.as_ref()?))).collect();
    loaded.sort_by_cached_key(|(_, engine)| engine.activity.idle_since());
    let waits = loaded
        .iter()
        .map(|&(place, engine)| Box::pin(async move { (engine.activity.idle_for(Duration::ZERO).await, place).1 }));
    if loaded.is_empty() { None } else { Some(select_all(waits).await.0) }
}
