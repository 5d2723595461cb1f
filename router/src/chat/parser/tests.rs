use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Map, Value, json};

use super::probe::offered;
use super::*;
use crate::chat::format::{FORMATS, REASONING_FORMATS, ReasoningFormat, Thinking, ToolCallFormat, markers};
use crate::chat::part::Part;
use crate::chat::tool::ToolSchema;
use crate::finish_reason::FinishReason::{self, EndToken, Length, StopString, ToolCalls};

const HERMES: &str = "<tool_call>\n{";
const QWEN: &str = "<tool_call>\n<function=";
const GLM: &str = "<tool_call>f<arg_key>";
const LLAMA: &str = "{";
const PYTHONIC: &str = "[f(";
const HARMONY: &str = "<|channel|>";

/// The format whose calls begin so.
fn format(start: &str) -> ToolCallFormat {
    let arguments = Map::from_iter([("a".into(), 1.into())]);
    *FORMATS.iter().find(|format| format.write(&[("f", arguments.clone())]).starts_with(start)).unwrap()
}

fn reasoning(sign: &str) -> Option<&'static ReasoningFormat> {
    REASONING_FORMATS.iter().find(|(signs, _)| signs.contains(&sign)).map(|(_, format)| format)
}

fn parser(sign: &str, thinking: Thinking, format: ToolCallFormat) -> ReplyParser {
    ReplyParser::new(reasoning(sign), thinking, ToolCallParser::new(format, offered(), Until::End, false))
}

/// The whole parts, written as `~thought~`, `text`, and `f(arguments)`, with bars between them. They must be the same
/// if the output comes a character at a time.
#[track_caller]
fn read(parser: ReplyParser, output: &str, finish_reason: FinishReason) -> (String, FinishReason) {
    let whole = read_pieces(parser.clone(), &[output], finish_reason);
    assert_eq!(read_pieces(parser, &Vec::from_iter(output.split_inclusive(|_| true)), finish_reason), whole);
    whole
}

