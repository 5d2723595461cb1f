//! Finds the calls in an answer. Text is held back only while it may be one, and comes out as text if it is not.

use std::mem::take;
use std::sync::Arc;

use super::json_call::{JsonCall, Progress};
use super::marker::MarkerMatcher;
use super::xml_call::{XmlCall, XmlEvent};
use crate::chat::part::Part;
use crate::chat::tool::ToolSchemas;
use crate::chat::tool_format::{ARGS, CALL_END, CALL_ID, ToolCallFormat};
use crate::finish_reason::FinishReason;

/// This leaves room for a name, an id and their markers.
const LONGEST_HEAD: usize = 256;

/// What ends a reply before its output ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::chat) enum Until {
    End,
    FirstCall,
    TextAfterCalls,
}

#[derive(Clone)]
pub(super) struct ToolCallParser {
    syntax: ToolCallFormat,
    tools: Arc<ToolSchemas>,
    until: Until,
    state: State,
    /// What has been read since the last thing that was given out.
    held: String,
    has_called: bool,
}

#[derive(Clone)]
enum State {
    /// At the start of a Llama reply, where a brace is enough to begin a call.
    Start,
    Text(MarkerMatcher),
    /// After Mistral's marker: what comes before the JSON.
    Head(String),
    /// Inside a call's JSON. The flag says whether the call has been emitted.
    Json(JsonCall, bool),
    Xml(XmlCall),
    /// After a call's arguments, with how much of what closes it has come.
    Tail(usize),
    /// The reply is complete.
    Done,
}

impl ToolCallParser {
    pub(super) fn new(syntax: ToolCallFormat, tools: ToolSchemas, until: Until) -> Self {
        let state = if syntax == ToolCallFormat::Llama {
            State::Start
        } else {
            State::Text(MarkerMatcher::new(syntax.opener()))
        };
        Self { syntax, tools: Arc::new(tools), until, state, held: String::new(), has_called: false }
    }

    /// Takes up the call that `said` ends inside, if there is one, and returns its parts so far.
    pub(super) fn resume(&mut self, said: &str) -> Vec<Part> {
        let (mut after, mut parts) = (self.clone(), Vec::new());
        said.chars().for_each(|ch| after.push(ch, &mut parts));
        self.has_called = match &after.state {
            State::Head(_) => false,
            State::Json(_, is_given) => *is_given,
            State::Xml(call) => call.is_call(),
            _ => return Vec::new(),
        };
        self.state = after.state;
        let start = parts.iter().rposition(|part| self.has_called && matches!(part, Part::Call { .. }));
        parts.split_off(start.unwrap_or(parts.len()))
    }

    pub(super) fn reads(&self, special: &str) -> bool {
        self.syntax.markers().contains(&special)
    }

    pub(super) fn push(&mut self, ch: char, parts: &mut Vec<Part>) {
        let closer = self.closer();
        match &mut self.state {
            State::Done => {}
            State::Text(matcher) => {
                let mut passed = String::new();
                if matcher.push(ch, &mut passed) {
                    self.held = matcher.release();
                    self.state = match self.syntax {
                        ToolCallFormat::Hermes | ToolCallFormat::Llama => State::object(),
                        ToolCallFormat::Qwen3Coder => State::Xml(XmlCall::default()),
                        ToolCallFormat::MistralList | ToolCallFormat::MistralNamed => State::Head(String::new()),
                    };
                }
                if self.has_called && self.until == Until::TextAfterCalls && !passed.is_empty() {
                    self.state = State::Done;
                } else {
                    Part::emit(Part::Text, passed, parts);
                }
            }
            State::Json(..) => self.push_json(ch, parts),
            State::Xml(call) if ch == '{' && call.is_blank() => {
                self.state = State::object();
                self.push(ch, parts);
            }
            State::Xml(_) => self.push_xml(ch, parts),
            State::Start | State::Tail(0) if ch.is_whitespace() => self.held.push(ch),
            State::Start | State::Tail(0) if ch == '{' && !self.syntax.is_mistral() => {
                self.state = State::object();
                self.push(ch, parts);
            }
            State::Tail(0) if ch == if self.syntax == ToolCallFormat::Llama { ';' } else { ',' } => {
                self.held.push(ch);
                self.state = State::object();
            }
            State::Tail(matched) if closer[*matched..].starts_with(ch) => {
                *matched += 1;
                self.held.push(ch);
                if *matched == closer.len() {
                    self.leave_for_text();
                }
            }
            // What is held may yet begin the next call's marker.
            State::Start | State::Tail(_) => {
                self.leave_for_text().chars().chain([ch]).for_each(|ch| self.push(ch, parts));
            }
            State::Head(head) if ch == '[' && head.trim().is_empty() => {
                self.held.push(ch);
                self.state = State::object();
            }
            State::Head(head) if ch == '{' => {
                let name = head.trim().trim_end_matches(ARGS).split(CALL_ID).next().unwrap_or_default().trim();
                match name {
                    "" => self.state = State::object(),
                    _ if self.tools.contains_key(name) => self.state = State::Json(JsonCall::arguments_of(name), false),
                    _ => Part::emit(Part::Text, self.leave_for_text(), parts),
                }
                self.push(ch, parts);
            }
            State::Head(head) if head.len() < LONGEST_HEAD => {
                head.push(ch);
                self.held.push(ch);
            }
            State::Head(_) => {
                Part::emit(Part::Text, self.leave_for_text(), parts);
                self.push(ch, parts);
            }
        }
    }

