//! Splits the reasoning from the answer, and passes the answer on to the tool-call parser.

use std::mem::take;

use super::calls::ToolCallParser;
use super::heads::Place;
use super::input::{Input, Scan};
use super::pattern::find_text;
use crate::chat::format::{ReasoningFormat, Thinking};
use crate::chat::part::Part;
use crate::finish_reason::FinishReason;

/// Parses one choice's output into reasoning, text and tool calls.
#[derive(Clone)]
pub(crate) struct ReplyParser {
    /// This is `None` for a model that does not reason.
    format: Option<&'static ReasoningFormat>,
    stage: Stage,
    calls: ToolCallParser,
    /// The text that cannot be decided without more.
    pending: String,
    /// The parts of a call that the continued message began. They are emitted with the first text.
    begun: Vec<Part>,
}

#[derive(Clone)]
enum Stage {
    /// Before a thought or an answer.
    Opening { may_think: bool, follows_thought: bool },
    /// White space between the marker and the thought.
    ThoughtOpens,
    /// Inside a thought. `held` is white space, or all the text from the head of a call on. If the thought is closed
    /// the model only considered that call, and if the output ends first it meant it.
    Thought { held: String, has_call: bool, place: Place },
    /// The flag says whether a marker opened the answer.
    Answer(bool),
}

impl Stage {
    fn thought() -> Self {
        Self::Thought { held: String::new(), has_call: false, place: Place::OutsideCode }
    }
}

impl ReplyParser {
    pub(in crate::chat) fn new(
        format: Option<&'static ReasoningFormat>,
        thinking: Thinking,
        calls: ToolCallParser,
    ) -> Self {
        let stage = match thinking {
            Thinking::Never if format.is_none_or(|format| format.answer.is_empty()) => Stage::Answer(false),
            Thinking::Never => Stage::Opening { may_think: false, follows_thought: false },
            Thinking::Maybe => Stage::Opening { may_think: true, follows_thought: false },
            Thinking::Begun => Stage::ThoughtOpens,
            Thinking::Continued => Stage::thought(),
        };
        Self { format, stage, calls, pending: String::new(), begun: Vec::new() }
    }

    /// If the output goes on from a `message` that ends inside a call, the reply has all of that call.
    pub(in crate::chat) fn resume(&mut self, message: &str) {
        if !self.is_thinking() {
            let answer = self.format.and_then(|it| message.rsplit(it.close).next()).unwrap_or(message);
            let (begun, pending) = self.calls.resume(answer);
            let is_marked = self.format.and_then(|it| it.answer_end).is_some_and(is_token);
            (self.stage, self.begun, self.pending) = (Stage::Answer(is_marked), begun, pending.into());
        }
    }

    pub(crate) fn is_thinking(&self) -> bool {
        matches!(self.stage, Stage::ThoughtOpens | Stage::Thought { .. })
    }

    /// The text that closes a thought, if the output may yet have one. A thinking budget forces it.
    pub(crate) fn thought_end(&self) -> Option<String> {
        let may_come = self.is_thinking() || matches!(self.stage, Stage::Opening { may_think: true, .. });
        self.format.filter(|_| may_come).map(|format| format.close.into())
    }

    /// Whether it must be given the text of this special token, which an output's text otherwise leaves out.
    pub(crate) fn reads(&self, special: &str) -> bool {
        let is_awaited = |format: &ReasoningFormat| match self.stage {
            _ if format.channels.is_some() => format.texts().any(|text| text.contains(special)),
            Stage::Opening { may_think, .. } => {
                may_think && format.open.contains(special) || format.answer.contains(&special)
            }
            Stage::ThoughtOpens | Stage::Thought { .. } => format.close == special,
            Stage::Answer(_) => false,
        };
        // A token of one or two characters is in some marker by chance.
        special.chars().count() > 2 && (self.format.is_some_and(is_awaited) || self.calls.reads(special))
    }

    /// Returns the parts that `text` adds, and the reply's finish reason. `finish_reason` is that of the output, if it
    /// ends with this text.
    pub(crate) fn read(
        &mut self,
        text: &str,
        finish_reason: Option<FinishReason>,
    ) -> (Vec<Part>, Option<FinishReason>) {
        let mut parts = take(&mut self.begun);
        self.pending += text;
        self.advance(false, &mut parts);
        if let Some(finish_reason) = finish_reason {
            self.finish(finish_reason, &mut parts);
        }
        (parts, self.calls.finish_reason(finish_reason))
    }

    /// As [`ReplyParser::read`], for the last `text` of an output that ends at this `stop` string. That may be the very
    /// tag that closes a call, which is then whole.
    pub(crate) fn read_to_stop(&mut self, text: &str, stop: &str) -> (Vec<Part>, Option<FinishReason>) {
        let (mut parts, _) = self.read(text, None);
        if self.calls.is_in_arguments() && self.calls.is_closer(stop) {
            let mut closed = self.clone();
            let (last, _) = closed.read(stop, None);
            if !closed.calls.is_in_arguments() {
                *self = closed;
                last.into_iter().for_each(|part| part.join(&mut parts));
            }
        }
        self.finish(FinishReason::StopString, &mut parts);
        (parts, self.calls.finish_reason(Some(FinishReason::StopString)))
    }

    fn advance(&mut self, is_last: bool, parts: &mut Vec<Part>) {
        let (mut pending, mut start) = (take(&mut self.pending), 0);
        while let Some(ch) = pending[start..].chars().next()
            && let Ok(taken) = self.step(ch, Input::new(&pending[start..], is_last), parts)
        {
            start += taken;
        }
        pending.drain(..start);
        self.pending = pending;
    }

