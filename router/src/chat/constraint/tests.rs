use std::sync::Arc;
use std::time::Duration;

use penstock_protocol::Token;
use penstock_scheduler::GrammarMatcher;
use penstock_tokenizer::{Frame, Tokenizer};
use rand::prelude::*;
use serde_json::{Map, Value, json};

use super::constrain;
use crate::budget::Budget;
use crate::chat::format::{FORMATS, REASONING_FORMATS, Thinking, ToolCallFormat, is_marker, markers};
use crate::chat::parser::{ReplyParser, ToolCallParser, Until, whole_parts};
use crate::chat::prompt::Traits;
use crate::chat::tool::ToolSchema;
use crate::chat::{Chat, Part, Tool, ToolChoice};
use crate::finish_reason::FinishReason;
use crate::grammar::{Asker, Compiler, GrammarLimits, TokenMatcher};

const END: Token = 0;

/// A model of one family, whose vocabulary has single characters, and its markers if they are special.
struct Model {
    traits: Traits,
    tokenizer: Arc<Tokenizer>,
    size: usize,
}

impl Model {
    fn each() -> impl Iterator<Item = Self> {
        FORMATS.iter().flat_map(|format| [false, true].map(|has_special| Self::new(*format, has_special)))
    }

    fn new(format: ToolCallFormat, has_special: bool) -> Self {
        let mut traits = Traits::PERMISSIVE;
        let sign = if format.call.contains("<|channel|>") { "<|channel|>" } else { "<think>" };
        let reasoning = &REASONING_FORMATS.iter().find(|(signs, _)| signs.contains(&sign)).unwrap().1;
        (traits.format, traits.reasoning) = (format, Some(reasoning));
        let tags = format.texts().into_iter().chain(reasoning.texts()).flat_map(markers);
        let tags = tags.map(|tag| if tag.contains("DSML") { "｜DSML｜" } else { tag });
        let is_token =
            |tag: &&str| *tag == "｜DSML｜" || is_marker(tag) && tag.ends_with(['>', ']']) && !tag.contains('{');
        let special = std::collections::BTreeSet::from_iter(tags.filter(is_token).filter(|_| has_special));
        let special = Vec::from_iter(["<eos>"].into_iter().chain(special));
        let letters = (' '..='~').chain("\n｜▁".chars()).map(String::from);
        let vocabulary = special.iter().map(|&it| it.to_owned()).chain(letters).zip(0..);
        let vocabulary = Map::from_iter(vocabulary.map(|(text, id)| (text, json!(id))));
        let added = special.iter().zip(0..).map(|(text, id)| {
            json!({"id": id, "content": text, "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
        });
        let (folder, size) = (tempfile::tempdir().unwrap(), vocabulary.len());
        let model = json!({"type": "BPE", "vocab": vocabulary, "merges": []});
        let saved = json!({"added_tokens": Value::from_iter(added), "decoder": {"type": "Fuse"}, "model": model});
        std::fs::write(folder.path().join("tokenizer.json"), saved.to_string()).unwrap();
        Self { traits, tokenizer: Arc::new(Tokenizer::load(folder.path(), &Default::default()).unwrap()), size }
    }

    fn matcher(&self, schema: &Value, is_strict: bool, tool_choice: ToolChoice) -> TokenMatcher {
        let tool = Tool::new("f".into(), None, Some(schema.clone()), is_strict);
        let chat = Chat { tool_choice, ..Chat::default() };
        let whole = constrain(&chat, &[&tool], &self.traits, Thinking::Maybe, None, &self.tokenizer).0.unwrap();
        let limits = GrammarLimits { bytes: 1 << 20, time: Duration::from_secs(600), trial: None };
        let compiler = Compiler::new(self.tokenizer.clone(), self.size, &[END], limits);
        let (account, mut runtime) =
            (Budget::unlimited(1).open([0; 32]), tokio::runtime::Builder::new_current_thread());
        let compiled = runtime.enable_time().build().unwrap().block_on(compiler.compile(
            &whole,
            false,
            Asker { account: &account, waits: true },
        ));
        let compiled = compiled.unwrap_or_else(|error| panic!("{error:?} in {}", whole.rules_for("answer")));
        TokenMatcher::new(&compiled, 0, &account).unwrap()
    }

    fn accepts(&self, matcher: &TokenMatcher, text: &str) -> bool {
        let mut tokens = self.tokenizer.encode(&text.to_owned().into(), &Frame::default(), None).unwrap();
        tokens.push(END);
        let mut matcher = matcher.clone();
        (0..tokens.len()).all(|at| matcher.allowed(&tokens[..at]).is_ok_and(|mask| has(&mask, tokens[at])))
    }

    fn call(&self, arguments: &Value) -> String {
        self.traits.format.write(&[("f", arguments.as_object().unwrap().clone())])
    }

    /// Writes whatever the grammar allows, and returns the arguments of the calls that are read from it.
    fn babble(&self, matcher: &TokenMatcher, schema: &Value, random: &mut StdRng) -> Vec<Value> {
        let (mut matcher, mut tokens) = (matcher.clone(), Vec::new());
        while tokens.last() != Some(&END) {
            let mask = matcher.allowed(&tokens).unwrap_or_else(|_| panic!("{:?}", self.tokenizer.decode(&tokens)));
            tokens.push((0..self.size as Token).filter(|&token| has(&mask, token)).choose(random).unwrap());
            if has(&mask, END) && random.random() {
                *tokens.last_mut().unwrap() = END;
            }
            assert!(tokens.len() < 20_000, "{:?}", self.tokenizer.decode(&tokens));
        }
        let text = self.tokenizer.decode(&tokens[..tokens.len() - 1]).unwrap();
        let tools = [("f".into(), ToolSchema { schema: schema.clone(), is_strict: true })].into();
        let calls = ToolCallParser::new(self.traits.format, tools, Until::TextAfterCalls, true);
        let parser = ReplyParser::new(self.traits.reasoning, Thinking::Maybe, calls);
        let (parts, end) = whole_parts(parser, &[&text], FinishReason::EndToken);
        assert!(end == FinishReason::ToolCalls && !parts.iter().any(|it| matches!(it, Part::Text(_))), "{text}");
        let arguments = |part| if let Part::Arguments(json) = part { Some(json) } else { None };
        parts.into_iter().filter_map(arguments).map(|json| json.parse().unwrap_or_else(|_| panic!("{text}"))).collect()
    }
}

fn has(mask: &[u32], token: Token) -> bool {
    mask[token as usize / 32] >> (token % 32) & 1 == 1
}

#[test]
fn a_forced_call_is_in_the_familys_own_format_and_keeps_its_schema() {
    let properties = json!({
        "chart": {"$ref": "#/$defs/Chart"}, "code": {"type": "string", "pattern": "^(?:a.+\\n)+$"},
        "days": {"type": "integer", "maximum": 7}, "kind": {"enum": ["1", "high"]},
        "list": {"type": "array", "items": {"type": "integer"}}, "more": {"type": ["string", "null"]},
        "now": {"type": "boolean"}, "short": {"type": "string", "minLength": 1, "maxLength": 2}
    });
    let schema = json!({"properties": properties, "required": ["days"], "$defs": {"Chart": {"type": "string"}}});
    let whole = json!({"chart": "<a> \"1.10\"\n", "code": "a\"\nab\n", "days": 2, "kind": "1", "list": [1], "more": null, "now": true, "short": "ab"});
    let wrong = [
        json!({}),
        json!({"code": "b\n", "days": 1}),
        json!({"days": 8}),
        json!({"days": 1, "kind": "low"}),
        json!({"days": 1, "short": "abc"}),
    ];
    for model in Model::each() {
        for tool_choice in [ToolChoice::Required, ToolChoice::Auto] {
            let (is_free, matcher) = (tool_choice == ToolChoice::Auto, model.matcher(&schema, true, tool_choice));
            for call in [&whole, &json!({"days": 1})].map(|arguments| model.call(arguments)) {
                assert!(model.accepts(&matcher, &call), "{is_free} {} {call}", model.size);
            }
            for call in wrong.iter().map(|arguments| model.call(arguments)) {
                assert!(!model.accepts(&matcher, &call), "{is_free} {call}");
            }
            let reasoning = model.traits.reasoning.unwrap();
            let next = reasoning.channels.map_or("\n", |channels| channels.next);
            let thought = [reasoning.open, "Hm.", reasoning.close, next].concat();
            let words = [thought.as_str(), reasoning.answer.first().unwrap_or(&""), "Hello"].concat();
            assert_eq!(model.accepts(&matcher, &words), is_free, "{words} {:?}", model.traits.format);
            if is_free {
                assert!(model.accepts(&matcher, &(thought + &model.call(&whole))), "{:?}", model.traits.format);
            }
        }
    }
}

#[test]
fn whatever_the_grammar_allows_is_read_as_a_call_that_fits() {
    let code = json!({"type": "string", "pattern": "^[0-9]{2}$"});
    let part = json!({"type": "string", "pattern": "^[a-z]{0,2}$|^[0-9]$"});
    let properties =
        json!({"code": code, "part": part, "kind": {"enum": ["1", 2]}, "short": {"type": "string", "maxLength": 3}});
    let plain = json!({"properties": properties, "required": ["code"], "additionalProperties": false});
    let mut random = StdRng::seed_from_u64(1);
    // No notation but JSON can keep the second.
    for schema in [plain.clone(), json!({"allOf": [plain]})] {
        for model in Model::each() {
            let matcher = model.matcher(&schema, true, ToolChoice::Named("f".into()));
            // Under harmony a model may always think first, which a random one would never stop doing.
            if model.traits.reasoning.is_some_and(|format| format.channels.is_some()) {
                continue;
            }
            for call in (0..8).flat_map(|_| model.babble(&matcher, &schema, &mut random)) {
                assert!(call["code"].as_str().is_some_and(|code| code.len() == 2), "{call}");
                assert!(call.get("kind").is_none_or(|kind| *kind == "1" || *kind == 2), "{call}");
                assert!(call.get("short").is_none_or(|it| it.as_str().unwrap().chars().count() <= 3), "{call}");
            }
        }
    }
}

#[test]
fn a_loose_tool_keeps_as_much_of_its_schema_as_can_be_compiled() {
    let faults =
        [json!({"type": "string", "pattern": "(?<!a)(b)\\1"}), json!({"$ref": "#/absent"}), json!({"type": 3})];
    for model in Model::each().step_by(2) {
        for fault in &faults {
            let schema = json!({"properties": {"days": {"type": "integer"}, "to": fault}, "required": ["days"]});
            let matcher = model.matcher(&schema, false, ToolChoice::Required);
            assert!(model.accepts(&matcher, &model.call(&json!({"days": 1}))), "{fault} {:?}", model.traits.format);
            assert!(!model.accepts(&matcher, &model.call(&json!({"days": "x"}))), "{fault}");
        }
    }
}
