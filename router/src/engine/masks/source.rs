//! A sequence's grammar as the step loop sees it: every use of the matcher is a task for the pool.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::time::Duration;

use parking_lot::Mutex;
use penstock_protocol::{Mask, Token};
use penstock_scheduler::{GrammarError, GrammarMatcher, MaskSource};

use super::pool::{MaskPool, Queue, Task};

struct Offloaded {
    queue: Arc<Queue>,
    /// This counts it among the [call's sequences](Queue::sequences).
    siblings: Arc<()>,
    /// Only tasks lock it. A fork's is empty until its first task has run.
    state: Arc<Mutex<Option<State>>>,
    /// Tasks skip their work once this is gone.
    alive: Arc<()>,
    /// The length of the output that the tasks have been told of, and what follows that.
    told: usize,
    next: Option<Answer<Result<Next, GrammarError>>>,
    drafted: Option<Answer<Vec<Mask>>>,
    /// How many forced tokens to find along with the next mask. It is as many as were wanted after the last token.
    wanted_forced: usize,
}

#[derive(Clone)]
struct State {
    matcher: Box<dyn GrammarMatcher>,
    output: Vec<Token>,
}

struct Next {
    mask: Mask,
    /// If not, the mask serves only to cut a draft short.
    forbids: bool,
    forced: Vec<Token>,
}

struct Answer<T> {
    receiver: Receiver<T>,
    /// The error is that of a task which has panicked.
    value: Option<Result<T, GrammarError>>,
}

impl MaskPool {
    /// Drafts have up to `draft_tokens`. `wake` is called when a mask is ready that a sequence has sat out for.
    pub(in crate::engine) fn offload(
        &self,
        call: u64,
        matcher: Box<dyn GrammarMatcher>,
        draft_tokens: usize,
        wake: impl Fn() + Send + Sync + 'static,
    ) -> Box<dyn MaskSource> {
        let queue = self.queue(call, Box::new(wake));
        Box::new(Offloaded {
            siblings: queue.sequences.clone(),
            queue,
            state: Arc::new(Mutex::new(Some(State { matcher, output: Vec::new() }))),
            alive: Arc::default(),
            told: 0,
            next: None,
            drafted: None,
            wanted_forced: draft_tokens,
        })
    }
}

impl<T> Answer<T> {
    fn wait(&mut self, patience: impl FnOnce() -> Duration) -> Option<&Result<T, GrammarError>> {
        if self.value.is_none() {
            self.value = match self.receiver.try_recv().or_else(|_| self.receiver.recv_timeout(patience())) {
                Ok(value) => Some(Ok(value)),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => Some(Err(GrammarError::Parser("its parser has failed".into()))),
            };
        }
        self.value.as_ref()
    }
}

impl Offloaded {
    /// Adds the `new` tokens to the output, and then has the pool compute something.
    fn ask<T: Send + 'static>(
        &self,
        new: Vec<Token>,
        one_of: Option<u32>,
        compute: impl FnOnce(&mut State) -> T + Send + 'static,
    ) -> Answer<T> {
        let ((sender, receiver), state, alive) = (sync_channel(1), self.state.clone(), Arc::downgrade(&self.alive));
        let run = move || {
            let Some(state) = &mut *state.lock() else { return };
            state.output.extend(new);
            if alive.strong_count() > 0 {
                _ = sender.send(compute(state));
            }
        };
        self.queue.push(Task { run: Box::new(run), one_of });
        Answer { receiver, value: None }
    }

    /// Begins what follows `output`, unless it has been begun.
    fn begin_next(&mut self, output: &[Token]) {
        if self.next.is_some() && self.told == output.len() {
            return;
        }
        // An output's first token gets no draft.
        let most = if output.is_empty() { 0 } else { std::mem::take(&mut self.wanted_forced) };
        let compute = move |State { matcher, output }: &mut State| {
            let (forbids, mask) = (matcher.may_forbid(output, 0), matcher.allowed(output)?);
            Ok(Next { mask, forbids, forced: if most > 0 { matcher.forced(output, most) } else { Vec::new() } })
        };
        let sequences = Arc::strong_count(&self.siblings) as u32 - 1;
        self.next = Some(self.ask(output[self.told..].to_vec(), Some(sequences), compute));
        (self.told, self.drafted) = (output.len(), None);
    }

    fn next(&mut self, patience: impl FnOnce(&Queue) -> Duration) -> Option<Result<&Next, GrammarError>> {
        let answer = self.next.as_mut()?.wait(|| patience(&self.queue))?;
        Some(answer.as_ref().and_then(Result::as_ref).map_err(Clone::clone))
    }
}

impl MaskSource for Offloaded {
    fn fork(&self) -> Box<dyn MaskSource> {
        let (parent, state) = (self.state.clone(), Arc::<Mutex<Option<State>>>::default());
        let own = state.clone();
        self.queue.push(Task { run: Box::new(move || own.lock().clone_from(&parent.lock())), one_of: None });
        Box::new(Self {
            queue: self.queue.clone(),
            siblings: self.siblings.clone(),
            state,
            alive: Arc::default(),
            told: self.told,
            next: None,
            drafted: None,
            wanted_forced: self.wanted_forced,
        })
    }

    fn is_slow(&self) -> bool {
        self.queue.is_slow()
    }

    fn begin(&mut self, output: &[Token], draft: &[Token]) {
        self.begin_next(output);
        let draft = draft.to_vec();
        self.drafted = (!draft.is_empty()).then(|| {
            let compute =
                move |State { matcher, output }: &mut State| matcher.masks(output, &draft).unwrap_or_default();
            self.ask(Vec::new(), None, compute)
        });
    }

    fn is_ready(&mut self, output: &[Token]) -> bool {
        self.begin_next(output);
        if !self.is_slow() {
            return true;
        }
        self.queue.ask_to_be_woken();
        self.next(|_| Duration::ZERO).is_some()
    }

    fn take_masks(&mut self, _: &[Token], draft: &[Token]) -> Option<Result<Vec<Mask>, GrammarError>> {
        let first = match self.next(|queue| queue.patience(true)) {
            Some(Ok(next)) => (next.forbids || !draft.is_empty()).then(|| next.mask.clone()),
            Some(Err(error)) => return Some(Err(error)),
            None => {
                self.queue.note_late();
                return None;
            }
        };
        // Without the masks of its draft, the step verifies none of it.
        let mut drafted = self.drafted.take();
        let all = drafted.as_mut().and_then(|answer| answer.wait(|| self.queue.patience(!self.queue.is_slow())));
        Some(all.cloned().unwrap_or_else(|| Ok(first.into_iter().collect())))
    }

    fn forced(&mut self, output: &[Token], most: usize) -> Vec<Token> {
        self.begin_next(output);
        self.wanted_forced = most;
        let next = self.next(|queue| queue.patience(false)).and_then(Result::ok);
        next.map_or_else(Vec::new, |next| next.forced.iter().take(most).copied().collect())
    }
}

impl Drop for Offloaded {
    /// A matcher may have millions of allocations to free.
    fn drop(&mut self) {
        let state = self.state.clone();
        self.queue.push(Task { run: Box::new(move || drop(state.lock().take())), one_of: None });
    }
}