    /// Reads on from `ch`, which begins `input`, and returns how many bytes it took.
    fn step(&mut self, ch: char, input: Input, parts: &mut Vec<Part>) -> Scan<usize> {
        let Some(format) = self.format else { return self.calls.step(ch, input, parts) };
        // A new header ends a message whose own end the model forgot.
        let headers = format.channels.filter(|_| !self.calls.is_guided()).map(|it| [it.next, it.marker]);
        let header = || Ok(input.strip_any(headers.into_iter().flatten())?.map(|_| input));
        let end = |marker| input.strip_any(marker)?.map_or_else(header, |rest| Ok(Some(rest)));
        match &mut self.stage {
            Stage::Opening { follows_thought: true, .. } if ch == '\n' => {}
            &mut Stage::Opening { may_think, follows_thought } => {
                let taken = self.open(format, may_think, follows_thought, input)?;
                // A call of a tool that was not offered comes out as text, which would be a riddle without its name.
                let recipient = input.text[..taken].split([' ', '<', '>']).find(|word| word.starts_with("to="));
                recipient.into_iter().for_each(|recipient| Part::emit(Part::Text, format!("{recipient} "), parts));
                return Ok(taken);
            }
            Stage::ThoughtOpens if ch.is_whitespace() => {}
            Stage::ThoughtOpens => {
                // A model may open the thought that its template has opened already.
                let taken = input.strip(format.open)?.map_or(0, |rest| rest.passed);
                if taken == 0 {
                    self.stage = Stage::thought();
                }
                return Ok(taken);
            }
            Stage::Thought { held, has_call, place } => {
                if let Some(rest) = end(Some(format.close))? {
                    Part::emit(Part::Reasoning, held.trim_end().into(), parts);
                    self.stage = Stage::Opening { may_think: format.channels.is_some(), follows_thought: true };
                    return Ok(rest.passed);
                }
                if !*has_call && !ch.is_whitespace() && !self.calls.is_guided() {
                    *has_call = matches!(ch, '<' | '[') && self.calls.has_head(input, *place)?;
                    *place = place.after(&input.text[..ch.len_utf8()]);
                }
                held.push(ch);
                if !*has_call && !ch.is_whitespace() {
                    Part::emit(Part::Reasoning, take(held), parts);
                }
            }
            &mut Stage::Answer(is_marked) => {
                let may_end = self.calls.is_in_text() && (is_marked || self.calls.is_after_call());
                let Some(rest) = (if may_end { end(format.answer_end)? } else { None }) else {
                    return self.calls.step(ch, input, parts);
                };
                self.stage = Stage::Opening { may_think: format.channels.is_some(), follows_thought: true };
                self.calls.restart();
                return Ok(rest.passed);
            }
        }
        Ok(ch.len_utf8())
    }

    /// Decides whether a thought or an answer begins, and returns the length of the marker that says so.
    fn open(&mut self, format: &ReasoningFormat, may_think: bool, follows_thought: bool, input: Input) -> Scan<usize> {
        let start = input.skip_space()?;
        if may_think && let Some(found) = find_text(format.open, start)? {
            self.stage = Stage::ThoughtOpens;
            return Ok(found.rest.passed);
        }
        if let Some(rest) = start.strip_any(format.channels.map(|channels| channels.next))? {
            return Ok(rest.passed);
        }
        if format.channels.is_none() || !self.calls.has_head(start, Place::Start)? {
            for marker in format.answer.iter().filter(|it| follows_thought || is_token(it) || format.channels.is_some())
            {
                if let Some(found) = find_text(marker, start)? {
                    self.stage = Stage::Answer(true);
                    return Ok(found.rest.passed);
                }
            }
            if let Some(rest) = start.strip_any(format.channels.iter().flat_map(|it| [it.marker, format.close]))? {
                return Ok(rest.passed);
            }
        }
        self.stage = Stage::Answer(false);
        Ok(0)
    }

    fn finish(&mut self, finish_reason: FinishReason, parts: &mut Vec<Part>) {
        let is_cut = finish_reason != FinishReason::EndToken;
        // What is undecided there is the start of a marker, which would pass for text or for the end of the call.
        if is_cut && (self.calls.is_in_arguments() || self.calls.is_after_call()) {
            self.pending.clear();
        }
        self.advance(true, parts);
        if let Stage::Thought { held, has_call, .. } = &mut self.stage {
            let (text, mut calls, mut meant) = (take(held), self.calls.clone(), Vec::new());
            if *has_call && finish_reason != FinishReason::Length {
                calls.read(&text, true, &mut meant);
                calls.finish(is_cut, &mut meant);
            }
            if !meant.iter().any(|part| matches!(part, Part::Call { .. })) {
                return Part::emit(Part::Reasoning, text, parts);
            }
            // Text before the first call is the rest of the thought.
            if let Some(Part::Text(text)) = meant.first_mut() {
                meant[0] = Part::Reasoning(take(text));
            }
            meant.into_iter().for_each(|part| part.join(parts));
            self.calls = calls;
        } else {
            self.calls.finish(is_cut, parts);
        }
    }
}

/// Whether a marker is one that no answer would have as text of its own, as it might have `<response>`.
fn is_token(marker: &str) -> bool {
    marker.starts_with("<|")
}
