//! Tries a grammar in a process of its own first.
//!
//! Nothing can stop llguidance while it builds a parser, and some short grammars take it minutes. A process can be
//! killed, and its memory limited. A parser cannot be sent back, so the router builds one again from a grammar that has
//! passed.

use std::io::{self, BufRead, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::sync::Arc;

use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use penstock_protocol::Token;
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::Child;

use super::build::{self, STACK_BYTES};
use super::embedded::Expanded;

/// Rules up to this size need no trial, unless they have one of these: a user's own grammar, or a keyword that makes
/// llguidance or the lowering compare or combine schemas.
const PLAIN_BYTES: usize = 4 << 10;
const COSTLY: &[&str] = &[r#"{"Grammar":"#, "pattern", "allOf", "oneOf", "multipleOf", r#""not""#, r#""if""#];

/// Whether llguidance's own limits end the compilation of these `rules` within moments, as they do for most requests.
/// Starting a process would then cost more than compiling.
pub(super) fn is_plain(rules: &str) -> bool {
    // A regex that ignores case has its classes folded one character at a time.
    let has_flags = || rules.split("(?").skip(1).any(|group| !group.starts_with(':') && !group.starts_with("s:"));
    rules.len() <= PLAIN_BYTES && !COSTLY.iter().any(|word| rules.contains(word)) && !has_flags()
}

/// All that a grammar can name of a vocabulary.
#[derive(Serialize, Deserialize)]
pub(super) struct Outline {
    pub(super) size: usize,
    pub(super) end_token: Token,
    /// Their bytes begin with llguidance's marker.
    pub(super) special: Vec<(Token, Vec<u8>)>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Trial {
    pub(super) rules: Arc<str>,
    pub(super) vocabulary: Arc<Outline>,
    /// The bytes that it may allocate.
    pub(super) memory: usize,
}

pub(super) enum Ending {
    Verdict(Result<Expanded, String>),
    OutOfMemory,
}

impl Trial {
    /// `command` starts a process that calls [`serve_trial`]. Dropping the child kills it.
    pub(super) fn spawn(command: Command) -> io::Result<Child> {
        let mut command = tokio::process::Command::from(command);
        // In a group of its own it gets no Ctrl-C, after which the server still answers what it has begun.
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).process_group(0).kill_on_drop(true);
        command.spawn()
    }

    /// An error is no fault of the grammar's, as when something else has killed the process.
    pub(super) async fn run(&self, mut child: Child) -> io::Result<Ending> {
        let (mut input, mut output) = child.stdin.take().zip(child.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
        let (mut line, mut answer) = (serde_json::to_vec(self)?, Vec::new());
        line.push(b'\n');
        input.write_all(&line).await?;
        output.read_to_end(&mut answer).await?;
        match child.wait().await? {
            status if status.success() => Ok(Ending::Verdict(serde_json::from_slice(&answer)?)),
            // A failed allocation aborts it, and so does a stack that overflows.
            status if status.signal() == Some(Signal::ABORT.as_raw()) => Ok(Ending::OutOfMemory),
            status => Err(io::Error::other(format!("its process ended with {status}"))),
        }
    }

    fn judge(&self) -> io::Result<Result<Expanded, String>> {
        let Outline { size, end_token, special } = &*self.vocabulary;
        let mut words = vec![Vec::new(); *size];
        special.iter().for_each(|(token, bytes)| words[*token as usize].clone_from(bytes));
        words.extend((0..=u8::MAX).map(|byte| vec![byte]));
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, *end_token), &words);
        let factory = build::factory(&(Arc::new(ApproximateTokEnv::new(trie)) as TokEnv), &[]);
        limit_memory(self.memory)?;
        Ok(factory.and_then(|factory| build::translate(&factory, &self.rules)).map(|(expanded, _)| expanded))
    }
}

/// The `main` of a trial's process: it reads one grammar, writes its verdict and exits. It also exits when its input
/// closes, so it never outlives the router.
pub fn serve_trial() -> io::Result<()> {
    let mut lines = io::stdin().lock().lines();
    let trial: Trial = serde_json::from_str(&lines.next().ok_or(io::ErrorKind::UnexpectedEof)??)?;
    let answer = move || -> io::Result<()> {
        let invalid = |_| Ok(Err("cannot be compiled: some part of it is not valid".into()));
        let verdict = std::panic::catch_unwind(|| trial.judge()).unwrap_or_else(invalid)?;
        io::stdout().write_all(&serde_json::to_vec(&verdict)?)?;
        io::stdout().flush()
    };
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES);
    thread.spawn(move || std::process::exit(i32::from(answer().is_err())))?;
    lines.next().transpose().map(drop)
}

/// Makes the process abort, with no core file, once it has allocated `bytes` more.
fn limit_memory(bytes: usize) -> io::Result<()> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let data = status.lines().find_map(|line| line.strip_prefix("VmData:")?.trim().strip_suffix(" kB")?.parse().ok());
    let most = 1024 * data.unwrap_or(STACK_BYTES as u64 / 1024) + bytes as u64;
    let lower = |resource, most: u64| {
        let Rlimit { current, maximum } = getrlimit(resource);
        setrlimit(resource, Rlimit { current: Some(current.map_or(most, |current| current.min(most))), maximum })
    };
    Ok(lower(Resource::Core, 0).and_then(|()| lower(Resource::Data, most))?)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::grammar::constraint::{grammar_rule, json_rule, regex_rule};

    #[test]
    fn only_short_rules_without_costly_parts_go_untried() {
        let object = json!({"properties": {"city": {"anyOf": [{"type": "string"}, {"$ref": "#"}]}}});
        assert!([json_rule(&object, false), regex_rule("(?:yes|no){2}")].iter().all(|rules| is_plain(rules)));
        let patterned = json_rule(&json!({"patternProperties": {"^a": {}}}), false);
        for rules in [patterned, regex_rule("(?si)a"), regex_rule(&"a".repeat(5000)), grammar_rule("start: /a/i")] {
            assert!(!is_plain(&rules), "{rules:.40}");
        }
    }
}
