//! `penstock serve`: SageMaker's variables, its model folder and `HF_TASK`.

use std::fs::{self, File};

use serde_json::{Value, json};

use super::{copy, generated, serve};
use crate::support::{Launch, Tiny, assert_mentions};

#[test]
fn sagemakers_variables_beat_the_usual_ones_and_flags_beat_both() {
    let (succeeded, help) = Launch::bare().flags("serve --help").output();
    assert!(succeeded);
    assert_mentions(&help, &["[default: 8080]", "[default: 25]"]);

    let tiny = Tiny::new("llama");
    let launch = || {
        let usual = serve(tiny.folder()).env("PORT", "80").env("MODEL_ID", "/nowhere").env("NUM_SHARD", "1");
        usual.env("HF_MODEL_QUANTIZE", "int8").env("HF_MODEL_REVISION", "").env("HF_MODEL_TRUST_REMOTE_CODE", "true")
    };
    let server = launch().env("SM_NUM_GPUS", "2").start();
    assert_ne!(server.port, Some(80));
    assert_mentions(&server.get("/info").json::<Value>().unwrap()["model_dtype"].to_string(), &["int8"]);
    assert_eq!((server.shard_pids().len(), server.get("/ping").status().as_u16()), (2, 200));
    assert_mentions(&launch().env("SM_NUM_GPUS", "0").flags("--quantize int3").refusal(), &["int3"]);
    assert_mentions(
        &launch().env("SAGEMAKER_BATCH_STRATEGY", "ALL").refusal(),
        &["SAGEMAKER_BATCH_STRATEGY", "MULTI_RECORD"],
    );
}

#[test]
fn the_model_is_found_below_its_folder_or_still_packed_and_otherwise_the_folder_is_listed() {
    let (tiny, folder) = (Tiny::new("t5"), tempfile::tempdir().unwrap());
    fs::create_dir(folder.path().join("code")).unwrap();
    fs::write(folder.path().join("code/inference.py"), "").unwrap();
    fs::write(folder.path().join("notes.txt"), "").unwrap();
    assert_mentions(&serve(&folder).refusal(), &["no config.json", "code/, notes.txt", "inference.py is not run"]);

    let mut packer = tar::Builder::new(File::create(folder.path().join("model.tar")).unwrap());
    packer.append_dir_all("trained", tiny.folder()).and_then(|()| packer.finish()).unwrap();
    tiny.assert_served_by(&serve(&folder).start());

    fs::write(folder.path().join("model.tar"), "damaged").unwrap();
    copy(&tiny, &folder.path().join("output/trained"));
    tiny.assert_served_by(&serve(&folder).start());
}

#[test]
fn hf_task_brings_its_prefix_its_settings_and_its_field_or_is_refused() {
    let tiny = Tiny::new("t5");
    let tasks =
        json!({"summarization": {"prefix": "t9 t8 ", "max_length": 5}, "translation_en_to_de": {"prefix": "t7 "}});
    tiny.set("config.json", json!({"task_specific_params": tasks}));
    let launch = |task| serve(tiny.folder()).env("HF_TASK", task);

    let server = launch("summarization").start();
    let summary = |length| json!([{"summary_text": generated(&server, "t9 t8 t5", length)}]);
    assert_eq!(server.json("/invocations", &json!({"inputs": "t5"})), summary(4));
    assert_eq!(server.json("/invocations", &json!({"inputs": "t5", "parameters": {"max_length": 3}})), summary(2));
    let server = launch("translation").start();
    let record = json!({"inputs": "t5", "parameters": {"max_new_tokens": 6, "details": true}});
    let [reply] = &server.json("/invocations", &record).as_array().unwrap().clone()[..] else { panic!() };
    let direct = server.generate("t7 t5", json!({"max_new_tokens": 6}));
    assert_eq!(reply["translation_text"], direct["generated_text"]);
    let logprob = |reply: &Value| reply["details"]["tokens"][0]["logprob"].as_f64().unwrap() as f32;
    assert_eq!(logprob(reply), logprob(&direct));

    assert_mentions(&launch("question-answering").refusal(), &["HF_TASK", "question-answering", "summarization"]);
    assert_mentions(&launch("text-classification").refusal(), &["HF_TASK", "saved for text-generation"]);
}
