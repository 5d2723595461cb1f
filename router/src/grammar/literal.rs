//! A text as a string of llguidance's Lark.

/// The body of a rule for exactly this text.
pub(crate) fn literal(text: &str) -> String {
    // Lark's strings are JSON's, except that they cannot hold DEL.
    serde_json::Value::from(text).to_string().replace('\x7f', r"\u007f")
}

#[cfg(test)]
mod tests {
    use super::super::testing::check;
    use super::*;

    #[test]
    fn any_character_stands_for_itself() {
        let text = String::from_iter(('\0'..='\u{a0}').chain(['\u{2028}', '😀']));
        check(&literal(&text), &[&text], &[&text.replace('\x7f', "")]);
    }
}
