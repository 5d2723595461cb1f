//! Server-sent events, from bytes that may be cut anywhere.

use std::mem::{replace, take};

use super::failure::{Cause, Failure};

const MAX_EVENT_BYTES: usize = 4 << 20;

#[derive(Debug, Default, PartialEq)]
pub struct Event {
    /// Empty for an ordinary one.
    pub name: String,
    pub data: String,
}

#[derive(Default)]
pub struct Events {
    line: Vec<u8>,
    after_return: bool,
    event: Event,
}

impl Events {
    /// The events that `bytes` complete.
    pub fn feed(&mut self, bytes: &[u8]) -> Result<Vec<Event>, Failure> {
        let mut events = Vec::new();
        for &byte in bytes {
            match (byte, replace(&mut self.after_return, byte == b'\r')) {
                (b'\n', true) => {}
                (b'\r' | b'\n', _) => events.extend(self.end_line()),
                _ => self.line.push(byte),
            }
        }
        if self.line.len() + self.event.data.len() > MAX_EVENT_BYTES {
            return Err(Failure::new(
                Cause::BadEvent,
                format!("an event is longer than {} MiB", MAX_EVENT_BYTES >> 20),
            ));
        }
        Ok(events)
    }

    /// A last event whose line is whole, but which lacks the blank line after it.
    pub fn finish(mut self) -> Option<Event> {
        self.line.clear();
        self.end_line()
    }

    fn end_line(&mut self) -> Option<Event> {
        let line = take(&mut self.line);
        let line = String::from_utf8_lossy(&line);
        if line.is_empty() {
            let Event { name, data } = take(&mut self.event);
            let data = data.trim().to_owned();
            return (!data.is_empty() || name == "error").then_some(Event { name, data });
        }
        let (field, value) = line.trim_start_matches('\u{feff}').split_once(':')?;
        match field {
            "event" => self.event.name = value.trim().to_owned(),
            "data" => self.event.data.extend([value.strip_prefix(' ').unwrap_or(value), "\n"]),
            // No standard has this field, but llama.cpp's server has written its errors so.
            "error" => self.event = Event { name: field.to_owned(), data: value.to_owned() },
            _ => {}
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_are_the_same_wherever_the_bytes_are_cut() {
        let stream = "\u{feff}data: é\r\n\r\n: ping\n\nid: 1\rdata:a\r\ndata: b\r\revent: error\n\ndata:\n\n\
                      error: no\n\ndata: last\ndata: hal";
        let expected = [("", "é"), ("", "a\nb"), ("error", ""), ("error", "no"), ("", "last")];
        for size in 1..=stream.len() {
            let mut parser = Events::default();
            let mut events: Vec<_> = stream.as_bytes().chunks(size).flat_map(|it| parser.feed(it).unwrap()).collect();
            events.extend(parser.finish());
            assert_eq!(events, expected.map(|(name, data)| Event { name: name.into(), data: data.into() }), "{size}");
        }
    }

    #[test]
    fn an_event_without_end_is_refused() {
        assert_eq!(Events::default().feed(&vec![b'x'; MAX_EVENT_BYTES + 1]).unwrap_err().cause, Cause::BadEvent);
    }
}
