//! The line that Claude Code puts before its system prompt, for Anthropic's accounts.
//!
//! It may differ with each request, so no prompt that began with it would be found in the prefix cache. Proxies pass it
//! on to OpenAI's routes too.

use crate::chat::Message;

const HEADER: &str = "x-anthropic-billing-header:";

/// Takes the line out of a first system message, and drops a message that held nothing else.
pub(super) fn drop_line(messages: &mut Vec<Message>) {
    let Some(first) = messages.first_mut().filter(|first| first.role == "system" && first.images.is_empty()) else {
        return;
    };
    let line = first.content.len() - after_line(&first.content).len();
    first.content.drain(..line);
    if line > 0 && first.content.is_empty() && messages.len() > 1 {
        messages.remove(0);
    }
}

/// The parts of a message are joined with nothing between them, so the line ends with its last `name=value;`.
pub(super) fn after_line(text: &str) -> &str {
    let Some(fields) = text.strip_prefix(HEADER) else { return text };
    let line = fields.lines().next().unwrap_or_default();
    let is_field = |field: &&str| {
        field.starts_with(' ') && field.contains('=') && !field.trim_start().contains(char::is_whitespace)
    };
    let length = match line.split_inclusive(';').take_while(is_field).map(str::len).sum() {
        0 => line.len(),
        length => length,
    };
    fields[length..].trim_start()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_line_at_the_head_is_dropped() {
        for line in [" cc_version=2.1.0; cch=0a1b2;\n", " cch=0a1b2;", " a=1; cch=0a1b2\r\n", " some other form\n"] {
            assert_eq!(after_line(&format!("{HEADER}{line}Be brief; x=1;")), "Be brief; x=1;");
        }
        let quoted = format!("Explain {HEADER} cch=1;");
        assert_eq!(after_line(&quoted), quoted);
    }
}
