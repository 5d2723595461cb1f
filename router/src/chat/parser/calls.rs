//! Finds the calls in an answer. Text is held back only while it may be one, and comes out as text if it is not.

use std::mem::take;
use std::sync::Arc;

use super::envelope::Envelope;
use super::heads::{Place, Syntax, TOOL_CALL};
use super::input::{Input, Scan};
use super::literal::Literal;
use super::tags::TaggedArguments;
use crate::chat::format::{Arguments, ToolCallFormat, is_marker};
use crate::chat::part::Part;
use crate::chat::tool::ToolSchemas;
use crate::finish_reason::FinishReason;

/// What ends a reply before its output ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::chat) enum Until {
    End,
    FirstCall,
    TextAfterCalls,
}

#[derive(Clone)]
pub(in crate::chat) struct ToolCallParser {
    own: Arc<Syntax>,
    /// Under a grammar, how slips are read for the tools that it leaves free.
    loose: Option<Arc<Syntax>>,
    /// Whichever of those read the latest head.
    syntax: Arc<Syntax>,
    until: Until,
    state: State,
    /// Where the text has got to, which decides what may begin a call.
    place: Place,
    /// White space that a call would drop, and then the text of an envelope that is not sure to be a call.
    held: String,
    /// How many bytes of the text to come are the continued message's own, and so no part of the reply.
    replayed: usize,
    /// The name of the tool that is being called.
    tool: Option<String>,
    /// The code fence that closes the latest call.
    fence: Option<&'static str>,
    has_called: bool,
}

#[derive(Clone)]
enum State {
    Text,
    Envelope(Envelope),
    Literal(Literal),
    Tags(TaggedArguments),
    /// The reply is complete.
    Done,
}

impl ToolCallParser {
    /// Without `tools`, it takes everything for text. `is_guided` says whether a grammar guides the output.
    pub(in crate::chat) fn new(format: ToolCallFormat, tools: ToolSchemas, until: Until, is_guided: bool) -> Self {
        let own = Arc::new(Syntax::new(format, tools, is_guided));
        Self {
            syntax: own.clone(),
            own,
            loose: None,
            until,
            state: State::Text,
            place: Place::Start,
            held: String::new(),
            replayed: 0,
            tool: None,
            fence: None,
            has_called: false,
        }
    }

    /// Makes a guided parser read slips too, but only as calls of these `tools`, whose schemas are not enforced.
    pub(in crate::chat) fn with_slips(self, tools: ToolSchemas) -> Self {
        let loose = (!tools.is_empty()).then(|| Arc::new(Syntax::new(self.own.format, tools, false)));
        Self { loose, ..self }
    }

    pub(super) fn is_guided(&self) -> bool {
        self.own.is_guided
    }

    pub(super) fn is_in_text(&self) -> bool {
        matches!(self.state, State::Text)
    }

    pub(super) fn is_in_arguments(&self) -> bool {
        match &self.state {
            State::Envelope(envelope) => self.tool.is_some() && envelope.is_in_arguments(),
            State::Literal(_) | State::Tags(_) => true,
            State::Text | State::Done => false,
        }
    }

    /// Whether `text` is one of the tags that close a call.
    pub(super) fn is_closer(&self, text: &str) -> bool {
        is_marker(text.trim()) && self.syntax.closers.contains(&text.trim())
    }

    /// Whether `input` has the head of a call that would count at this `place`.
    pub(super) fn has_head(&self, input: Input, place: Place) -> Scan<bool> {
        Ok(self.syntax.head(input, place)?.is_some())
    }

    /// Begins another message of the same reply.
    pub(super) fn restart(&mut self) {
        self.place = Place::Start;
        // What was undecided of the continued message has turned out to be the marker that ends it.
        self.replayed = self.replayed.min(self.held.len());
    }

