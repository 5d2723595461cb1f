use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::probe::{FORMATS, offered, whole_parts};
use super::*;
use crate::chat::part::Part;
use crate::chat::reasoning::Thinking;
use crate::chat::tool_format::ToolCallFormat;
use crate::finish_reason::FinishReason;

fn parser(thinking: Thinking, syntax: ToolCallFormat) -> ReplyParser {
    ReplyParser::new(thinking, syntax, offered(), Until::End)
}

/// The whole parts, written as `~thought~`, `text`, and `f(arguments)`, with bars between them.
fn read(parser: ReplyParser, pieces: &[&str], finish_reason: FinishReason) -> (String, FinishReason) {
    let (parts, finish_reason) = whole_parts(parser, pieces, finish_reason);
    let show = |part: Part| match part {
        Part::Reasoning(text) => format!("|~{text}~"),
        Part::Text(text) => format!("|{text}"),
        Part::Call { name, .. } => format!("|{name}"),
        Part::Arguments(text) => format!("({text})"),
    };
    (parts.into_iter().map(show).collect::<String>().replacen('|', "", 1), finish_reason)
}

#[track_caller]
fn check(syntax: ToolCallFormat, output: &str, expected: &str) {
    assert_eq!(read(parser(Thinking::Maybe, syntax), &[output], FinishReason::EndToken).0, expected);
}