fn read_pieces(parser: ReplyParser, pieces: &[&str], finish_reason: FinishReason) -> (String, FinishReason) {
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
fn check(start: &str, output: &str, expected: &str) {
    let sign = if start == HARMONY { HARMONY } else { "<think>" };
    assert_eq!(read(parser(sign, Thinking::Maybe, format(start)), output, EndToken).0, expected, "{output}");
}

#[test]
fn every_format_reads_back_what_it_writes() {
    let text = " a \"b\" 'c', \\n {d}) </p>\n<é>\n";
    let arguments = json!({"text": text, "count": -2, "note": null, "more": {"a": [1.5, true, "x"], "b": {}}});
    let arguments = arguments.as_object().unwrap();
    for format in FORMATS {
        let calls = [("f", arguments.clone()), ("g", Map::new())];
        let calls = &calls[..if format.between.is_some() { 2 } else { 1 }];
        let output = format.write(calls);
        for is_guided in [false, true] {
            let calls_parser = ToolCallParser::new(format, offered(), Until::End, is_guided);
            let parser = ReplyParser::new(None, Thinking::Never, calls_parser);
            let (parts, finish_reason) = whole_parts(parser, &[&output], EndToken);
            let call = |pair: &[Part]| match pair {
                [Part::Call { name, .. }, Part::Arguments(json)] => json!([name, json.parse::<Value>().unwrap()]),
                _ => panic!("{output} gave {parts:?}"),
            };
            assert_eq!(
                (Value::from_iter(parts.chunks(2).map(call)), finish_reason),
                (json!(calls), ToolCalls),
                "{output}"
            );
        }
    }
}

#[test]
fn each_family_is_read_as_its_models_write() {
    let deepseek = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>";
    let (deepseek_v3, deepseek_v3_1) = (format!("{deepseek}function"), format!("{deepseek}f<"));
    let cases = [
        (HERMES, "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"text\": \"1.10\"}}\n</tool_call>"),
        (QWEN, "<tool_call>\n<function=f>\n<parameter=text>\n1.10\n</parameter>\n</function>\n</tool_call>"),
        (GLM, "<tool_call>f\n<arg_key>text</arg_key>\n<arg_value>1.10</arg_value>\n</tool_call>"),
        (
            "<minimax:",
            "<minimax:tool_call>\n<invoke name=\"f\">\n<parameter name=\"text\">1.10</parameter>\n</invoke>\n</minimax:tool_call>",
        ),
        (
            &deepseek_v3,
            &format!(
                "{deepseek_v3}<｜tool▁sep｜>f\n```json\n{{\"text\": \"1.10\"}}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
            ),
        ),
        (
            &deepseek_v3_1,
            &format!("{deepseek}f<｜tool▁sep｜>{{\"text\": \"1.10\"}}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"),
        ),
        (
            "<|tool_calls_section",
            "<|tool_calls_section_begin|> <|tool_call_begin|> functions.f:12 <|tool_call_argument_begin|> {\"text\": \"1.10\"} <|tool_call_end|><|tool_calls_section_end|>",
        ),
        ("<|tool_call>", "<|tool_call>call:f{text:<|\"|>1.10<|\"|>}<tool_call|><|tool_response>response:f{}"),
        ("[TOOL_CALLS][", r#"[TOOL_CALLS] [{"name": "f", "arguments": {"text": "1.10"}, "id": "abcdefghi"}]"#),
        ("[TOOL_CALLS]f", r#"[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"text": "1.10"}"#),
        ("<|tool_call_start|>", "<|tool_call_start|>[f(text='1.10')]<|tool_call_end|>"),
        ("<|tool_call|>", r#"<|tool_call|>[{"arguments": {"text": "1.10"}, "name": "f"}]"#),
        (
            "<|START_ACTION|>",
            "<|START_ACTION|>[\n {\"tool_call_id\": \"0\", \"tool_name\": \"f\", \"parameters\": {\"text\": \"1.10\"}}\n]<|END_ACTION|>",
        ),
        (PYTHONIC, "[f(text=1.10)]"),
        (LLAMA, r#"<|python_tag|>{"type": "function", "name": "f", "parameters": {"text": "1.10"}}"#),
    ];
    cases.into_iter().for_each(|(start, call)| check(start, &format!("So.\n{call}"), r#"So.|f({"text": "1.10"})"#));
    let f = r#"{"name": "f", "parameters": {"a":1}}"#;
    check(LLAMA, &format!("\n{f}; {f}\n{f}"), r#"f({"a":1})|f({"a":1})|f({"a":1})"#);
    check("f\n", "f\n{\"a\": 1}", r#"f({"a": 1})"#);
    let hinted = |kind| format!("<｜DSML｜parameter name=\"{kind}\" string=\"{kind}\">1</｜DSML｜parameter>");
    let call = format!("<｜DSML｜tool_calls><｜DSML｜invoke name=\"g\">{}{}", hinted(true), hinted(false));
    check("<｜DSML｜tool_calls", &call, r#"g({"true": "1", "false": 1})"#);
}

#[test]
fn harmonys_channels_are_reasoning_text_and_calls() {
    let (thought, next) = ("<|channel|>analysis<|message|>Hm.", "<|end|><|start|>assistant");
    check(HARMONY, &format!("{thought}{next}<|channel|>final<|message|>Hi to=f"), "~Hm.~|Hi to=f");
    check(
        HARMONY,
        &format!("{thought}{next}{thought}<|channel|>final <|constrain|>JSON<|message|>{{}}"),
        "~Hm.Hm.~|{}",
    );
    check(HARMONY, "Hi", "Hi");
    for header in [
        "<|channel|>commentary to=functions.f <|constrain|>json",
        " to=functions.f<|channel|>commentary json",
        "<|channel|>analysis to=f code",
        "<|channel|>commentary to=functions.f<|channel|>commentary",
    ] {
        let preamble = format!("{thought}{next}<|channel|>commentary<|message|>Wait.{next}");
        check(HARMONY, &format!("{preamble}{header}<|message|>{{\"a\":1}}<|call|>more"), r#"~Hm.~|Wait.|f({"a":1})"#);
    }
    check(HARMONY, "<|channel|>commentary to=functions.other <|constrain|>json<|message|>{}", "to=functions.other {}");
}

#[test]
fn other_marks_of_a_thought_and_of_an_answer_are_left_out() {
    for (sign, output) in [
        ("[THINK]", "[THINK]Hm.[/THINK]Hi"),
        ("<|channel>", "<|channel>thought\nHm.\n<channel|>Hi"),
        ("<|START_THINKING|>", "<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|>Hi<|END_RESPONSE|>"),
        ("<response></response>", "<think>Hm.</think><response>Hi</response>"),
    ] {
        assert_eq!(read(parser(sign, Thinking::Maybe, format(HERMES)), output, EndToken).0, "~Hm.~|Hi");
    }
    let granite = parser("<response></response>", Thinking::Maybe, format(HERMES));
    assert_eq!(read(granite, "<response>Hi</response>", EndToken).0, "<response>Hi</response>");
}

#[test]
fn an_envelope_has_its_fields_in_any_order_and_its_arguments_in_any_form() {
    let call = |json: &str| format!("<tool_call>\n{json}\n</tool_call>");
    let (f, g) = (call(r#"{"name": "f", "arguments": {"a": "}\"</tool_call>"}}"#), call(r#"{"name":"g"}"#));
    check(HERMES, &format!("Sure.\n{f}\n{g}\n"), r#"Sure.|f({"a": "}\"</tool_call>"})|g({})"#);
    check(HERMES, &format!("{g} Done."), "g({})| Done.");
    check(HERMES, &call(r#"{"arguments": {"a": [1]}, "name": "f"}"#), r#"f({"a": [1]})"#);
    check(HERMES, &call(r#"{"name": "f", "arguments": "{\"a\": 1}"}"#), r#"f({"a": 1})"#);
    check(HERMES, &call(r#"{"name": "f", "arguments": null}"#), "f({})");
    check(HERMES, &call(r#"{"type": "function", "function": {"name": "f", "arguments": {}}}"#), "f({})");
}

#[test]
fn a_slip_is_a_call_where_the_intent_is_plain() {
    let json = r#"{"name": "f", "arguments": {"text": "x", "count": 2}}"#;
    let tags = "<parameter=text>\nx\n</parameter>\n<parameter=count>\n2";
    let slips = [
        json.into(),
        format!("<tool_call>{json}"),
        format!("<tool_call>{}\n</tool_call>", json.trim_end_matches('}')),
        format!("<tool_call>{}", json.trim_end_matches('}')),
        format!("<tool_call>{json}}}</tool_call>"),
        format!("<tool_call>[{json}]</tool_call>"),
        format!("<tool_call>\n```json\n{json}\n```\n</tool_call>"),
        format!("```json\n{json}\n```"),
        format!("<tools>\n{json}\n</tools>"),
        format!("<function_call>{json}</function_call>"),
        "<tool_call>{'name': 'functions.f', 'arguments': {text: 'x', 'count': \"2\",}}</tool_call>".into(),
        r#"<tool_call>f{"text": "x" "count": 2}</tool_call>"#.into(),
        r#"<tool_call><function=f>{"text": "x", "count": 2}</function></tool_call>"#.into(),
        "<tool_call>f(text='x', count=2)</tool_call>".into(),
        "[f(text=\"x\", count=\"2\")".into(),
        format!("<function=f>\n{tags}\n</parameter>\n</function>\n</tool_call>"),
        format!("<tool_call>\n<function=\"f\">\n{tags}\n</function>\n</tool_call>"),
        format!("<tool_call>\n<function=f>\n{tags}\n</tool_call>"),
        format!("<tool_call>\n<function=f>\n{}", tags.replace("</parameter>\n", "")),
    ];
    for start in [HERMES, QWEN, GLM, LLAMA, PYTHONIC] {
        slips.iter().for_each(|slip| check(start, slip, r#"f({"text": "x", "count": 2})"#));
    }
    let open = r#"<tool_call>{"name": "f", "arguments": {}"#;
    check(HERMES, &format!("{open}\n</tool_call>{open}}}\n{open}}}"), "f({})|f({})|f({})");
    check(QWEN, "<tool_call><function=g></tool_call><tool_call><function=f> So", "g({})|f({})| So");
    let unclosed = "<tool_call>f<arg_key>text</arg_key><arg_value>x</tool_call>";
    check(GLM, &unclosed.repeat(2), r#"f({"text": "x"})|f({"text": "x"})"#);
    check(HERMES, "<tool_call>{\"name\": \"f\", \"arguments\": {\"a\": \"\n\\d\"}}", r#"f({"a": "\n\\d"})"#);
}

#[test]
fn under_a_grammar_no_slip_escapes_its_schema() {
    for output in [r#"{"name": "f", "arguments": {}}"#, "<function=f></function>", "[f()]"] {
        let calls = ToolCallParser::new(format(QWEN), offered(), Until::TextAfterCalls, true);
        assert_eq!(read(ReplyParser::new(None, Thinking::Never, calls), output, EndToken), (output.into(), EndToken));
    }
}

#[test]
fn beside_a_strict_tool_a_slip_still_calls_a_loose_one() {
    let mut loose = offered();
    loose.remove("f");
    let calls = ToolCallParser::new(format("<minimax:"), offered(), Until::TextAfterCalls, true).with_slips(loose);
    let from = |output: &str| read(ReplyParser::new(None, Thinking::Never, calls.clone()), output, EndToken).0;
    let (f, g) = ("<invoke name=\"f\"></invoke>", "<invoke name=\"g\"></invoke>");
    assert_eq!(from(f), f);
    assert_eq!(from(&[g, f].concat()), "g({})");
    assert_eq!(from(&format!("{g}<minimax:tool_call>{f}{f}")), "g({})|f({})|f({})");
}

#[test]
fn a_string_may_hold_the_tags_of_its_own_format() {
    let text = "a</parameter> b\n<parameter=text>\n</function> c\n</tool_call> d";
    let call = format!("<tool_call>\n<function=f>\n<parameter=text>\n{text}\n</parameter>\n</function>\n</tool_call>");
    check(QWEN, &call, &format!("f({{\"text\": {}}})", json!(text)));
}

#[test]
fn pythons_literals_become_json() {
    let call = r#"[f(a=(1, None), b={'k': [True]}, c='it's', d="""x"y""", e=r'\d', g='\x41\'', h=.5), g()]"#;
    let json =
        r#"{"a": [1, null], "b": {"k": [true]}, "c": "it's", "d": "x\"y", "e": "\\d", "g": "\u0041'", "h": 0.5}"#;
    check(PYTHONIC, call, &format!("f({json})|g({{}})"));
}

#[test]
fn a_bare_value_takes_the_type_of_its_schema() {
    let definitions = json!({"Chart": {"type": "string"}, "Loop": {"$ref": "#/$defs/Loop"}});
    let cases = [
        (json!({"$ref": "#/$defs/Chart"}), "1.10", r#""1.10""#),
        (json!({"allOf": [{"$ref": "#/$defs/Chart"}]}), "[1]", r#""[1]""#),
        (json!({"anyOf": [{"$ref": "#/$defs/Chart"}, {"type": "null"}]}), "2", r#""2""#),
        (json!({"anyOf": [{"$ref": "#/$defs/Chart"}, {"type": "null"}]}), "None", "null"),
        (json!({"type": ["string", "array"]}), "['a']", r#"["a"]"#),
        (json!({"type": "string"}), "null", r#""null""#),
        (json!({"type": "string"}), "\"a\"", r#""\"a\"""#),
        (json!({"enum": ["1", 2]}), "1", r#""1""#),
        (json!({"enum": ["1", 2]}), "2", "2"),
        (json!({"const": "true"}), "true", r#""true""#),
        (json!({"oneOf": [{"type": "integer"}, {"const": "auto"}]}), "3", "3"),
        (json!({"type": "number"}), "1.10", "1.10"),
        (json!({"type": "boolean"}), "True", "true"),
        (json!({"type": "integer"}), "many", r#""many""#),
        (json!({}), "007", r#""007""#),
        (json!({"$ref": "#/$defs/Loop"}), "1", "1"),
    ];
    for (property, text, json) in cases {
        let schema = json!({"$ref": "#/definitions/Root", "definitions": {"Root": {"properties": {"a": property}}}, "$defs": definitions});
        let tools = [("f".into(), ToolSchema { schema, is_strict: false })].into();
        let parser =
            ReplyParser::new(None, Thinking::Never, ToolCallParser::new(format(QWEN), tools, Until::End, false));
        let call = format!("<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>");
        assert_eq!(read(parser, &call, EndToken).0, format!("f({{\"a\": {json}}})"), "{property}");
    }
}

#[test]
fn a_call_that_a_continued_message_has_begun_comes_whole() {
    let after = |start, message: &str, output: &str| {
        let mut parser = parser("<think>", Thinking::Never, format(start));
        parser.resume(message);
        read(parser, output, EndToken)
    };
    for (start, whole) in [
        (HERMES, r#"<tool_call>{"name": "g"}</tool_call> And <tool_call>¦{"name": "f¦", "arguments": {"a¦": 1}}"#),
        (QWEN, "<tool_call>¦<function=f>¦<parameter=a>¦1</parameter>¦</function>"),
        (LLAMA, r#"{¦"name": "f", "parameters": {"a": ¦1}}"#),
        ("[TOOL_CALLS]f", r#"[TOOL_CALLS]¦f[ARGS]¦{"a": 1}"#),
        (PYTHONIC, "[¦f(¦a=¦1)]"),
    ] {
        for (at, _) in whole.match_indices('¦') {
            let [message, output] = [&whole[..at], &whole[at..]].map(|half| half.replace('¦', ""));
            assert_eq!(after(start, &message, &output), (r#"f({"a": 1})"#.into(), ToolCalls), "{message}");
        }
    }
    for message in ["<tool_call>", r#"<tool_call>{"name": "g"}</tool_call>"#, "<think><tool_call>{</think>"] {
        assert_eq!(after(HERMES, message, "no"), ("no".into(), EndToken));
    }
}

#[test]
fn a_marker_that_a_continued_message_has_begun_costs_the_reply_no_text() {
    for (sign, start, message, output) in [
        ("<think>", HERMES, r#"<tool_call>{"name": "g"}</tool_c"#, "all>日本語です"),
        ("<think>", HERMES, "<tool_call>{\"name\": \"g\"}\n", "</tool_call>日本語です"),
        (HARMONY, HARMONY, "So<|", "end|><|start|>assistant<|channel|>final<|message|>日本語です"),
    ] {
        let mut parser = parser(sign, Thinking::Never, format(start));
        parser.resume(message);
        assert_eq!(read(parser, output, EndToken).0, "日本語です", "{message}");
    }
}

#[test]
fn gemmas_keys_may_hold_spaces() {
    let call = "<|tool_call>call:g{file name:1,by:{Size (kB):2}}<tool_call|>";
    check("<|tool_call>", call, r#"g({"file name": 1, "by": {"Size (kB)": 2}})"#);
}

#[test]
fn a_slip_that_an_unclosed_thought_quotes_as_code_is_no_call() {
    check(HERMES, "<think>They write `<function=f>` there.", "~They write `<function=f>` there.~");
    check(HERMES, "<think>Run `ls`.<function=f></function>", "~Run `ls`.~|f({})");
}

#[test]
fn what_is_no_call_of_an_offered_tool_stays_text() {
    let outputs = [
        " <tool_call>\n{\"name\": \"other\", \"arguments\": {}}\n</tool_call> ",
        "<tool_call>\n<function=other>\n</function>\n</tool_call>",
        "<tool_call><function=f",
        "Write <tool_call>f and then <tool_",
        r#"<tool_call>{"name": "f", "arguments": 3}"#,
        r#"{"name": "f"}"#,
        r#"{"name": "f", "age": 3, "parameters": {}}"#,
        r#"As in {"name": "f", "parameters": {}}"#,
        "<|python_tag|>print(1)",
        r#"[TOOL_CALLS][{"name": "other", "arguments": {}}]"#,
        "[TOOL_CALLS]other[ARGS]{}",
        "[TOOL_CALLS]f[AR",
        "[f(x) for x in y]",
        "[fa(a=1)]",
        "Try `[f(a=1)]`, or\n```python\n[f(a=1)]\n```",
        "\n<thin",
        "a <think>b</think>",
    ];
    for (format, output) in FORMATS.iter().flat_map(|format| outputs.map(|output| (format, output))) {
        assert_eq!(read(parser("<think>", Thinking::Maybe, *format), output, EndToken).0, output);
    }
}

#[test]
fn a_call_in_a_thought_counts_only_if_the_thought_is_never_closed() {
    let call = r#"<tool_call>{"name": "f"}</tool_call>"#;
    check(HERMES, &format!("<think>\nOr {call}?\n</think>\n\n{call}"), &format!("~Or {call}?~|f({{}})"));
    check(HERMES, "<think>\n\n</think>\n\nHi", "Hi");
    let from = |thinking, output: &str, end| read(parser("<think>", thinking, format(HERMES)), output, end);
    assert_eq!(from(Thinking::Begun, &format!("Hm.\n{call}"), EndToken), ("~Hm.~|f({})".into(), ToolCalls));
    assert_eq!(from(Thinking::Begun, &format!("Hm.\n{call}"), Length), (format!("~Hm.\n{call}~"), Length));
    assert_eq!(from(Thinking::Begun, "\nHm.</think>Hi", Length).0, "~Hm.~|Hi");
    assert_eq!(from(Thinking::Continued, " so </thi", Length).0, "~ so </thi~");
    assert_eq!(from(Thinking::Never, "<think>a</think>", Length).0, "<think>a</think>");
}

#[test]
fn a_call_is_whole_if_the_stop_string_is_the_tag_that_closes_it() {
    let stopped = |output, stop| {
        let (parts, reason) = parser("<think>", Thinking::Never, format(GLM)).read_to_stop(output, stop);
        let json = |part| if let Part::Arguments(json) = part { json } else { String::new() };
        (parts.into_iter().map(json).collect::<String>(), reason.unwrap())
    };
    let (open, closed) = ("<tool_call>f<arg_key>text</arg_key><arg_value>a", r#"{"text": "a"}"#);
    let whole = format!("{open}</arg_value>");
    assert_eq!(stopped(&whole, "</tool_call>"), (closed.into(), ToolCalls));
    assert_eq!(stopped(&whole, "<arg_key>"), (r#"{"text": "a"#.into(), StopString));
    assert_eq!(stopped(open, "</tool_call>"), (r#"{"text": "a"#.into(), StopString));
}

#[test]
fn a_reply_ends_with_its_calls_unless_it_is_cut_off() {
    let (begun, whole) = (r#"<tool_call>{"name": "f", "arguments": {"a"#, r#"<tool_call>{"name": "f"}"#);
    let ended = |start, output, end| read(parser("<think>", Thinking::Never, format(start)), output, end);
    assert_eq!(ended(HERMES, begun, Length), (r#"f({"a)"#.into(), Length));
    assert_eq!(ended(HERMES, begun, StopString).1, StopString);
    assert_eq!(ended(HERMES, whole, StopString).1, ToolCalls);
    assert_eq!(ended(HERMES, "Hi", EndToken).1, EndToken);
    let tagged = "<tool_call><function=f><parameter=text>a</parameter><parameter=note>b</parameter><param";
    assert_eq!(ended(QWEN, tagged, Length), (r#"f({"text": "a", "note": )"#.into(), Length));
    let until =
        |until| ReplyParser::new(None, Thinking::Never, ToolCallParser::new(format(HERMES), offered(), until, true));
    assert_eq!(until(Until::FirstCall).read(whole, None).1, Some(ToolCalls));
    let wordy = format!("{whole}</tool_call>\n{whole}</tool_call>\nSo");
    assert_eq!(read(until(Until::TextAfterCalls), &wordy, Length), ("f({})|f({})".into(), ToolCalls));
}

#[test]
fn text_and_strings_are_given_out_as_they_come() {
    let gained = |start, output| parser("<think>", Thinking::Maybe, format(start)).read(output, None).0.pop();
    assert_eq!(gained(PYTHONIC, "A [link] and <b>"), Some(Part::Text("A [link] and <b>".into())));
    for (start, output) in [(QWEN, "<tool_call><function=f><parameter=text>\nab"), (PYTHONIC, "[f(text='ab")] {
        assert_eq!(gained(start, output), Some(Part::Arguments(r#"{"text": "ab"#.into())));
    }
}

/// A parser that went back over what it holds would take hours here.
#[test]
fn a_long_output_that_never_decides_is_read_once() {
    let starts =
        ["", "<think><tool_call>{", "<tool_call><function=f><parameter=a>", "[f(a=", "<tool_call>{\"arguments\": {a:"];
    for (start, again) in starts.into_iter().flat_map(|start| ["<tool_call>", "[", "x", "<"].map(|it| (start, it))) {
        let pieces = [vec![start], vec![again; 50_000]].concat();
        assert_eq!(whole_parts(parser("<think>", Thinking::Maybe, format(QWEN)), &pieces, Length).1, Length);
    }
}

#[test]
fn the_parts_do_not_depend_on_the_cuts_and_no_text_is_lost() {
    let common = r#"<think>¦</think>¦<tool_call>¦</tool_call>¦<function=f>¦<parameter=a>¦</parameter>¦{"name": "f"¦{"name": "h"¦, "arguments": ¦{"é": ¦count=¦f(¦{}¦{¦}¦[¦]¦)¦"¦'¦\¦u00¦,¦:¦;¦<¦ ¦null¦1.¦日¦```"#;
    let config = Config { rng_seed: RngSeed::Fixed(3), cases: 4000, failure_persistence: None, ..Config::default() };
    let picks = prop::collection::vec(any::<prop::sample::Index>(), 0..16);
    proptest!(config, |(format in 0..FORMATS.len(), manner in 0..REASONING_FORMATS.len(), picks in picks, cuts: u128)| {
        let (format, (signs, thought)) = (FORMATS[format], &REASONING_FORMATS[manner]);
        let head = [format.open, &format.head(format.call, "f", "0")].concat();
        let own = format.texts().into_iter().chain(thought.texts());
        let own = own.flat_map(|text| markers(text).chain([text])).map(|it| it.replace("{name}", "f").replace("{key}", "text"));
        let fragments = Vec::from_iter(common.split('¦').chain(["\n"]).chain([&*head; 6]).map(String::from).chain(own));
        let text = String::from_iter(picks.iter().map(|pick| pick.get(&fragments).as_str()));
        let is_cut = |&at: &usize| text.is_char_boundary(at) && (cuts >> (at % 128)) & 1 == 1;
        let ends: Vec<usize> = [0].into_iter().chain((0..text.len()).filter(is_cut)).chain([text.len()]).collect();
        let pieces: Vec<&str> = ends.windows(2).map(|pair| &text[pair[0]..pair[1]]).collect();
        for (thinking, end) in [(Thinking::Maybe, EndToken), (Thinking::Begun, EndToken), (Thinking::Maybe, Length)] {
            let from = |pieces: &[&str]| read_pieces(parser(signs[0], thinking, format), pieces, end);
            prop_assert_eq!(from(&pieces), from(&[&text]), "{}", text);
        }
        let (parts, end) = whole_parts(parser("", Thinking::Never, format), &pieces, EndToken);
        prop_assert!(end == ToolCalls || text.is_empty() || parts == [Part::Text(text.clone())], "{parts:?}");
        // Only a string that is never closed leaves the arguments incomplete.
        for json in parts.iter().filter_map(|part| if let Part::Arguments(json) = part { Some(json) } else { None }) {
            let fault = json.parse::<Value>().err();
            prop_assert!(fault.is_none_or(|fault| fault.is_eof()), "{text} gave {json}");
        }
    });
}
