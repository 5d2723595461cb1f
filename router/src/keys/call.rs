//! One HTTP request as the shares and the limits see it, however many prompts, choices or records it has.

use std::num::NonZeroU16;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use metrics::{Counter, counter};
use parking_lot::Mutex;
use penstock_scheduler::Owner;

use super::key::Key;
use super::limits::Reached;
use crate::error::Error;

/// Its clones stand for the same request. The default stands for all that is asked inside the process.
#[derive(Clone, Default)]
pub(crate) struct Call {
    number: u64,
    key: Option<Arc<Key>>,
    open: Arc<Mutex<Weak<Open>>>,
}

/// While this lives, its call counts among the key's concurrent requests. The handler and the call's slots hold it, so it
/// is gone before the client sees the end of the reply, and a client that sends one request at a time is never refused.
pub(crate) struct Open(Option<Arc<Key>>);

impl Drop for Open {
    fn drop(&mut self) {
        self.0.iter().for_each(|key| key.usage.lock().open -= 1);
    }
}

impl Call {
    /// A request with this `key`, or to a server without keys.
    pub(crate) fn new(key: Option<Arc<Key>>) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self { number: NEXT.fetch_add(1, Ordering::Relaxed), key, open: Arc::default() }
    }

    pub(crate) fn key(&self) -> Option<&Arc<Key>> {
        self.key.as_ref()
    }

    pub(crate) fn owner(&self) -> Owner {
        let of = |key: &Arc<Key>| Owner {
            key: key.number,
            weight: key.settings.weight.unwrap_or(NonZeroU16::MIN),
            call: self.number,
        };
        self.key.as_ref().map_or(Owner::anonymous(self.number), of)
    }

    /// Counts the request against its key's limits, or says which one refuses it and when to try again.
    pub(crate) fn begin(&self) -> Result<Arc<Open>, (Error, Duration)> {
        if let Some(key) = &self.key {
            let opened = key.usage.lock().open_request(Instant::now());
            opened.map_err(|Reached { field, limit, wait }| {
                counter!("penstock_key_limited_requests", "key" => key.name.clone(), "limit" => field).increment(1);
                let (name, seconds) = (&key.name, wait.as_secs() + 1);
                let reason =
                    format!("the API key `{name}` has reached its `{field}` of {limit}; try again in {seconds} s");
                (Error::Busy(reason), Duration::from_secs(seconds))
            })?;
        }
        let open = Arc::new(Open(self.key.clone()));
        *self.open.lock() = Arc::downgrade(&open);
        Ok(open)
    }

    /// Keeps a request that has begun among the concurrent ones. One that answers in rounds comes back for each.
    pub(crate) fn keep_open(&self) -> Arc<Open> {
        let mut weak = self.open.lock();
        weak.upgrade().unwrap_or_else(|| {
            self.key.iter().for_each(|key| key.usage.lock().open += 1);
            let open = Arc::new(Open(self.key.clone()));
            *weak = Arc::downgrade(&open);
            open
        })
    }

    /// Waits while the key has used up its tokens a minute. That paces a request with very many records.
    pub(crate) async fn wait_for_tokens(&self) {
        while let Some(Reached { wait, .. }) =
            self.key.as_ref().and_then(|it| it.usage.lock().check_tokens(Instant::now()))
        {
            // The file may raise the limit meanwhile.
            tokio::time::sleep(wait.min(Duration::from_secs(1))).await;
        }
    }

    /// Call it before a 429 is sent. A client that asks again at once, over and over, would take the processor from other
    /// keys' requests, so it is made to wait the second that `Retry-After` asks for.
    pub(crate) async fn pace_refusal(&self) {
        if let Some(_delayed) = self.key.as_ref().and_then(|key| key.usage.lock().note_refusal(Instant::now())) {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    /// The salt that keeps the request within its key's prefix cache, whatever salt the client has `asked` for.
    pub(crate) fn cache_salt(&self, asked: Option<String>) -> Option<String> {
        let Some(key) = &self.key else { return asked };
        // No name has a space, so the first one always ends the name.
        Some(format!("{} {}", key.settings.cache.as_ref().unwrap_or(&key.name), asked.unwrap_or_default()))
    }

    /// Counts an input of so many `tokens` for the key, and returns what counts the rest.
    pub(crate) fn count_input(&self, tokens: usize) -> TokenCounter {
        let counter = |name: &'static str| match &self.key {
            Some(key) => counter!(name, "key" => key.name.clone()),
            None => Counter::noop(),
        };
        let [cached, generated] = ["penstock_key_prefix_hit_tokens", "penstock_key_generated_tokens"].map(counter);
        counter("penstock_key_prompt_tokens").increment(tokens as u64);
        let counter = TokenCounter { key: self.key.clone(), cached, generated };
        counter.take(tokens);
        counter
    }
}

/// Counts one generation's tokens for its key, in the metrics and against the limit.
pub(crate) struct TokenCounter {
    key: Option<Arc<Key>>,
    cached: Counter,
    generated: Counter,
}

impl TokenCounter {
    fn take(&self, tokens: usize) {
        if let Some(key) = &self.key {
            key.usage.lock().take_tokens(tokens, Instant::now());
        }
    }

    pub(crate) fn count_cached(&self, tokens: usize) {
        self.cached.increment(tokens as u64);
    }

    pub(crate) fn count_output(&self) {
        self.generated.increment(1);
        self.take(1);
    }
}
