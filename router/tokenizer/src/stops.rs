//! Finds stop strings in text that comes piece by piece, also across and inside pieces.

use std::sync::Arc;

#[derive(Clone)]
pub struct Stops {
    stops: Arc<[String]>,
    /// Whether the text ends with its stop string. If not, what might begin one is held back.
    keep: bool,
    /// The end of the text so far, as far as it might begin a stop string.
    tail: String,
}

impl Stops {
    /// None of `stops` is empty.
    pub fn new(stops: Vec<String>, keep: bool) -> Self {
        Self { stops: stops.into(), keep, tail: String::new() }
    }

    /// Returns the text that can be streamed now, and the stop string that has ended it. A stop string that ends in a
    /// piece without `may_stop` stays text.
    pub fn push(&mut self, piece: &str, may_stop: bool) -> (String, Option<String>) {
        let (old, given) = (self.tail.len(), if self.keep { self.tail.len() } else { 0 });
        let text = std::mem::take(&mut self.tail) + piece;
        // The first to be complete wins, so the result does not depend on how the text was cut up.
        // A search begins by reading its whole pattern, which may be megabytes.
        let short_enough = self.stops.iter().filter(|stop| may_stop && stop.len() <= text.len());
        let matches = short_enough.filter_map(|stop| {
            let from = ((old + 1).saturating_sub(stop.len())..text.len()).find(|&at| text.is_char_boundary(at))?;
            text[from..].find(stop).map(|at| (from + at + stop.len(), from + at))
        });
        if let Some((end, start)) = matches.min() {
            return (text[given..if self.keep { end } else { start }].to_owned(), Some(text[start..end].to_owned()));
        }
        let begins_a_stop = |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&text[at..]));
        let held = text.char_indices().map(|(at, _)| at).find(begins_a_stop).unwrap_or(text.len());
        self.tail = text[held..].to_owned();
        (text[given..if self.keep { text.len() } else { held }].to_owned(), None)
    }

    /// Returns what was held back, when the text has ended for another reason.
    pub fn flush(&mut self) -> String {
        if self.keep { String::new() } else { std::mem::take(&mut self.tail) }
    }

    pub fn holds_text(&self) -> bool {
        !self.keep && !self.tail.is_empty()
    }

    pub fn includes(&self, text: &str) -> bool {
        self.stops.iter().any(|stop| stop == text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The text given out for each piece, then what is flushed unless a stop was found.
    fn given(stops: &[&str], keep: bool, pieces: &[&str]) -> Vec<String> {
        let mut stops = Stops::new(stops.iter().map(|stop| stop.to_string()).collect(), keep);
        let mut given = Vec::new();
        for piece in pieces {
            let (text, stopped) = stops.push(piece, true);
            given.push(text);
            if stopped.is_some() {
                return given;
            }
        }
        [given, vec![stops.flush()]].concat()
    }

    #[test]
    fn a_stop_is_found_inside_a_piece() {
        assert_eq!(given(&["ll"], false, &["a", " hello", "x"]), ["a", " he"]);
        assert_eq!(given(&["ll"], true, &["a", " hello", "x"]), ["a", " hell"]);
    }

    #[test]
    fn what_might_begin_a_stop_is_held_until_it_is_known() {
        assert_eq!(given(&["\n\nQ:"], false, &["a\n", "\n", "\n", "Q", ": b"]), ["a", "", "\n", "", ""]);
        assert_eq!(given(&["éé!"], false, &["é", "é", "?", "é"]), ["", "", "éé?", "", "é"]);
        assert_eq!(given(&["éé!"], true, &["é", "é", "!?"]), ["é", "é", "!"]);
    }

    #[test]
    fn a_stop_that_ends_too_early_stays_text_and_may_begin_another() {
        let mut stops = Stops::new(vec!["--".into(), "é".into(), "é-x".into()], false);
        assert_eq!(stops.push("a--é-", false), ("a--".into(), None));
        assert_eq!(stops.push("-", true), ("é".into(), Some("--".into())));
    }

    #[test]
    fn the_stop_that_is_complete_first_wins_however_the_text_is_cut() {
        assert_eq!(given(&["abcd", "bc"], false, &["xabcd"]).concat(), "xa");
        assert_eq!(given(&["abcd", "bc"], false, &["xa", "b", "c", "d"]).concat(), "xa");
    }
}
