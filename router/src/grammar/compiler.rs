//! Compiles grammars for one model's vocabulary, within limits on time and memory, and keeps the latest.

use std::collections::VecDeque;
use std::process::Command;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use llguidance::earley::SlicedBiasComputer;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{CancellationHandle, ParserFactory};
use parking_lot::Mutex;
use penstock_protocol::Token;
use penstock_tokenizer::Tokenizer;
use tokio::sync::{OnceCell, oneshot};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::Constraint;
use super::build::{self, Compiled, STACK_BYTES};
use super::embedded::Expanded;
use super::trial::{Ending, Outline, Trial, is_plain};
use crate::budget::{Account, Kind, Work};
use crate::error::{Error, require};

/// A grammar is first given what nearly all need, in a lane of its own. So those never wait for the few that need more.
/// The time is the processor's, since a busy machine does not make a grammar slow.
const QUICK_TIME: Duration = Duration::from_millis(300);
const QUICK_MEMORY: usize = 16 << 20;
const MOST_MEMORY: usize = 256 << 20;
/// A slow grammar waits for its turn this many times as long as it may then take.
const TURNS_WAITED: u32 = 4;
/// About the memory of a compiled grammar, apart from its lexer, for each byte of its rules.
const RULE_COST: usize = 32;
const KEPT: usize = 64;
const KEPT_BYTES: usize = 64 << 20;

/// How long a schema or a pattern may be, and how long it may take to compile.
#[derive(Clone, Copy)]
pub struct GrammarLimits {
    pub bytes: usize,
    pub time: Duration,
    /// Makes the command for a process that calls [`serve_trial`](super::serve_trial). Without it, a compilation that is
    /// past its limits runs on to its end.
    pub trial: Option<fn() -> Command>,
}

/// Requests that come with the same grammar at once wait for one compilation. An error goes on from the field's name.
type Verdict = Arc<OnceCell<Result<Arc<Compiled>, String>>>;

pub(crate) struct Compiler {
    tokenizer: Arc<Tokenizer>,
    size: usize,
    end_tokens: Vec<Token>,
    limits: GrammarLimits,
    /// It is built for the first grammar, since most servers never get one.
    vocabulary: Arc<OnceLock<Result<Vocabulary, String>>>,
    /// The grammars by their rules, the most recently used first.
    kept: Mutex<VecDeque<(Arc<str>, Verdict)>>,
}

/// Who asks for a grammar.
#[derive(Clone, Copy)]
pub(crate) struct Asker<'a> {
    pub(crate) account: &'a Account,
    /// Whether it waits for as long as its turn takes, rather than being refused.
    pub(crate) waits: bool,
}

#[derive(Clone)]
struct Vocabulary {
    factory: Arc<ParserFactory>,
    outline: Arc<Outline>,
}

/// What an attempt to compile a grammar is given.
#[derive(Clone, Copy, PartialEq)]
enum Effort {
    Quick,
    Full,
}

impl Effort {
    fn memory(self) -> usize {
        match self {
            Self::Quick => QUICK_MEMORY,
            Self::Full => MOST_MEMORY,
        }
    }
}

enum Attempt {
    Ended(Result<Arc<Compiled>, String>),
    OutOfTime,
    OutOfMemory,
}

impl Compiler {
    pub(crate) fn new(tokenizer: Arc<Tokenizer>, size: usize, ends: &[Token], limits: GrammarLimits) -> Self {
        let end_tokens = ends.iter().copied().filter(|&token| (token as usize) < size).collect();
        Self { tokenizer, size, end_tokens, limits, vocabulary: Arc::default(), kept: Mutex::default() }
    }

    /// Compiles `constraint`, or else the first of its fallbacks that can be. `opens` says whether the output begins a
    /// text.
    pub(crate) async fn compile(
        &self,
        constraint: &Constraint,
        opens: bool,
        asker: Asker<'_>,
    ) -> Result<Arc<Compiled>, Error> {
        let mut constraint = constraint.clone();
        loop {
            match (self.compile_exactly(&constraint, opens, asker).await, constraint.fallback) {
                (Err(Error::Invalid { .. }), Some(fallback)) => {
                    let tokenizer = self.tokenizer.clone();
                    constraint = asker.account.run(QUICK_MEMORY, move || fallback(&tokenizer)).await?;
                }
                (result, _) => return result,
            }
        }
    }

