//! Limits how many records are in the engine at once.

use std::collections::HashMap;
use std::sync::Arc;

use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::reply::{Replies, Reply};
use crate::budget::{Account, Held};
use crate::error::Error;
use crate::service::Service;

/// A round has this many texts for each slot, so that the slots are seldom idle at its end.
const ROUND: usize = 32;
/// Reading a round's records waits its turn as work of this many bytes for each that the call holds.
const READING_COST: usize = 4;

/// The slots that the records of all of a key's calls share. They are half of the concurrent requests, so that other clients are
/// not refused.
#[derive(Clone)]
pub(super) struct SharedSlots {
    slots: Arc<Semaphore>,
    size: usize,
}

/// One call's access to the shared slots. No more of its records wait than there are slots, so calls take turns.
pub(super) struct Window {
    share: SharedSlots,
    own: Semaphore,
}

/// The shared slots, by a model's name and an API key. Records that wait for their key's limit hold up no other key's.
#[derive(Clone, Default)]
pub(super) struct SlotsByModel(Arc<Mutex<HashMap<(String, u64), SharedSlots>>>);

impl SlotsByModel {
    pub(super) fn of(&self, service: &Service) -> SharedSlots {
        let holder = (service.names[0].clone(), service.engine.call.owner().key);
        self.0.lock().entry(holder).or_insert_with(|| SharedSlots::of(service)).clone()
    }
}

impl SharedSlots {
    fn of(service: &Service) -> Self {
        let size = (service.validator.limits.concurrent_requests / 2).clamp(1, Semaphore::MAX_PERMITS / ROUND);
        Self { slots: Arc::new(Semaphore::new(size)), size }
    }

    pub(super) fn window(&self) -> Window {
        Window { share: self.clone(), own: Semaphore::new(self.size) }
    }
}

impl Window {
    pub(super) async fn enter(&self) -> [Option<SemaphorePermit<'_>>; 2] {
        [self.own.acquire().await.ok(), self.share.slots.acquire().await.ok()]
    }

    pub(super) fn round(&self) -> usize {
        ROUND * self.share.size
    }
}

/// Runs `answers`, each with its count of texts, in rounds of about `size` texts. That bounds memory, and since replies
/// leave only between rounds, a caller that reads slowly holds no slot.
pub(super) fn in_rounds<F>(
    answers: impl Iterator<Item = (usize, F)> + Send + 'static,
    size: usize,
    account: Account,
) -> Replies
where
    F: Future<Output = Result<Reply, Error>> + Send + 'static,
{
    let rounds = stream::try_unfold((answers, account), move |(mut answers, account)| async move {
        // Rounds of bad records would otherwise never let another task have the thread.
        tokio::task::yield_now().await;
        account.step_aside(READING_COST * account.held()).await;
        let (mut round, mut texts) = (Vec::new(), 0);
        while texts < size
            && let Some((count, answer)) = answers.next()
        {
            texts += count;
            round.push(held(answer, &account));
        }
        let replies = try_join_all(round).await?;
        account.step_aside_to_reply(0).await;
        Ok::<_, Error>((!replies.is_empty()).then_some((replies, (answers, account))))
    });
    rounds.map_ok(|replies| stream::iter(replies).map(|(reply, _)| Ok(reply))).try_flatten().boxed()
}

/// A reply waits for the rest of its round, and meanwhile counts against the budget.
async fn held(answer: impl Future<Output = Result<Reply, Error>>, account: &Account) -> Result<(Reply, Held), Error> {
    let reply = answer.await?;
    account.hold(reply.memory()).map(|held| (reply, held))
}
