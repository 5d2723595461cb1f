//! The bodies that `/invocations` takes, and its replies.

use serde_json::{Value, json};

use super::{generated, invoke, lines};
use crate::support::{Tiny, assert_mentions, column, joined, list};

const JSON: &str = "application/json";
const LINES: &str = "application/jsonlines";
const CSV: &str = "text/csv";

#[test]
fn a_record_gets_what_the_dialect_of_its_shape_would_answer() {
    let tiny = Tiny::new("llama");
    tiny.write("chat_template.jinja", "{{ messages[0].content }}");
    let server = tiny.launch().env("INPUT_KEY", "Description").start();
    let parameters = json!({"max_new_tokens": 4});
    let body = json!({"inputs": "t5 t6", "parameters": parameters});
    let usual = server.json("/", &body);
    assert_eq!(server.json("/invocations", &body), usual);
    assert_eq!(
        server.json("/invocations", &json!({"Description": "t5 t6", "prompt": 3, "parameters": parameters})),
        usual
    );

    let streamed = json!({"inputs": "t5 t6", "parameters": parameters, "stream": true});
    assert_eq!(Vec::from_iter(server.events("/invocations", &streamed)), Vec::from_iter(server.events("/", &streamed)));
    let chat = json!({"messages": [{"role": "user", "content": "t5"}], "temperature": 0, "max_tokens": 3});
    let completion = json!({"prompt": "t5", "temperature": 0, "max_tokens": 3});
    for (route, body) in [("/v1/chat/completions", &chat), ("/v1/completions", &completion)] {
        let choices = &server.json(route, body)["choices"];
        assert_eq!(&server.json("/invocations", body)["choices"], choices);
        assert_eq!(&lines(invoke(&server, LINES, LINES, body.to_string()))[0]["choices"], choices);
    }
    let chunks: Vec<_> = server.events("/invocations", &crate::support::with(&chat, json!({"stream": true}))).collect();
    assert_eq!(
        joined(&chunks, "/choices/0/delta/content"),
        server.json("/invocations", &chat)["choices"][0]["message"]["content"]
    );

    let several = server.json("/invocations", &json!({"inputs": ["t5 t6", "", "t5 t6"], "parameters": parameters}));
    assert_eq!([&several[0], &several[2]], [&usual[0]; 2]);
    assert_mentions(several[1]["error"].as_str().unwrap(), &["empty"]);
    assert_eq!(server.json("/invocations", &json!([body, body])), json!([usual, usual]));

    for (kind, accept, body, status, words) in [
        (JSON, JSON, r#"{"Title": "t5", "inputs": null}"#, 422, &["`Description`", "`Title`", "`inputs` (null)"][..]),
        (JSON, JSON, r#"{"Description": 3}"#, 422, &["`Description`", "text"]),
        (JSON, JSON, "{\n  \"inputs\": [\n    {}\n", 400, &["not valid JSON"]),
        (JSON, JSON, " ", 400, &["empty"]),
        ("image/png", JSON, "x", 415, &["image/png", "text/csv"]),
        ("text/csv; charset=elvish", JSON, "x", 415, &["elvish"]),
        (JSON, "text/html, application/json;q=0", "{}", 406, &["`Accept`"]),
    ] {
        let reply = invoke(&server, kind, accept, body);
        assert_eq!(reply.0, status, "{body}");
        assert_mentions(&reply.1, words);
    }
}

#[test]
fn json_lines_get_a_line_each_in_order_and_a_bad_one_its_error() {
    let tiny = Tiny::new("t5");
    let server = tiny.launch().flags("--invocation-parameters max_new_tokens=5").start();
    let body = "\u{feff}{\"inputs\": \n\r\n{\"inputs\": \"t5\", \"parameters\": {\"max_new_tokens\": 30}}\r\n\"t6 t7\"\n\
                {\"inputs\": \"t8\", \"stream\": true}\n{\"inputs\": [\"t9\", \"t6 t7\"]}";
    let text = |inputs, length| json!({"generated_text": generated(&server, inputs, length)});
    for kind in [JSON, LINES, "application/x-ndjson"] {
        let [broken, long, bare, streamed, several] = &lines(invoke(&server, kind, kind, body))[..] else { panic!() };
        assert_mentions(broken["error"].as_str().unwrap(), &["line 1:", "not valid JSON"]);
        assert_mentions(streamed["error"].as_str().unwrap(), &["line 5:", "`stream`"]);
        assert_eq!([long, bare], [&json!([text("t5", 30)]), &text("t6 t7", 5)]);
        assert_eq!(*several, json!([text("t9", 5), text("t6 t7", 5)]));
    }
    assert_eq!(lines(invoke(&server, "text/plain", "*/*", "t5\r\n\nt6 t7\n")), [text("t5", 5), text("t6 t7", 5)]);
    assert_eq!(lines(invoke(&server, "application/x-text", "*/*", "t6\nt7")), [json!([text("t6 t7", 5)])]);
}

#[test]
fn csv_is_read_as_people_save_it_and_written_without_formulas() {
    let tiny = Tiny::scripted(json!(""), &[], &[&["?", " =1+1"], &["!", "a,\"b\""]]);
    let flags = "--input-key Description --invocation-parameters return_full_text=false";
    let server = tiny.launch().flags(flags).start();
    let csv = |body: Vec<u8>| invoke(&server, CSV, "*/*", body).1;
    let saved = "id;DESCRIPTION\r\n1;café?\r\n;\r\n2;\"so;\nsoon!\"\r\n";
    let expected = "generated_text,error\n' =1+1,\n\"a,\"\"b\"\"\",\n";
    let utf16 = format!("\u{feff}{saved}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for body in [saved.into(), format!("\u{feff}{saved}").into(), utf16, saved.chars().map(|it| it as u8).collect()] {
        assert_eq!(csv(body), expected);
    }
    assert_eq!(lines(invoke(&server, CSV, JSON, "café?\n")), [json!([{"generated_text": " =1+1"}])]);

    let rows = csv("café?\r\n\r\nun, café?\r\ncafé?,,\r\n\"open\r\ncafé?\r\n".into());
    let [first, commas, padded, open, last] = rows.lines().collect::<Vec<_>>()[..] else { panic!("{rows}") };
    assert_eq!([first, padded, last], ["' =1+1,"; 3]);
    assert_mentions(commas, &[",\"line 3:", "2 columns", "InputFilter"]);
    assert_mentions(open, &["line 5:", "quote"]);
}

#[test]
fn a_long_text_is_cut_only_on_request_and_at_the_end_that_is_asked_for() {
    let tiny = Tiny::new("llama");
    let server = tiny.launch().flags("--max-total-tokens 8 --invocation-parameters return_full_text=False").start();
    let long = "t4 t5 t6 t7 t8 t9 t10 t11 t12 t13";
    let reply = |route, parameters: Value| server.post(route, &json!({"inputs": long, "parameters": parameters}));
    let text = |parameters| reply("/invocations", parameters).json::<Value>().unwrap()[0]["generated_text"].clone();
    let (start, end) = (generated(&server, "t4 t5 t6 t7 t8", 3), generated(&server, "t12 t13", 3));
    assert_ne!(start, end);
    assert_eq!(reply("/invocations", json!({"max_new_tokens": 3, "truncation": false})).status(), 422);
    assert_eq!(text(json!({"max_new_tokens": 3, "truncation": true})), start);
    assert_eq!(text(json!({"max_new_tokens": 3, "truncate": 2})), end);
    assert_eq!(
        server.generate(long, json!({"max_new_tokens": 3, "truncation": "longest_first"}))["generated_text"],
        start
    );
    for attributes in ["a note; truncation=true, max_new_tokens=3", r#"{"truncation": true, "max_new_tokens": 3}"#] {
        let request = server.request("/invocations").header("x-amzn-sagemaker-custom-attributes", attributes);
        let reply: Value = request.header("content-type", "text/plain").body(long).send().unwrap().json().unwrap();
        assert_eq!(reply["generated_text"], start);
    }
}

#[test]
fn a_classifier_answers_as_its_pipeline_does() {
    let tiny = Tiny::encoder("bert-classifier");
    let server = tiny.launch().flags("--input-key Description").start();
    let predict = |inputs: Value, parameters: &Value| {
        server.json("/predict", &json!({"inputs": inputs, "parameters": parameters}))
    };
    for parameters in [json!({}), json!({"top_k": 2}), json!({"top_k": null, "function_to_apply": "none"})] {
        for inputs in
            [json!("t5 t6"), json!(["t5", "t7 t8"]), json!([["t5", "t6"]]), json!({"text": "t5", "text_pair": "t6"})]
        {
            let record = json!({"Description": inputs, "parameters": parameters});
            assert_eq!(server.json("/invocations", &record), predict(inputs, &parameters));
        }
    }
    let best = &predict(json!("t5"), &json!({}))[0];
    // huggingface_hub's client takes the first item for the list of labels.
    assert_eq!(server.json("/", &json!({"inputs": "t5"})), json!([[best]]));

    let body = format!("Description,price\nt5,3\n{},4\n", "t5 ".repeat(50));
    let (_, rows) = invoke(&server, CSV, CSV, body.clone());
    let start = format!("label,score,error\n{},{},\n,,\"line 3:", best["label"].as_str().unwrap(), best["score"]);
    assert!(rows.starts_with(&start) && rows.contains("truncation"), "{rows}");
    let request = server.request("/invocations").header("content-type", CSV).body(body);
    let rows =
        request.header("x-amzn-sagemaker-custom-attributes", "truncation=true,top_k=2").send().unwrap().text().unwrap();
    assert!(rows.starts_with("label,score,label_2,score_2,error\n") && !rows.contains("line"), "{rows}");
}

#[test]
fn an_embedding_model_answers_with_its_vectors() {
    let tiny = Tiny::encoder("bert");
    let server = tiny.launch().flags("--input-key Description").start();
    let vectors =
        column(list(&server.json("/v1/embeddings", &json!({"input": ["t5", "t6 t7"]}))["data"]), "/embedding");
    assert_eq!(lines(invoke(&server, LINES, LINES, "{\"Description\": \"t5\"}\n\"t6 t7\"")), vectors);
    assert_eq!(server.json("/", &json!({"inputs": ["t5", "t6 t7"]})), json!(vectors));
    let cells = invoke(&server, CSV, CSV, "t5").1;
    assert_eq!(serde_json::from_str::<Value>(&format!("[{}]", cells.trim_end_matches(",\n"))).unwrap(), vectors[0]);

    let unit = server.json("/", &json!({"inputs": "t5", "normalize": true}));
    assert!((list(&unit).iter().map(|value| value.as_f64().unwrap().powi(2)).sum::<f64>() - 1.0).abs() < 1e-5);
}
