//! Models that classify or embed.

use serde_json::{Value, json};

use super::{BAD_RECORDS, Job, lines, records};
use crate::support::{Tiny, assert_mentions, column, with};

#[test]
fn a_classifier_adds_its_label_beside_the_records_own() {
    let tiny = Tiny::encoder("bert-classifier");
    let (job, server) = (Job::new(tiny.folder()), tiny.launch().flags("--threads 1").start());
    let inputs =
        [json!({"text": "t5 t6"}), json!({"text": "t5 t6", "text_pair": "t7"}), json!({"text": "t8 ".repeat(999)})];
    job.write("in.jsonl", lines(&inputs.clone().map(|it| with(&it, json!({"label": "gold"})))));
    let rows = job.run("--input in.jsonl --truncation").ends_with(0).rows();
    let asked =
        json!({"inputs": [inputs[0]["text"], inputs[1], inputs[2]["text"]], "parameters": {"truncation": true}});
    let best = server.json("/predict", &asked);
    for (place, input) in inputs.iter().enumerate() {
        assert_eq!(rows[place], with(&with(input, json!({"input_label": "gold"})), best[place].clone()));
    }

    job.run("--input in.jsonl --output out.csv").ends_with(BAD_RECORDS);
    let (label, score) = (best[0]["label"].as_str().unwrap(), &best[0]["score"]);
    let start = format!("text,input_label,text_pair,label,score,error\nt5 t6,gold,,{label},{score},\n");
    assert_mentions(&job.read("out.csv"), &[&start, "line 3: the text"]);
    job.run("--input in.jsonl --num-beams 2").assert_refused(&["--num-beams", "only an encoder"]);
}

#[test]
fn an_embedding_model_adds_its_vector_and_resumes_only_with_the_same_pooling() {
    let tiny = Tiny::encoder("bert-pooled");
    let (job, server, records) = (Job::new(tiny.folder()), tiny.launch().flags("--threads 1").start(), records(40));
    let texts = column(&records, "/text");
    let expected =
        column(server.json("/v1/embeddings", &json!({"input": texts}))["data"].as_array().unwrap(), "/embedding");
    job.write("in.jsonl", lines(&records));
    job.run("--input in.jsonl --output out.jsonl").ends_with(0);
    assert_eq!(column(&super::rows(&job.read("out.jsonl")), "/embedding"), expected);

    job.write("requests.jsonl", lines([&json!({"custom_id": "a", "url": "/v1/embeddings", "body": {"input": texts}})]));
    let reply: Value = job.run("--input requests.jsonl").ends_with(0).rows().remove(0);
    assert_eq!(column(reply["response"]["body"]["data"].as_array().unwrap(), "/embedding"), expected);

    tiny.set("1_Pooling/config.json", json!({"changed": true}));
    job.run("--input in.jsonl --output out.jsonl").assert_refused(&["another model", "1_Pooling/config.json"]);
}
