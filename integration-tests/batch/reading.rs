//! Inputs as people save them.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};

use super::{BAD_RECORDS, Job, Ran, lines, records};
use crate::support::{Tiny, assert_mentions, column};

const FLAGS: &str = "--input-key body --max-new-tokens 1";

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Without what the model adds.
fn own(ran: &Ran) -> Value {
    let mut rows = ran.rows();
    let is_own = |name: &str| !["generated_text", "finish_reason"].contains(&name);
    rows.iter_mut().for_each(|row| row.as_object_mut().unwrap().retain(|name, _| is_own(name)));
    rows.into()
}

#[test]
fn every_form_of_one_table_reads_alike() {
    let tiny = Tiny::new("llama");
    let job = Job::new(tiny.folder());
    let expected = json!([{"id": "1", "Body": "„groß“, t5; \"t6\"\nt7"}, {"id": "2", "Body": "t8 €"}]);
    let with = |it: &str| format!("id{it}Body\n1{it}\"„groß“, t5; \"\"t6\"\"\nt7\"\n2{it}t8 €\n");
    let (csv, jsonl) = (with(","), lines(expected.as_array().unwrap()));
    let wide = |text: &str, unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect::<Vec<_>>();
    let indented = |value: &Value| serde_json::to_string_pretty(value).unwrap();
    let forms: [(&str, Vec<u8>); 12] = [
        ("a.csv", format!("\u{feff}{}", csv.replace('\n', "\r\n")).into()),
        ("a.CSV", format!("Body;\nExported: today, at noon;\n;\n{} \n;\n", with(";")).into()),
        ("a.csv", format!("sep=|\r{}", with("|").replace('\n', "\r")).into()),
        ("a.csv", with(", ").into()),
        ("a.csv", csv.replace("Body\n", "Body ,\n").replace("\n2", ",\n\n2").trim_end().into()),
        ("a.csv.gz", gzip(&encoding_rs::WINDOWS_1252.encode(&csv).0)),
        ("a.txt", wide(&format!("\u{feff}{}", with("\t")), u16::to_le_bytes)),
        ("a.jsonl", wide(&format!("\u{feff}{jsonl}"), u16::to_be_bytes)),
        ("a.json", format!("```json\n// [a, note]\n{}\n```", indented(&expected)).into()),
        ("a.json", (indented(&expected[0]) + &indented(&expected[1])).into()),
        ("-", jsonl.lines().flat_map(|line| gzip(format!("\u{feff}{line}\n").as_bytes())).collect()),
        ("-", csv.clone().into()),
    ];
    for (name, bytes) in forms {
        job.write(name, &bytes);
        let ran = Ran::of(&mut job.command(&format!("{FLAGS} --input {name}")), if name == "-" { &bytes } else { b"" });
        assert_eq!(own(&ran.ends_with(0)), expected, "{name}: {}", String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn plain_lines_and_a_single_column_keep_their_commas_and_brackets() {
    let tiny = Tiny::new("llama");
    let job = Job::new(tiny.folder());
    let texts = ["[INST] Well, t5", "\"No,\" she said", "Лапи, t6"];
    job.write("a.txt", texts.join(" \r\n\r\n"));
    job.write("a.csv", encoding_rs::WINDOWS_1251.encode(&format!("BODY\n{}", texts.join("\n"))).0);
    assert_eq!(column(&job.run("--input a.txt --max-new-tokens 1").ends_with(0).rows(), "/text"), texts);
    let ran = job.run(&format!("{FLAGS} --input a.csv --input-encoding cp1251"));
    assert_eq!(column(&ran.ends_with(0).rows(), "/BODY"), texts);
}

#[test]
fn an_encoding_is_detected_or_else_asked_for() {
    let tiny = Tiny::new("llama");
    let job = Job::new(tiny.folder());
    let run = |bytes: &[u8], flags: &str| {
        job.write("a.csv", bytes);
        job.run(&format!("{FLAGS} --input a.csv {flags}"))
    };
    for (encoding, text) in [
        (encoding_rs::WINDOWS_1252, "It costs £25"),
        (encoding_rs::WINDOWS_1251, "Сегодня хорошая погода."),
        (encoding_rs::SHIFT_JIS, "今日は良い天気ですね。"),
    ] {
        let rows = run(&encoding.encode(&format!("id,body\r\n1,{text}\r\n")).0, "").ends_with(0).rows();
        assert_eq!(column(&rows, "/body"), [text]);
    }
    run(b"body\ncaf\xc3\xa9\ncaf\xe9\n", "").assert_refused_at_once(&["line 3", "--input-encoding utf-8"]);
    run(b"body\nLe caf\x8e est tr\x8fs bon\n", "").assert_refused_at_once(&["control characters", "--input-encoding"]);
    let unmarked = Vec::from_iter("body\nt5\n".encode_utf16().flat_map(u16::to_le_bytes));
    run(&unmarked, "").assert_refused_at_once(&["byte-order mark", "--input-encoding utf-16le"]);
    assert_eq!(column(&run(&unmarked, "--input-encoding utf-16le").ends_with(0).rows(), "/body"), ["t5"]);
}

#[test]
fn a_broken_row_or_item_costs_no_other() {
    let tiny = Tiny::new("llama");
    let job = Job::new(tiny.folder());
    job.write("a.csv", ",body,note,note\n0,\"t5,a,b\n1,t6,a,b\n2,\"t7\"\n3,t8,t9,a,b\n4\n5,\"t5");
    let rows = own(&job.run(&format!("{FLAGS} --input a.csv")).ends_with(BAD_RECORDS));
    assert_eq!(rows[1], json!({"column_1": "1", "body": "t6", "note": "a", "note_2": "b"}));
    assert_eq!(rows[2], json!({"column_1": "2", "body": "t7"}));
    for (row, words) in
        [(0, ["line 2", "quote"]), (3, ["line 5", "5 cells"]), (4, ["line 6", "`body`"]), (5, ["line 7", "quote"])]
    {
        assert_mentions(rows[row]["error"].as_str().unwrap(), &words);
    }

    job.write("a.json", "[\n{\"body\":\n t5},\n7, \"t6]\",\n{\"body\": \"t7\", \"in\": [\n1,\n2]},\n{\"body\": ");
    let rows = own(&job.run(&format!("{FLAGS} --input a.json")).ends_with(BAD_RECORDS));
    assert_eq!([&rows[2], &rows[3]], [&json!({"body": "t6]"}), &json!({"body": "t7", "in": [1, 2]})]);
    for (row, words) in [(0, ["line 2", "on line 3"]), (1, ["line 4", "object"]), (4, ["line 8", "cut"])] {
        assert_mentions(rows[row]["error"].as_str().unwrap(), &words);
    }
}

#[test]
fn an_input_that_is_of_no_use_assert_refused_before_the_model_is_looked_for() {
    let job = Job::new("./absent");
    let whole = gzip(lines(&records(200)).as_bytes());
    let inputs: [(&str, &[u8], &[&str]); 8] = [
        ("a.jsonl", br#"{"id": 1, "Title": "x"}"#, &["`body`", "`id`, `Title`", "--input-key"]),
        ("a.csv", b"Report\n\nid;Title\n1;x\n2;y\n", &["`body`", "`id`, `Title`"]),
        ("a.csv", b"id,part\n1,body\n2,body\n", &["`body`", "`id`, `part`"]),
        ("a.csv", b"Body,BODY\nx,y\n", &["several columns"]),
        ("a.jsonl", b"{'body': 'x'}", &["line 1", "not valid JSON"]),
        ("a.csv", b"", &["no records"]),
        ("a.gz", &whole[..whole.len() / 2], &["gzip", "cut"]),
        ("a.csv", b"PK\x03\x04", &["Excel"]),
    ];
    for (name, bytes, words) in inputs {
        job.write(name, bytes);
        job.run(&format!("{FLAGS} --input {name}")).assert_refused(words);
    }
    job.run("--input absent.csv").assert_refused(&["absent.csv", "No such file"]);
}