    /// Reads as much of `text` as can be decided, and returns the rest.
    pub(super) fn read<'a>(&mut self, mut text: &'a str, is_last: bool, parts: &mut Vec<Part>) -> &'a str {
        while let Some(ch) = text.chars().next()
            && let Ok(taken) = self.step(ch, Input::new(text, is_last), parts)
        {
            text = &text[taken..];
        }
        text
    }

    /// Takes up the call that `said` ends inside, if there is one. Returns its parts so far, and the undecided text.
    pub(super) fn resume<'a>(&mut self, said: &'a str) -> (Vec<Part>, &'a str) {
        let mut parts = Vec::new();
        let until = std::mem::replace(&mut self.until, Until::End);
        let rest = self.read(said, false, &mut parts);
        (self.until, self.has_called) = (until, self.tool.is_some());
        if matches!(self.state, State::Done) {
            self.state = State::Text;
        }
        self.replayed = if self.has_called { 0 } else { self.held.len() + rest.len() };
        let start = parts.iter().rposition(|part| self.has_called && matches!(part, Part::Call { .. }));
        (parts.split_off(start.unwrap_or(parts.len())), rest)
    }

    pub(super) fn reads(&self, special: &str) -> bool {
        let mut texts = self.syntax.format.texts().into_iter().chain([TOOL_CALL, "</tool_call>"]);
        !self.syntax.tools.is_empty() && texts.any(|text| text.contains(special))
    }

    /// Reads on from `ch`, which begins `input`, and returns how many bytes it took.
    pub(super) fn step(&mut self, ch: char, input: Input, parts: &mut Vec<Part>) -> Scan<usize> {
        let (syntax, name, mut json) = (&*self.syntax, self.tool.as_deref().unwrap_or_default(), String::new());
        let (taken, has_ended) = match &mut self.state {
            State::Done => return Ok(input.text.len()),
            State::Text => return self.read_text(ch, input, parts),
            State::Literal(literal) => literal.step(ch, input, &syntax.literal_types(name), &mut json)?,
            State::Tags(tags) => tags.step(ch, input, syntax, name, &mut json)?,
            State::Envelope(envelope) => {
                let (taken, has_ended) = envelope.step(ch, input, syntax)?;
                let name = envelope.name().map(str::to_owned);
                match name {
                    Some(_) => json = envelope.take_arguments(),
                    None => self.held += &input.text[..taken],
                }
                if let Some(name) = name.filter(|_| self.tool.is_none()) {
                    self.begin_call(name, parts);
                }
                (taken, has_ended)
            }
        };
        Part::emit(Part::Arguments, json, parts);
        if has_ended {
            self.state = State::Text;
            match self.tool.take() {
                Some(_) if self.until == Until::FirstCall => self.state = State::Done,
                Some(_) => self.place = Place::AfterCall,
                None => self.release(parts),
            }
        }
        Ok(taken)
    }

    fn read_text(&mut self, ch: char, input: Input, parts: &mut Vec<Part>) -> Scan<usize> {
        if ch.is_whitespace() && !self.syntax.tools.is_empty() {
            self.held.push(ch);
            return Ok(ch.len_utf8());
        }
        // A grammar does not see a call that slipped, so it would not guard one that goes on from there.
        let has_slipped = !Arc::ptr_eq(&self.syntax, &self.own);
        let own = (self.own.clone(), if has_slipped { Place::OutsideCode } else { self.place });
        for (syntax, place) in [own].into_iter().chain(self.loose.clone().map(|loose| (loose, self.place))) {
            let Some((head, found)) = syntax.head(input, place)? else { continue };
            self.syntax = syntax.clone();
            let (text, mut json) = (input.up_to(found.rest), String::new());
            self.fence = head.fence();
            self.state = match head.arguments {
                Arguments::Envelope(_) => State::Envelope(Envelope::new(is_marker(text) || head.place > Place::Start)),
                Arguments::Tags(tags) => State::Tags(TaggedArguments::new(tags, &mut json)),
                notation => State::Literal(Literal::new(notation, &mut json)),
            };
            match self.state {
                State::Envelope(_) => self.held += text,
                _ => self.begin_call(found.slot.into(), parts),
            }
            Part::emit(Part::Arguments, json, parts);
            return Ok(text.len());
        }
        if self.place == Place::AfterCall {
            let syntax = &self.syntax;
            if input.strip_any(syntax.format.stop)?.is_some() {
                self.state = State::Done;
                return Ok(0);
            }
            let fence = input.strip_any(self.fence)?;
            if let Some(rest) =
                fence.map_or_else(|| input.strip_any(syntax.closers.iter().copied()), |it| Ok(Some(it)))?
            {
                self.fence = self.fence.filter(|_| fence.is_none());
                self.replayed = self.replayed.saturating_sub(take(&mut self.held).len() + rest.passed);
                return Ok(rest.passed);
            }
        }
        self.held.push(ch);
        self.release(parts);
        Ok(ch.len_utf8())
    }

    fn begin_call(&mut self, name: String, parts: &mut Vec<Part>) {
        parts.push(Part::Call { id: self.syntax.format.ids.new_id(), name: name.clone() });
        (self.tool, self.has_called, self.replayed) = (Some(name), true, 0);
        self.held.clear();
    }

    /// Gives out what is held as text.
    fn release(&mut self, parts: &mut Vec<Part>) {
        let mut text = take(&mut self.held);
        self.place = self.place.after(&text);
        let replayed = self.replayed.min(text.len());
        self.replayed -= replayed;
        if self.has_called && self.until == Until::TextAfterCalls {
            self.state = State::Done;
        } else {
            text.drain(..replayed);
            Part::emit(Part::Text, text, parts);
        }
    }

    /// Ends the reply. The arguments of a call that `is_cut` off stay incomplete, so that no client runs half of it.
    pub(super) fn finish(&mut self, is_cut: bool, parts: &mut Vec<Part>) {
        let (types, mut json) = (|key: &str| self.syntax.literal_types(self.tool.as_deref()?)(key), String::new());
        match &mut self.state {
            State::Done => {}
            _ if self.tool.is_none() && self.has_called && self.held.trim().is_empty() => {}
            _ if self.tool.is_none() => self.release(parts),
            _ if is_cut => {}
            State::Text => {}
            State::Literal(literal) => literal.close(&types, &mut json),
            State::Tags(tags) => tags.close(&mut json),
            State::Envelope(envelope) => {
                envelope.close(&types);
                json = envelope.take_arguments();
            }
        }
        Part::emit(Part::Arguments, json, parts);
    }

    /// Whether the text since the latest call has only been what closes it.
    pub(super) fn is_after_call(&self) -> bool {
        self.is_in_text() && self.place == Place::AfterCall
    }

    /// Returns the reply's finish reason, given that of the output.
    pub(super) fn finish_reason(&self, finish_reason: Option<FinishReason>) -> Option<FinishReason> {
        match (&self.state, finish_reason) {
            (State::Done, _) => Some(FinishReason::ToolCalls),
            (_, Some(FinishReason::StopString)) if self.is_in_arguments() => finish_reason,
            (_, Some(FinishReason::EndToken | FinishReason::StopString)) if self.has_called => {
                Some(FinishReason::ToolCalls)
            }
            _ => finish_reason,
        }
    }
}
