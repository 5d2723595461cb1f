//! Finds the calls in an answer. Text is held back only while it may be one, and comes out as text if it is not.

use std::mem::take;
use std::sync::Arc;

use super::object::{Object, Progress};
use super::seeker::Seeker;
use super::tagged::{Heard, Tagged};
use super::{Offered, Until, say};
use crate::chat::Part;
use crate::chat::form::{ARGS, CALL_END, CALL_ID, Form};
use crate::finish_reason::FinishReason;

/// Room for a name, an id and their markers.
const LONGEST_HEAD: usize = 256;

#[derive(Clone)]
pub(super) struct Calls {
    form: Form,
    tools: Arc<Offered>,
    until: Until,
    place: Place,
    /// What has been read since the last thing that was given out.
    held: String,
    has_called: bool,
}

#[derive(Clone)]
enum Place {
    /// Where a brace is enough to begin a call.
    Start,
    Text(Seeker),
    /// After Mistral's marker: what comes before the JSON.
    Head(String),
    /// With whether its call has been given out.
    Object(Object, bool),
    Tagged(Tagged),
    /// After a call's arguments, with how much of what closes it has come.
    Tail(usize),
    /// The reply is complete.
    Done,
}

impl Calls {
    pub(super) fn new(form: Form, tools: Offered, until: Until) -> Self {
        let place = if form == Form::Llama { Place::Start } else { Place::Text(Seeker::new(form.opener())) };
        Self { form, tools: Arc::new(tools), until, place, held: String::new(), has_called: false }
    }

    /// Takes up the call that `said` ends inside, if there is one, and returns its parts so far.
    pub(super) fn resume(&mut self, said: &str) -> Vec<Part> {
        let (mut after, mut parts) = (self.clone(), Vec::new());
        said.chars().for_each(|letter| after.push(letter, &mut parts));
        self.has_called = match &after.place {
            Place::Head(_) => false,
            Place::Object(_, is_given) => *is_given,
            Place::Tagged(call) => call.is_call(),
            _ => return Vec::new(),
        };
        self.place = after.place;
        let start = parts.iter().rposition(|part| self.has_called && matches!(part, Part::Call { .. }));
        parts.split_off(start.unwrap_or(parts.len()))
    }

    pub(super) fn reads(&self, special: &str) -> bool {
        self.form.markers().contains(&special)
    }

    pub(super) fn push(&mut self, letter: char, parts: &mut Vec<Part>) {
        let closer = self.closer();
        match &mut self.place {
            Place::Done => {}
            Place::Text(seeker) => {
                let mut passed = String::new();
                if seeker.push(letter, &mut passed) {
                    self.held = seeker.release();
                    self.place = match self.form {
                        Form::Hermes | Form::Llama => Place::object(),
                        Form::Tagged => Place::Tagged(Tagged::default()),
                        Form::MistralList | Form::MistralNamed => Place::Head(String::new()),
                    };
                }
                if self.has_called && self.until == Until::TextAfterCalls && !passed.is_empty() {
                    self.place = Place::Done;
                } else {
                    say(Part::Text, passed, parts);
                }
            }
            Place::Object(..) => self.push_object(letter, parts),
            Place::Tagged(call) if letter == '{' && call.is_blank() => {
                self.place = Place::object();
                self.push(letter, parts);
            }
            Place::Tagged(_) => self.push_tagged(letter, parts),
            Place::Start | Place::Tail(0) if letter.is_whitespace() => self.held.push(letter),
            Place::Start | Place::Tail(0) if letter == '{' && !self.form.is_mistral() => {
                self.place = Place::object();
                self.push(letter, parts);
            }
            Place::Tail(0) if letter == if self.form == Form::Llama { ';' } else { ',' } => {
                self.held.push(letter);
                self.place = Place::object();
            }
            Place::Tail(matched) if closer[*matched..].starts_with(letter) => {
                *matched += 1;
                self.held.push(letter);
                if *matched == closer.len() {
                    self.leave_for_text();
                }
            }
            // What is held may yet begin the next call's marker.
            Place::Start | Place::Tail(_) => {
                self.leave_for_text().chars().chain([letter]).for_each(|letter| self.push(letter, parts));
            }
            Place::Head(head) if letter == '[' && head.trim().is_empty() => {
                self.held.push(letter);
                self.place = Place::object();
            }
            Place::Head(head) if letter == '{' => {
                let name = head.trim().trim_end_matches(ARGS).split(CALL_ID).next().unwrap_or_default().trim();
                match name {
                    "" => self.place = Place::object(),
                    _ if self.tools.contains_key(name) => self.place = Place::Object(Object::arguments_of(name), false),
                    _ => say(Part::Text, self.leave_for_text(), parts),
                }
                self.push(letter, parts);
            }
            Place::Head(head) if head.len() < LONGEST_HEAD => {
                head.push(letter);
                self.held.push(letter);
            }
            Place::Head(_) => {
                say(Part::Text, self.leave_for_text(), parts);
                self.push(letter, parts);
            }
        }
    }

