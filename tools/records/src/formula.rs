//! Guards the CSV that is written against formula injection.

/// Puts an apostrophe before a cell that a spreadsheet would run as a formula. Leading spaces are no protection, since
/// some spreadsheets trim them. In locales that split cells at semicolons, what follows one is a cell too.
pub fn escape_formula(cell: String) -> String {
    const STARTS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];
    let is_risky = cell.starts_with(['\t', '\r']) || cell.trim_start().starts_with(STARTS);
    let mut text = String::from(if is_risky { "'" } else { "" });
    for (index, part) in cell.split_inclusive(';').enumerate() {
        let is_sign = part.trim_start_matches(|it: char| it.is_whitespace() || it == '"').starts_with(STARTS);
        text.extend([if index > 0 && is_sign { "'" } else { "" }, part]);
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_formula_after_a_semicolon_is_escaped() {
        assert_eq!(escape_formula("=a;=1; @b; c;".into()), "'=a;'=1;' @b; c;");
    }
}
