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
        (CSV, "Reviews, March\nid,description\n1,t5\n2,\"t6\""),
        (CSV, "Description;;\n\nid;Description;stars\n1;t5;3\n2;t6;1\n"),
        (CSV, "Description,inputs\nt7,t5\nt7,t6\n"),
    ] {
        assert_eq!(read(kind, body), [five.clone(), six.clone()], "{body}");
    }
    for body in ["t5\n\"\"\nt6\n", "t5\n\"open\nt6\n", "t5\n\"open\n\"t6\"\n", "t5\n\"No\" t7\nt6"] {
        let replies = read(CSV, body);
        assert_eq!((replies.len(), replies.last()), (3, Some(&six)), "{body}");
    }
    assert_eq!(read(CSV, "t5\nt5\ninputs\nt6").len(), 4);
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
fn parameters_that_would_fail_every_record_refuse_the_start() {
    for (tiny, parameters, name) in [
        (Tiny::new("t5"), "max_new_tokens=0", "`max_new_tokens`"),
        (Tiny::encoder("bert"), "dimensions=99", "`dimensions`"),
    ] {
        let refusal = tiny.launch().env("INVOCATION_PARAMETERS", parameters).refusal();
        assert_mentions(&refusal, &["INVOCATION_PARAMETERS", name]);
    }
}