    fn push_json(&mut self, ch: char, parts: &mut Vec<Part>) {
        let State::Json(object, is_given) = &mut self.state else { return };
        let progress = object.push(ch, &self.tools);
        // Llama has no marker to tell a call without arguments from an answer in JSON.
        if progress == Progress::Done && self.syntax != ToolCallFormat::Llama {
            object.do_without_arguments();
        }
        if progress != Progress::Past {
            self.held.push(ch);
        }
        if let Some(name) = object.name().filter(|_| !*is_given) {
            parts.push(Part::Call { id: self.syntax.new_id(), name: name.into() });
            (*is_given, self.has_called) = (true, true);
        }
        let arguments = if *is_given { object.take_arguments() } else { String::new() };
        if !arguments.is_empty() || *is_given && progress == Progress::Done {
            self.held.clear();
        }
        Part::emit(Part::Arguments, arguments, parts);
        match progress {
            Progress::More => return,
            _ if *is_given && self.until == Until::FirstCall => self.state = State::Done,
            _ if *is_given && self.held.trim().is_empty() => self.state = State::Tail(0),
            _ => Part::emit(Part::Text, self.leave_for_text(), parts),
        }
        if progress == Progress::Past {
            self.push(ch, parts);
        }
    }

    fn push_xml(&mut self, ch: char, parts: &mut Vec<Part>) {
        let State::Xml(call) = &mut self.state else { return };
        match call.push(ch, &self.tools) {
            XmlEvent::Nothing => return self.held.push(ch),
            XmlEvent::Tool(name) => {
                parts.push(Part::Call { id: self.syntax.new_id(), name });
                self.has_called = true;
            }
            XmlEvent::Argument(json) => Part::emit(Part::Arguments, json, parts),
            XmlEvent::Past if !call.is_call() => {
                Part::emit(Part::Text, self.leave_for_text(), parts);
                return self.push(ch, parts);
            }
            event @ (XmlEvent::End | XmlEvent::Past) => {
                Part::emit(Part::Arguments, call.rest(), parts);
                self.state = if self.until == Until::FirstCall { State::Done } else { State::Tail(0) };
                if matches!(event, XmlEvent::Past) {
                    return take(&mut self.held).chars().chain([ch]).for_each(|ch| self.push(ch, parts));
                }
            }
        }
        self.held.clear();
    }

    fn closer(&self) -> &'static str {
        match self.syntax {
            ToolCallFormat::Hermes | ToolCallFormat::Qwen3Coder => CALL_END,
            ToolCallFormat::Llama => "",
            ToolCallFormat::MistralList | ToolCallFormat::MistralNamed => "]",
        }
    }

    /// Returns what was held.
    fn leave_for_text(&mut self) -> String {
        self.state = State::Text(MarkerMatcher::new(self.syntax.opener()));
        take(&mut self.held)
    }

    pub(super) fn finish(&mut self, parts: &mut Vec<Part>) {
        let rest = match &mut self.state {
            State::Text(matcher) => matcher.release(),
            State::Xml(call) if call.is_call() => return,
            State::Start | State::Head(_) | State::Json(_, false) | State::Xml(_) => take(&mut self.held),
            State::Json(_, true) | State::Tail(_) | State::Done => return,
        };
        if !self.has_called || !rest.trim().is_empty() {
            Part::emit(Part::Text, rest, parts);
        }
    }

    /// Returns the reply's finish reason, given that of the output.
    pub(super) fn finish_reason(&self, finish_reason: Option<FinishReason>) -> Option<FinishReason> {
        match (&self.state, finish_reason) {
            (State::Done, _) => Some(FinishReason::ToolCalls),
            (State::Json(object, _), Some(FinishReason::StopString)) if object.is_in_arguments() => finish_reason,
            (State::Xml(call), Some(FinishReason::StopString)) if call.is_call() => finish_reason,
            (_, Some(FinishReason::EndToken | FinishReason::StopString)) if self.has_called => {
                Some(FinishReason::ToolCalls)
            }
            _ => finish_reason,
        }
    }
}

impl State {
    fn object() -> Self {
        Self::Json(JsonCall::default(), false)
    }
}
