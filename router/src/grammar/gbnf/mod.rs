//! Translates GBNF, the EBNF of llama.cpp and XGrammar, to Lark. llguidance has a converter only in Python.
//!
//! GBNF works on characters, while llguidance first cuts the text into lexemes, each as long as it can be. Masks are
//! fast only if the lexemes are long. So each part without recursion becomes one lexeme, unless it could swallow what
//! has to come after it, as the `[ \n]*` of a rule could a `"\n"`.

mod edges;
mod parse;

use self::edges::{Analysis, Edges, Letters};
pub(super) use self::parse::is_gbnf;
use self::parse::{Expr, parse};
use super::literal::literal;

pub(super) fn to_lark(text: &str) -> Result<String, String> {
    let rules = parse(text)?;
    let mut writer = Writer { analysis: Analysis::new(&rules), lines: Vec::new() };
    let start = writer.rule(&Expr::Rule(0), writer.analysis.follow[0]);
    // Each rule is written in both ways. llguidance compiles only those that are used.
    for (number, body) in rules.iter().enumerate() {
        let rule = writer.rule(body, writer.analysis.follow[number]);
        writer.lines.push(format!("rule{number}: {rule}\nRULE{number}: {}", terminal(body)));
    }
    Ok(format!("start: {start}\n{}", writer.lines.join("\n")))
}

struct Writer {
    analysis: Analysis,
    lines: Vec<String>,
}

impl Writer {
    /// Writes `expr` for the parser. `follow` is what can come after it.
    fn rule(&mut self, expr: &Expr, follow: Letters) -> String {
        match expr {
            Expr::Text(_) | Expr::Class { .. } => terminal(expr),
            _ if is_lexeme(self.analysis.edges(expr), follow) => self.lexeme(std::slice::from_ref(expr)),
            Expr::Rule(number) => format!("rule{number}"),
            Expr::Sequence(items) => self.sequence(items, follow),
            Expr::Choice(options) => group(options.iter().map(|option| self.rule(option, follow)), " | "),
            Expr::Repeat(item, least, most) => {
                repeat(&self.rule(item, self.analysis.after_round(item, *most, follow)), *least, *most)
            }
        }
    }

    fn sequence(&mut self, items: &[Expr], mut follow: Letters) -> String {
        // For each item, this has where the run of regular items that ends with it starts, and the run's edges.
        let mut runs: Vec<(usize, Edges)> = Vec::new();
        for (index, item) in items.iter().enumerate() {
            let edges = self.analysis.edges(item);
            let before = runs.last().filter(|(_, run)| run.is_regular && edges.is_regular);
            runs.push(before.map_or((index, edges), |&(start, run)| (start, run.then(edges))));
        }
        let mut parts = Vec::new();
        while let Some(&(start, run)) = runs.last() {
            let last = runs.len() - 1;
            if is_lexeme(run, follow) {
                parts.push(self.lexeme(&items[start..=last]));
                follow = run.before(follow);
                runs.truncate(start);
            } else {
                parts.push(self.rule(&items[last], follow));
                follow = self.analysis.edges(&items[last]).before(follow);
                runs.pop();
            }
        }
        group(parts.into_iter().rev(), " ")
    }

    fn lexeme(&mut self, items: &[Expr]) -> String {
        let name = format!("LEXEME{}", self.lines.len());
        self.lines.push(format!("{name}: {}", group(items.iter().map(terminal), " ")));
        name
    }
}

fn is_lexeme(edges: Edges, follow: Letters) -> bool {
    edges.is_regular && edges.more & follow == 0
}