    async fn compile_exactly(
        &self,
        constraint: &Constraint,
        opens: bool,
        asker: Asker<'_>,
    ) -> Result<Arc<Compiled>, Error> {
        let (most, given) = (self.limits.bytes, constraint.rules.len());
        require(constraint.field, Some(given), ..=most, format_args!("at most {most} bytes (--max-schema-bytes)"))?;
        // Such a tokenizer writes a text's first word with a space before it, and drops that when it decodes.
        let space = if constraint.may_begin_with_marker { "\" \"? " } else { "\" \" " };
        let space = if opens && self.tokenizer.drops_first_space() { space } else { "" };
        let rules: Arc<str> = format!("start: {space}answer\n{}", constraint.rules).into();
        let verdict = self.verdict_on(&rules);
        let compiled = verdict.get_or_try_init(|| self.compile_within_limits(&rules, asker)).await.cloned();
        self.trim();
        compiled?.map_err(|reason| Error::invalid(constraint.field, reason))
    }

    fn verdict_on(&self, rules: &Arc<str>) -> Verdict {
        let mut kept = self.kept.lock();
        let known = kept.iter().position(|(known, _)| known == rules).and_then(|index| kept.remove(index));
        kept.push_front(known.unwrap_or_else(|| (rules.clone(), Verdict::default())));
        kept.truncate(KEPT);
        kept[0].1.clone()
    }

    /// A refusal is not kept, since a grammar that ran out of time on a busy machine may compile later.
    fn trim(&self) {
        let mut room = KEPT_BYTES;
        self.kept.lock().retain(|(rules, verdict)| match verdict.get() {
            Some(Ok(compiled)) => {
                room.checked_sub(compiled.bytes + RULE_COST * rules.len()).map(|left| room = left).is_some()
            }
            Some(Err(_)) => false,
            None => Arc::strong_count(verdict) > 1,
        });
    }

    async fn compile_within_limits(
        &self,
        rules: &Arc<str>,
        asker: Asker<'_>,
    ) -> Result<Result<Arc<Compiled>, String>, Error> {
        let vocabulary = match self.vocabulary().await? {
            Ok(vocabulary) => vocabulary,
            Err(reason) => return Ok(Err(reason)),
        };
        let (time, work) = (self.limits.time, asker.account.work(Kind::QuickGrammar, QUICK_MEMORY).await);
        let mut attempt = self.attempt(&vocabulary, rules, work, Effort::Quick).await?;
        if !matches!(attempt, Attempt::Ended(_)) {
            let busy = |_| Error::Busy("other requests' slow grammars are being compiled; ask again later".into());
            let patience = if asker.waits { Duration::MAX } else { time.saturating_mul(TURNS_WAITED) };
            let work = timeout(patience, asker.account.work(Kind::SlowGrammar, MOST_MEMORY)).await.map_err(busy)?;
            attempt = self.attempt(&vocabulary, rules, work, Effort::Full).await?;
        }
        Ok(match attempt {
            Attempt::Ended(result) => result,
            Attempt::OutOfTime => Err(format!("takes over {time:?} to compile (--grammar-timeout); make it simpler")),
            Attempt::OutOfMemory => Err(format!("takes over {} MiB to compile; make it simpler", MOST_MEMORY >> 20)),
        })
    }

    async fn vocabulary(&self) -> Result<Result<Vocabulary, String>, Error> {
        if let Some(known) = self.vocabulary.get() {
            return Ok(known.clone());
        }
        // The thread fills the cell, so that its work is not done again if its client leaves.
        let (cell, tokenizer, size, ends) =
            (self.vocabulary.clone(), self.tokenizer.clone(), self.size, self.end_tokens.clone());
        Ok(spawn_blocking(move || cell.get_or_init(|| Vocabulary::read(&tokenizer, size, &ends)).clone()).await?)
    }

    /// The trial gets the attempt's time, and then so does the router's own compilation. A plain grammar's first attempt
    /// has no trial.
    async fn attempt(
        &self,
        Vocabulary { factory, outline }: &Vocabulary,
        rules: &Arc<str>,
        work: Work,
        effort: Effort,
    ) -> Result<Attempt, Error> {
        let interrupted = |error| Error::Busy(format!("the server could not compile the grammar: {error}; ask again"));
        let mut passed = None;
        if let Some(command) = self.limits.trial.filter(|_| effort == Effort::Full || !is_plain(rules)) {
            // A list that grows asks for up to twice the memory that it touches.
            let memory = 2 * effort.memory();
            let trial = Trial { rules: rules.clone(), vocabulary: outline.clone(), memory };
            let child = Trial::spawn(command()).map_err(interrupted)?;
            let process = child.id().map(|id| format!("/proc/{id}/stat"));
            let ending = self.in_time(trial.run(child), effort, || process.clone()).await;
            match ending.transpose().map_err(interrupted)? {
                Some(Ending::Verdict(Ok(expanded))) => passed = Some(expanded),
                Some(Ending::Verdict(Err(reason))) => return Ok(Attempt::Ended(Err(reason))),
                Some(Ending::OutOfMemory) => return Ok(Attempt::OutOfMemory),
                None => return Ok(Attempt::OutOfTime),
            }
        }
        let ((sender, result), stop) = (oneshot::channel(), StopOnDrop::default());
        let (factory, rules, signal) = (factory.clone(), rules.clone(), stop.0.clone());
        let thread = std::thread::Builder::new().name("grammar".into()).stack_size(STACK_BYTES);
        let job = move || {
            signal.lock().thread = Some(rustix::thread::gettid().as_raw_pid());
            let compiled = compile(&factory, &rules, passed, |handle| signal.lock().watch(handle));
            drop(work);
            _ = sender.send(compiled.map(Arc::new));
        };
        thread.spawn(job).map_err(interrupted)?;
        let thread = || stop.0.lock().thread.map(|id| format!("/proc/self/task/{id}/stat"));
        Ok(match self.in_time(result, effort, thread).await {
            Some(result) => Attempt::Ended(result.unwrap_or_else(|_| Err("cannot be compiled".into()))),
            None => Attempt::OutOfTime,
        })
    }

