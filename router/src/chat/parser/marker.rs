//! Finds a marker in text, together with the white space before it.

#[derive(Clone)]
pub(super) struct MarkerMatcher {
    /// The marker's first character must occur in it only once.
    marker: &'static str,
    /// White space, then as much of the marker as has come.
    held: String,
    matched: usize,
}

impl MarkerMatcher {
    pub(super) fn new(marker: &'static str) -> Self {
        Self { marker, held: String::new(), matched: 0 }
    }

    /// Whether `ch` completes the marker. What proves not to lead up to one is added to `passed`.
    pub(super) fn push(&mut self, ch: char, passed: &mut String) -> bool {
        if self.matched > 0 && !self.marker[self.matched..].starts_with(ch) {
            *passed += &self.release();
        }
        self.held.push(ch);
        if self.marker[self.matched..].starts_with(ch) {
            self.matched += ch.len_utf8();
        } else if !ch.is_whitespace() {
            *passed += &self.release();
        }
        self.matched == self.marker.len()
    }

    /// Gives up what it holds, and starts again.
    pub(super) fn release(&mut self) -> String {
        self.matched = 0;
        std::mem::take(&mut self.held)
    }
}
