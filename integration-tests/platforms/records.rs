//! Every record of a file as people save it gets its own answer, in its place.

use serde_json::{Value, json};

use super::{invoke, lines};
use crate::support::{Server, Tiny, assert_mentions, list};

const JSON: &str = "application/json";
const LINES: &str = "application/jsonlines";
const CSV: &str = "text/csv";

fn table(server: &Server, attributes: &str, body: &'static str) -> Vec<usize> {
    let request = server.request("/invocations").header("x-amzn-sagemaker-custom-attributes", attributes);
    let rows = request.header("content-type", CSV).body(body).send().unwrap().text().unwrap();
    rows.lines().map(|row| row.split(',').count()).collect()
}

#[test]
fn rows_and_lines_are_neither_lost_nor_shifted() {
    let tiny = Tiny::encoder("bert-classifier");
    let server = tiny.launch().env("INPUT_KEY", "Description").start();
    let best = |inputs: Value| server.json("/predict", &json!({"inputs": [inputs]}))[0].clone();
    let (five, six, pair) = (best(json!("t5")), best(json!("t6")), best(json!(["t5", "t6"])));
    let read = |kind, body: &str| lines(invoke(&server, kind, LINES, body));
    for (kind, body) in [
        (CSV, "t5\rt6\r"),
        ("text/plain", "t5\rt6\r"),
        (JSON, "\"t5\"\n\"t6\"\n"),
        (CSV, "Reviews of March\nid,description\n1,t5\n2,\"t6\""),
        (CSV, "Description;;\n\nid;Description;stars\n1;t5;3\n2;t6;1\n"),
        (CSV, "Description,inputs\nt7,t5\nt7,t6\n"),
    ] {
        assert_eq!(read(kind, body), [five.clone(), six.clone()], "{body}");
    }
    for body in ["t5\n\"\"\nt6\n", "t5\n\"open\nt6\n", "t5\n\"open\n\"t6\"\n", "t5\n\"No\" t7\nt6"] {
        let replies = read(CSV, body);
        assert_eq!((replies.len(), replies.last()), (3, Some(&six)), "{body}");
    }
    for body in
        ["t5\nt5\ninputs\nt6", "t5\ndescription\nt5\nt6", "id,kind\na,description\nb,x\nc,y", "1,inputs\n2,a\n3,b\n4,c"]
    {
        assert_eq!(read(CSV, body).len(), 4, "{body}");
    }
    let spread = "{\"Description\": \"t5\", \"tags\": [\n\"t7\"\n]}\n{\n\"Description\": \"t6\"\n}";
    for kind in [JSON, LINES] {
        assert_eq!(read(kind, spread), [json!([five]), json!([six])]);
    }
    assert_eq!(read(CSV, "Description,text_pair\nt5,t6\nt5,\n"), [pair.clone(), five.clone()]);
    assert_eq!(read(LINES, r#"{"Description": "t5", "text_pair": "t6"}"#), [pair]);
    for record in [r#"{"description": "t5"}"#, r#"{"Description": "t7", "inputs": "t5"}"#] {
        assert_eq!(read(LINES, record), [json!([five])]);
    }
    for kind in [JSON, LINES] {
        let saved = b"{\"Description\": \"t5\", \"shop\": \"caf\xe9\"}\n";
        assert_eq!(lines(invoke(&server, kind, LINES, saved.repeat(2))), [json!([five]), json!([five])]);
    }
    let widths = table(&server, "return_all_scores=true", "inputs\nt5\n");
    assert!(widths[0] > 3 && widths[0] == widths[1], "{widths:?}");
}

#[test]
fn a_jobs_later_calls_follow_its_header_and_a_records_columns_are_no_parameters() {
    let tiny = Tiny::encoder("bert");
    let server = tiny.launch().env("INPUT_KEY", "Description").env("SAGEMAKER_BATCH", "true").start();
    let vector = server.json("/invocations", &json!({"inputs": "t5"}));
    for (name, value) in [("dimensions", json!(3)), ("dimensions", json!("40x40")), ("parameters", json!("220V"))] {
        for route in ["/invocations", "/"] {
            assert_eq!(server.json(route, &json!({"Description": "t5", name: value})), vector);
        }
    }
    assert_eq!(list(&server.json("/invocations", &json!({"inputs": "t5", "dimensions": 3}))).len(), 3);

    assert_eq!(table(&server, "dimensions=3", "id;Description\n1;t6\n"), [4, 4]);
    assert_eq!(lines(invoke(&server, CSV, LINES, "2;t5\n")), [vector]);
    invoke(&server, CSV, LINES, "Description;id\n");
    assert_mentions(&invoke(&server, CSV, LINES, "2;t5\n").1, &["error", "differ"]);
}

#[test]
fn only_a_jobs_first_call_sets_the_header() {
    let tiny = Tiny::encoder("bert");
    let start = || tiny.launch().env("INPUT_KEY", "text").env("SAGEMAKER_BATCH", "true").start();
    let call = |server: &Server, body: &str| lines(invoke(server, CSV, LINES, body));
    let server = start();
    let vector = server.json("/invocations", &json!({"inputs": "t5"}));
    // The header, and then that of a second file.
    for _ in 0..2 {
        assert!(call(&server, "id,kind,text\n").is_empty());
        for row in ["1,news,t5\n", "2,text,t5\n", "a,text,t5\n", "text,text,t5\n", "3,news,t5\n"] {
            assert_eq!(call(&server, row), std::slice::from_ref(&vector), "{row}");
        }
    }
    let server = start();
    assert_eq!(call(&server, "who,kind,text,stars\nAda,news,t5,5\n").len(), 1);
    let later = call(&server, "Bob,text,t5,n/a\nCy,news,t5,4\nDi,news,t5,3\n");
    assert_eq!(later, call(&server, &"Ed,news,t5,1\n".repeat(3)));
    assert!(later.len() == 3 && later.iter().all(Value::is_array), "{later:?}");
    let server = start();
    for row in ["t5\n", "text\n", "t5\n"] {
        assert!(call(&server, row)[0].is_array(), "{row}");
    }
    assert_mentions(&call(&server, "a,text\n")[0].to_string(), &["error", "2 columns"]);
}

#[test]
fn a_body_is_decoded_as_it_was_saved_or_its_records_get_errors() {
    let tiny = Tiny::scripted(json!(""), &[], &[&["?", "!"]]);
    let server = tiny.launch().flags("--invocation-parameters return_full_text=true").start();
    let text = "Сегодня хорошая погода?";
    for kind in [CSV, "text/plain"] {
        let saved = encoding_rs::WINDOWS_1251.encode(text).0;
        assert_eq!(lines(invoke(&server, kind, LINES, saved))[0]["generated_text"], format!("{text}!"));
        let mixed = lines(invoke(&server, kind, LINES, b"caf\xc3\xa9?\ncaf\xe9?\n"));
        assert_eq!(mixed[0]["generated_text"], "café?!");
        assert_mentions(&mixed[1].to_string(), &["line 2", "`charset`"]);
    }
}

#[test]
fn a_jobs_output_says_why_each_text_ended() {
    let tiny = Tiny::scripted(json!(""), &[], &[&["?", "a", "b", "c", "d"], &["!", "e"]]);
    let launch = tiny.launch().env("SAGEMAKER_BATCH", "true");
    let server = launch.env("INVOCATION_PARAMETERS", "max_new_tokens=3,return_full_text=false").start();
    let table = invoke(&server, CSV, CSV, "inputs\nx?\nx!\n").1;
    assert_eq!(table, "generated_text,finish_reason,error\nabc,length,\ne,stop,\n");
    let record = r#"{"inputs": "x?"}"#;
    assert_eq!(
        lines(invoke(&server, JSON, JSON, record)),
        [json!([{"generated_text": "abc", "finish_reason": "length"}])]
    );
    assert_eq!(invoke(&server, JSON, CSV, r#"{"prompt": "x?", "temperature": 0}"#).1, "abc,length,\n");
}

#[test]
fn a_pipelines_parameters_are_followed_or_refused_by_name() {
    let tiny = Tiny::scripted(json!(""), &[], &[&["?", "a", ",", "c", "d"]]);
    let server = tiny.launch().env("INVOCATION_PARAMETERS", r#"stop=["d", "c"], return_full_text=false"#).start();
    let call = |parameters: Value| server.post("/invocations", &json!({"inputs": "x?", "parameters": parameters}));
    let text = |parameters| call(parameters).json::<Value>().unwrap()[0]["generated_text"].clone();
    assert_eq!(text(json!({"prefix": "", "return_tensors": false})), "a,c");
    assert_eq!(text(json!({"generate_kwargs": {"max_new_tokens": 1}})), "a");
    assert_eq!(text(json!({"stop_sequence": "d"})), "a,cd");
    for name in ["prefix", "return_type", "handle_long_generation", "candidate_labels"] {
        assert_mentions(&call(json!({name: "x"})).text().unwrap(), &[name, "not supported"]);
    }
    assert_mentions(&tiny.launch().env("SAGEMAKER_PROGRAM", "mine.py").refusal(), &["SAGEMAKER_PROGRAM"]);
}

#[test]
fn parameters_that_would_fail_every_record_refuse_the_start() {
    for (tiny, parameters, name) in [
        (Tiny::new("t5"), "max_new_tokens=0", "`max_new_tokens`"),
        (Tiny::encoder("bert"), "dimensions=99", "`dimensions`"),
    ] {
        let refusal = tiny.launch().env("INVOCATION_PARAMETERS", parameters).refusal();
        assert_mentions(&refusal, &["INVOCATION_PARAMETERS", name]);
    }
}