    /// Waits for `work` until --grammar-timeout, or in a quick attempt until the `stat` file of its process or thread shows
    /// that it has had its time.
    async fn in_time<T>(
        &self,
        work: impl Future<Output = T>,
        effort: Effort,
        stat: impl Fn() -> Option<String>,
    ) -> Option<T> {
        let spent = async {
            while stat().and_then(|path| processor_time(&path)).is_none_or(|time| time < QUICK_TIME) {
                sleep(QUICK_TIME / 4).await;
            }
        };
        tokio::select! {
            biased;
            ended = timeout(self.limits.time, work) => ended.ok(),
            () = spent, if effort == Effort::Quick => None,
        }
    }
}

fn processor_time(stat: &str) -> Option<Duration> {
    let stat = std::fs::read_to_string(stat).ok()?;
    // After the name, the twelfth and thirteenth fields are the user's and the kernel's time, in hundredths of a second.
    let ticks = stat.rsplit_once(") ")?.1.split(' ').skip(11).take(2).map(|field| field.parse::<u64>().ok());
    Some(Duration::from_millis(10 * ticks.sum::<Option<u64>>()?))
}

/// Compiles `rules`, or what a trial that they have `passed` has made of them.
pub(super) fn compile(
    factory: &ParserFactory,
    rules: &str,
    passed: Option<Expanded>,
    watch: impl FnOnce(CancellationHandle),
) -> Result<Compiled, String> {
    let (parser, Expanded { has_lark, notes, .. }) = match passed {
        Some(expanded) => (build::parser(factory, expanded.grammar.clone(), expanded.has_lark)?, expanded),
        None => build::translate(factory, rules).map(|(expanded, parser)| (parser, expanded))?,
    };
    notes.iter().for_each(|note| tracing::info!("{note}"));
    build::start(parser, has_lark, watch)
}

/// Stops a compilation's first mask, whether or not that has begun.
#[derive(Default)]
struct StopOnDrop(Arc<Mutex<Signal>>);

#[derive(Default)]
struct Signal {
    is_stopped: bool,
    handle: Option<CancellationHandle>,
    /// The id of the thread that compiles.
    thread: Option<i32>,
}

impl Signal {
    fn watch(&mut self, handle: CancellationHandle) {
        if self.is_stopped { handle.cancel() } else { self.handle = Some(handle) }
    }
}

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        let mut signal = self.0.lock();
        signal.is_stopped = true;
        signal.handle.iter().for_each(CancellationHandle::cancel);
    }
}

impl Vocabulary {
    fn read(tokenizer: &Tokenizer, size: usize, end_tokens: &[Token]) -> Result<Self, String> {
        let &end_token = end_tokens.first().ok_or("needs a model that has an end token, and this one names none")?;
        let is_special = |token: Token| tokenizer.is_special(token) || end_tokens.contains(&token);
        let bytes_of = |token: Token| {
            let marker = is_special(token).then_some(TokTrie::SPECIAL_TOKEN_MARKER);
            Ok(marker.into_iter().chain(tokenizer.bytes_of(token)?).collect())
        };
        let words: tokenizers::Result<Vec<Vec<u8>>> = (0..size as Token).map(bytes_of).collect();
        let unusable = |error: &dyn std::fmt::Display| format!("cannot be used with this model's tokenizer: {error}");
        let words = words.map_err(|error| unusable(&error))?;
        let trie = TokTrie::from(&TokRxInfo::new(size as u32, end_token), &words);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(end_tokens)));
        let factory = build::factory(&tokens, &SlicedBiasComputer::general_slices()).map_err(|it| unusable(&it))?;
        let special = (0..).zip(words).filter(|&(token, _)| is_special(token)).collect();
        Ok(Self { factory: Arc::new(factory), outline: Arc::new(Outline { size, end_token, special }) })
    }
}