    fn push_object(&mut self, letter: char, parts: &mut Vec<Part>) {
        let Place::Object(object, is_given) = &mut self.place else { return };
        let progress = object.push(letter, &self.tools);
        // Llama has no marker to tell a call without arguments from an answer in JSON.
        if progress == Progress::Done && self.form != Form::Llama {
            object.do_without_arguments();
        }
        if progress != Progress::Past {
            self.held.push(letter);
        }
        if let Some(name) = object.name().filter(|_| !*is_given) {
            parts.push(Part::Call { id: self.form.new_id(), name: name.into() });
            (*is_given, self.has_called) = (true, true);
        }
        let arguments = if *is_given { object.take_arguments() } else { String::new() };
        if !arguments.is_empty() || *is_given && progress == Progress::Done {
            self.held.clear();
        }
        say(Part::Arguments, arguments, parts);
        match progress {
            Progress::More => return,
            _ if *is_given && self.until == Until::FirstCall => self.place = Place::Done,
            _ if *is_given && self.held.trim().is_empty() => self.place = Place::Tail(0),
            _ => say(Part::Text, self.leave_for_text(), parts),
        }
        if progress == Progress::Past {
            self.push(letter, parts);
        }
    }

    fn push_tagged(&mut self, letter: char, parts: &mut Vec<Part>) {
        let Place::Tagged(call) = &mut self.place else { return };
        match call.push(letter, &self.tools) {
            Heard::Nothing => return self.held.push(letter),
            Heard::Tool(name) => {
                parts.push(Part::Call { id: self.form.new_id(), name });
                self.has_called = true;
            }
            Heard::Argument(json) => say(Part::Arguments, json, parts),
            Heard::Past if !call.is_call() => {
                say(Part::Text, self.leave_for_text(), parts);
                return self.push(letter, parts);
            }
            heard @ (Heard::End | Heard::Past) => {
                say(Part::Arguments, call.rest(), parts);
                self.place = if self.until == Until::FirstCall { Place::Done } else { Place::Tail(0) };
                if matches!(heard, Heard::Past) {
                    return take(&mut self.held).chars().chain([letter]).for_each(|letter| self.push(letter, parts));
                }
            }
        }
        self.held.clear();
    }

    fn closer(&self) -> &'static str {
        match self.form {
            Form::Hermes | Form::Tagged => CALL_END,
            Form::Llama => "",
            Form::MistralList | Form::MistralNamed => "]",
        }
    }

    /// Returns what was held.
    fn leave_for_text(&mut self) -> String {
        self.place = Place::Text(Seeker::new(self.form.opener()));
        take(&mut self.held)
    }

    pub(super) fn finish(&mut self, parts: &mut Vec<Part>) {
        let rest = match &mut self.place {
            Place::Text(seeker) => seeker.release(),
            Place::Tagged(call) if call.is_call() => return,
            Place::Start | Place::Head(_) | Place::Object(_, false) | Place::Tagged(_) => take(&mut self.held),
            Place::Object(_, true) | Place::Tail(_) | Place::Done => return,
        };
        if !self.has_called || !rest.trim().is_empty() {
            say(Part::Text, rest, parts);
        }
    }

    /// Why the reply ends, where the output has this `finish_reason`.
    pub(super) fn finish_reason(&self, finish_reason: Option<FinishReason>) -> Option<FinishReason> {
        match (&self.place, finish_reason) {
            (Place::Done, _) => Some(FinishReason::Calls),
            (Place::Object(object, _), Some(FinishReason::StopString)) if object.is_in_arguments() => finish_reason,
            (Place::Tagged(call), Some(FinishReason::StopString)) if call.is_call() => finish_reason,
            (_, Some(FinishReason::EndToken | FinishReason::StopString)) if self.has_called => {
                Some(FinishReason::Calls)
            }
            _ => finish_reason,
        }
    }
}

impl Place {
    fn object() -> Self {
        Self::Object(Object::default(), false)
    }
}