#[test]
fn hermes_calls_come_between_tags() {
    let call = |json: &str| format!("<tool_call>\n{json}\n</tool_call>");
    let (f, g) = (call(r#"{"name": "f", "arguments": {"a": "}\"</tool_call>"}}"#), call(r#"{"name":"g"}"#));
    check(ToolCallFormat::Hermes, &format!("Sure.\n{f}\n{g}\n"), r#"Sure.|f({"a": "}\"</tool_call>"})|g({})"#);
    check(ToolCallFormat::Hermes, &format!("{g} Done."), "g({})| Done.");
    check(ToolCallFormat::Hermes, &call(r#"{"arguments": {"a": [1]}, "name": "f"}"#), r#"f({"a": [1]})"#);
    check(ToolCallFormat::Hermes, &call(r#"{"name": "f", "arguments": "{\"a\": 1}"}"#), r#"f({"a": 1})"#);
    check(ToolCallFormat::Hermes, &call(r#"{"name": "f", "arguments": null}"#), "f({})");
}

#[test]
fn a_call_survives_a_forgotten_brace_or_closing_tag() {
    let open = r#"<tool_call>{"name": "f", "arguments": {}"#;
    check(ToolCallFormat::Hermes, &format!("{open}\n</tool_call>{open}}}\n{open}}}"), "f({})|f({})|f({})");
}

#[test]
fn tagged_calls_become_json_by_the_types_of_their_parameters() {
    let call = |name: &str, arguments: &[(&str, &str)]| {
        let each = arguments.iter().map(|(name, value)| format!("<parameter={name}>\n{value}\n</parameter>\n"));
        format!("<tool_call>\n<function={name}>\n{}</function>\n</tool_call>", each.collect::<String>())
    };
    let f = call("f", &[("text", "1"), ("a", "[1]"), ("b", "True"), ("c", " <\"c\">\n"), ("note", "None")]);
    let json = r#"{"text": "1", "a": [1], "b": true, "c": " <\"c\">\n", "note": null}"#;
    check(
        ToolCallFormat::Qwen3Coder,
        &format!("Sure.\n\n{f}\n{}", call("g", &[])),
        &format!("Sure.|f({json})|g({{}})"),
    );
    check(
        ToolCallFormat::Qwen3Coder,
        &call("f", &[("note", "2"), ("text", "null")]),
        r#"f({"note": "2", "text": "null"})"#,
    );
    check(
        ToolCallFormat::Qwen3Coder,
        "<tool_call><function=g></tool_call><tool_call><function=f> So",
        "g({})|f({})| So",
    );
    check(ToolCallFormat::Qwen3Coder, "<tool_call>\n{\"name\": \"g\"}\n</tool_call>", "g({})");
}

#[test]
fn a_call_that_a_continued_message_has_begun_comes_whole() {
    let after = |syntax, message: &str, output: &str| {
        let mut parser = parser(Thinking::Never, syntax);
        parser.resume(message);
        read(parser, &[output], FinishReason::EndToken)
    };
    for (syntax, whole) in [
        (
            ToolCallFormat::Hermes,
            r#"<tool_call>{"name": "g"}</tool_call> And <tool_call>¦{"name": "f¦", "arguments": {"a¦": 1}}"#,
        ),
        (ToolCallFormat::Qwen3Coder, "<tool_call>¦<function=f>¦<parameter=a>¦1</parameter>¦</function>"),
        (ToolCallFormat::Llama, r#"{¦"name": "f", "parameters": {"a": ¦1}}"#),
        (ToolCallFormat::MistralNamed, r#"[TOOL_CALLS]¦f[ARGS]¦{"a": 1}"#),
    ] {
        for (at, _) in whole.match_indices('¦') {
            let [message, output] = [&whole[..at], &whole[at..]].map(|half| half.replace('¦', ""));
            assert_eq!(
                after(syntax, &message, &output),
                (r#"f({"a": 1})"#.into(), FinishReason::ToolCalls),
                "{message}"
            );
        }
    }
    for message in ["<tool_call>", r#"<tool_call>{"name": "g"}</tool_call>"#, "<think><tool_call>{</think>"] {
        assert_eq!(after(ToolCallFormat::Hermes, message, "no"), ("no".into(), FinishReason::EndToken));
    }
}

#[test]
fn llamas_calls_are_the_whole_reply_or_follow_its_tag() {
    let f = r#"{"type": "function", "name": "f", "parameters": {"a": 1}}"#;
    check(ToolCallFormat::Llama, &format!("\n{f}; {f}\n{f}"), r#"f({"a": 1})|f({"a": 1})|f({"a": 1})"#);
    check(ToolCallFormat::Llama, &format!("So <|python_tag|>{f}"), r#"So|f({"a": 1})"#);
}

#[test]
fn mistrals_calls_are_a_list_or_named_one_by_one() {
    let list =
        r#"[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}, "id": "abcdefghi"}, {"name": "g", "arguments": {}}]"#;
    check(ToolCallFormat::MistralList, list, r#"f({"a": 1})|g({})"#);
    let named = r#"Well.[TOOL_CALLS]f[ARGS]{"a": 1}[TOOL_CALLS]g[CALL_ID]abcdefghi[ARGS]{}"#;
    check(ToolCallFormat::MistralNamed, named, r#"Well.|f({"a": 1})|g({})"#);
}

#[test]
fn what_is_no_call_of_an_offered_tool_stays_text() {
    let outputs = [
        " <tool_call>\n{\"name\": \"other\", \"arguments\": {}}\n</tool_call> ",
        "<tool_call>\n<function=other>\n</function>\n</tool_call>",
        "<tool_call><function=f",
        "Write <tool_call> and then <tool_",
        r#"<tool_call>{"name": "f", "arguments": 3}"#,
        r#"{"name": "f"}"#,
        r#"{"name": "f", "age": 3, "parameters": {}}"#,
        r#"As in {"name": "f", "parameters": {}}"#,
        "<|python_tag|>print(1)",
        r#"[TOOL_CALLS][{"name": "other", "arguments": {}}]"#,
        "[TOOL_CALLS]other[ARGS]{}",
        "[TOOL_CALLS]f[AR",
        "\n<thin",
        "a <think>b</think>",
    ];
    FORMATS.iter().for_each(|&syntax| outputs.iter().for_each(|output| check(syntax, output, output)));
}

#[test]
fn thinking_is_set_apart_and_makes_no_calls() {
    let call = r#"<tool_call>{"name": "f"}</tool_call>"#;
    check(
        ToolCallFormat::Hermes,
        &format!("<think>\nOr {call}?\n</think>\n\n{call}"),
        &format!("~Or {call}?~|f({{}})"),
    );
    check(ToolCallFormat::Hermes, "<think>\n\n</think>\n\nHi", "Hi");
    let from = |thinking, output| read(parser(thinking, ToolCallFormat::Hermes), &[output], FinishReason::Length).0;
    assert_eq!(from(Thinking::Begun, "\nHm.</think>Hi"), "~Hm.~|Hi");
    assert_eq!(from(Thinking::Continued, " so </thi"), "~ so </thi~");
    assert_eq!(from(Thinking::Never, "<think>a</think>"), "<think>a</think>");
}

#[test]
fn a_reply_ends_with_its_calls_unless_it_is_cut_off() {
    let (begun, whole) = (r#"<tool_call>{"name": "f", "arguments": {"a"#, r#"<tool_call>{"name": "f"}"#);
    let finish_reason =
        |output, finish_reason| read(parser(Thinking::Never, ToolCallFormat::Hermes), &[output], finish_reason);
    assert_eq!(finish_reason(begun, FinishReason::Length), (r#"f({"a)"#.into(), FinishReason::Length));
    assert_eq!(finish_reason(begun, FinishReason::StopString).1, FinishReason::StopString);
    assert_eq!(finish_reason(whole, FinishReason::StopString).1, FinishReason::ToolCalls);
    assert_eq!(finish_reason("Hi", FinishReason::EndToken).1, FinishReason::EndToken);
    let until = |until| ReplyParser::new(Thinking::Never, ToolCallFormat::Hermes, offered(), until);
    assert_eq!(until(Until::FirstCall).read(whole, None).1, Some(FinishReason::ToolCalls));
    let wordy =
        read(until(Until::TextAfterCalls), &[whole, "</tool_call>\n", whole, "</tool_call>\nSo"], FinishReason::Length);
    assert_eq!(wordy, ("f({})|f({})".into(), FinishReason::ToolCalls));
}

#[test]
fn the_parts_do_not_depend_on_the_cuts_and_no_text_is_lost() {
    let fragments = r#"<think>¦</think>¦<tool_call>¦</tool_call>¦<|python_tag|>¦[TOOL_CALLS]¦f[ARGS]¦<function=f>¦<parameter=a>¦</parameter>¦</function>¦{"name": "f"¦{"name": "h"¦, "arguments": ¦"parameters":¦{"é": ¦{}¦{¦}¦[¦]¦"¦\¦,¦;¦<¦ ¦null¦日"#;
    let fragments: Vec<&str> = fragments.split('¦').chain(["\n"]).collect();
    let texts = prop::collection::vec(prop::sample::select(fragments), 0..14).prop_map(|parts| parts.concat());
    let config = Config { rng_seed: RngSeed::Fixed(3), cases: 3000, failure_persistence: None, ..Config::default() };
    proptest!(config, |(text in texts, cuts: u128)| {
        let is_cut = |&at: &usize| text.is_char_boundary(at) && (cuts >> (at % 128)) & 1 == 1;
        let ends: Vec<usize> = [0].into_iter().chain((0..text.len()).filter(is_cut)).chain([text.len()]).collect();
        let pieces: Vec<&str> = ends.windows(2).map(|pair| &text[pair[0]..pair[1]]).collect();
        for syntax in FORMATS {
            let from = |thinking, pieces: &[&str]| read(parser(thinking, syntax), pieces, FinishReason::EndToken);
            prop_assert_eq!(from(Thinking::Maybe, &pieces), from(Thinking::Maybe, &[&text]));
            let (shown, finish_reason) = from(Thinking::Never, &pieces);
            prop_assert!(finish_reason == FinishReason::ToolCalls || shown == text, "{shown:?}");
        }
    });
}