/// Writes `expr` for the lexer.
fn terminal(expr: &Expr) -> String {
    match expr {
        Expr::Text(text) => literal(text),
        Expr::Class { ranges, is_negated } if ranges.is_empty() => {
            if *is_negated { "/(?s:.)/" } else { r"/[^\s\S]/" }.into()
        }
        Expr::Class { ranges, is_negated } => {
            let ranges =
                ranges.iter().map(|it| format!("{}-{}", it.start().escape_unicode(), it.end().escape_unicode()));
            format!("/[{}{}]/", if *is_negated { "^" } else { "" }, String::from_iter(ranges))
        }
        Expr::Rule(number) => format!("RULE{number}"),
        Expr::Sequence(items) => group(items.iter().map(terminal), " "),
        Expr::Choice(options) => group(options.iter().map(terminal), " | "),
        Expr::Repeat(item, least, most) => repeat(&terminal(item), *least, *most),
    }
}

fn group(parts: impl Iterator<Item = String>, separator: &str) -> String {
    match &Vec::from_iter(parts)[..] {
        [] => r#""""#.into(),
        [only] => only.clone(),
        parts => format!("({})", parts.join(separator)),
    }
}

fn repeat(item: &str, least: u32, most: Option<u32>) -> String {
    let item = if item.ends_with('}') { format!("({item})") } else { item.to_owned() };
    format!("{item}{{{least},{}}}", most.map(|most| most.to_string()).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use crate::grammar::constraint::grammar_rule;
    use crate::grammar::testing::{assert_refused, check};

    #[test]
    fn every_construct_means_what_it_does_in_llama_cpp() {
        let grammar = r##"
            # A comment, and a rule over several lines.
            root ::= my-word ("," my_Word){1,2} |
                     "#\x41\u00e9\"\n" . [^a-y\]]? # Another.
                   | ( "<" root ">" ){2} | [-+/]{2,} |
            my-word ::= [a-c]+
            my_Word ::= "x"*
        "##;
        let allowed = ["ab,", "c,xx,x", "#Aé\"\n🦀", "#Aé\"\n\nz", "<a,><<><>>", "-+/", ""];
        check(&grammar_rule(grammar), &allowed, &["ab", "a,,,", "#Aé\"\n", "#Aé\"\nz]", "<a,>", "-"]);
    }

    #[test]
    fn a_rule_does_not_swallow_what_must_follow_it() {
        let sums = r#"root ::= (term ("+" term)* "\n")+
                      term ::= [0-9]+ gap | "(" term ")" gap
                      gap ::= [ \n]*"#;
        check(&grammar_rule(sums), &["1\n", "12 +(3)\n\n4\n"], &["1", "(1\n"]);
        check(&grammar_rule(r#"root ::= "a"+ tail  tail ::= "a" | "a(" root ")""#), &["aa", "aaa(aa)"], &["a"]);
    }

    #[test]
    fn text_inside_recursion_is_one_lexeme() {
        let lark = super::to_lark(r#"root ::= "[" root* "]" | "'" [^']* "'""#).unwrap();
        let rule = lark.lines().find(|line| line.starts_with("rule0")).unwrap();
        assert!(!rule.contains('/'), "{lark}");
    }

    #[test]
    fn lark_keeps_its_own_names_and_ignores() {
        let grammar = "start: answer\nanswer: INT | \"(\" answer \")\"\n%import common.INT\n%ignore \" \"";
        check(&grammar_rule(grammar), &["7", "( (12) )"], &["(7", "a"]);
        check(&grammar_rule("start: \"a ::= b\"?"), &["a ::= b", ""], &["a"]);
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (grammar, words) in [
            ("root ::= a\na ::= 'b'", "line 2: expected a rule's name"),
            ("root ::= word", "`word` is not defined"),
            ("word ::= \"a\"", "`root` is not defined"),
            ("root ::= \"a\"\nroot ::= \"b\"", "twice"),
            ("root ::= \"a", "not closed"),
            ("root ::= [z-a]", "backwards"),
            ("root ::= \"a\"{3,2}", "upper bound"),
            ("root ::= \"\\ué\"", "hex digits"),
            (&format!("root ::= {}", "(".repeat(9999)), "nest at most"),
            ("start: a\n\na: b", "line 3: unknown name"),
            ("start: \"a\" }", "line 1"),
            ("root ::= root", "allows no output"),
            ("", "no start rule"),
        ] {
            assert_refused(&grammar_rule(grammar), words);
        }
    }
}
