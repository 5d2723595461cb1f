//! Tells the reasoning, the text and the calls of a reply apart, as it comes.
//!
//! Everything here takes one character at a time, so the result cannot depend on how the text was cut into tokens.

mod calls;
mod object;
mod probe;
mod seeker;
mod tagged;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use self::calls::Calls;
pub use self::probe::read_reply;
use self::seeker::Seeker;
use super::form::Form;
use super::{Part, THINK, THINK_END};
use crate::finish_reason::FinishReason;

/// The tools that may be called, by their names, each with the `properties` of its schema.
type Offered = HashMap<String, serde_json::Value>;

/// Whether an output starts with thinking.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Thinking {
    Never,
    /// If it starts with `<think>`.
    Maybe,
    /// The template has written `<think>`.
    Begun,
    /// The message that it continues ends in the middle of a thought.
    Continued,
}

/// What ends a reply before its output ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Until {
    End,
    FirstCall,
    TextAfterCalls,
}

/// For one choice.
#[derive(Clone)]
pub(crate) struct Reader {
    stage: Stage,
    /// Unless no tool may be called.
    calls: Option<Calls>,
    /// What the continued message has of a call, until the first text comes.
    begun: Vec<Part>,
}

#[derive(Clone)]
enum Stage {
    BeforeThought(Seeker),
    /// White space between the tag and the thought.
    ThoughtOpens,
    Thought(Seeker),
    /// Line breaks between the tag and the answer.
    ThoughtEnded,
    Answer,
}

impl Reader {
    pub(super) fn new(thinking: Thinking, form: Form, tools: Offered, until: Until) -> Self {
        let stage = match thinking {
            Thinking::Never => Stage::Answer,
            Thinking::Maybe => Stage::BeforeThought(Seeker::new(THINK)),
            Thinking::Begun => Stage::ThoughtOpens,
            Thinking::Continued => Stage::Thought(Seeker::new(THINK_END)),
        };
        Self { stage, calls: (!tools.is_empty()).then(|| Calls::new(form, tools, until)), begun: Vec::new() }
    }

    /// If the output goes on from a `message` that ends inside a call, the reply has all of that call.
    pub(super) fn resume(&mut self, message: &str) {
        if let (Stage::Answer, Some(calls)) = (&self.stage, &mut self.calls) {
            self.begun = calls.resume(message.rsplit(THINK_END).next().unwrap_or(message));
        }
    }

    pub(crate) fn is_thinking(&self) -> bool {
        matches!(self.stage, Stage::ThoughtOpens | Stage::Thought(_))
    }

    /// Whether it must be given the text of this special token, which an output's text otherwise leaves out.
    pub(crate) fn reads(&self, special: &str) -> bool {
        match self.stage {
            Stage::BeforeThought(_) if special == THINK => true,
            Stage::ThoughtOpens | Stage::Thought(_) => special == THINK_END,
            _ => self.calls.as_ref().is_some_and(|calls| calls.reads(special)),
        }
    }

    /// The parts that `text` adds. `finish_reason` is why the output ends with it, if it does, and what comes back is why the
    /// reply does.
    pub(crate) fn read(
        &mut self,
        text: &str,
        finish_reason: Option<FinishReason>,
    ) -> (Vec<Part>, Option<FinishReason>) {
        let mut parts = std::mem::take(&mut self.begun);
        text.chars().for_each(|letter| self.push(letter, &mut parts));
        if finish_reason.is_some() {
            self.finish(&mut parts);
        }
        (parts, self.calls.as_ref().map_or(finish_reason, |calls| calls.finish_reason(finish_reason)))
    }

    fn push(&mut self, letter: char, parts: &mut Vec<Part>) {
        let mut passed = String::new();
        match &mut self.stage {
            Stage::BeforeThought(seeker) => {
                if seeker.push(letter, &mut passed) {
                    self.stage = Stage::ThoughtOpens;
                }
                if !passed.is_empty() {
                    self.answer_after_all(passed, parts);
                }
            }
            Stage::ThoughtOpens if letter.is_whitespace() => {}
            Stage::ThoughtOpens => {
                self.stage = Stage::Thought(Seeker::new(THINK_END));
                self.push(letter, parts);
            }
            Stage::Thought(seeker) => {
                if seeker.push(letter, &mut passed) {
                    self.stage = Stage::ThoughtEnded;
                }
                say(Part::Reasoning, passed, parts);
            }
            Stage::ThoughtEnded if letter == '\n' => {}
            Stage::ThoughtEnded | Stage::Answer => {
                self.stage = Stage::Answer;
                match &mut self.calls {
                    Some(calls) => calls.push(letter, parts),
                    None => say(Part::Text, letter.into(), parts),
                }
            }
        }
    }

    /// For an output that began with `text`, and so not with a thought.
    fn answer_after_all(&mut self, mut text: String, parts: &mut Vec<Part>) {
        if let Stage::BeforeThought(mut seeker) = std::mem::replace(&mut self.stage, Stage::Answer) {
            text += &seeker.release();
        }
        text.chars().for_each(|letter| self.push(letter, parts));
    }

    fn finish(&mut self, parts: &mut Vec<Part>) {
        match &mut self.stage {
            Stage::BeforeThought(_) => self.answer_after_all(String::new(), parts),
            Stage::Thought(seeker) => say(Part::Reasoning, seeker.release(), parts),
            _ => {}
        }
        if let Some(calls) = &mut self.calls {
            calls.finish(parts);
        }
    }
}

fn say(kind: fn(String) -> Part, text: String, parts: &mut Vec<Part>) {
    if !text.is_empty() {
        kind(text).join(parts);
    }
}
