//! `infer`, `generate` and `generate_stream`.

use std::io::{Read, Write};

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::ZlibEncoder;
use reqwest::blocking::RequestBuilder;
use serde_json::{Value, json};

use super::generated;
use crate::support::{Server, Tiny, assert_mentions, column, joined, list, with};

const INFER: &str = "/v2/models/ensemble/infer";
const LENGTH: &str = "inference-header-content-length";

fn tensor(name: &str, datatype: &str, shape: &[usize], data: Value) -> Value {
    json!({"name": name, "datatype": datatype, "shape": shape, "data": data})
}

fn binary(name: &str, datatype: &str, shape: &[usize], size: usize) -> Value {
    json!({"name": name, "datatype": datatype, "shape": shape, "parameters": {"binary_data_size": size}})
}

fn framed(texts: &[&str]) -> Vec<u8> {
    texts.iter().flat_map(|text| (text.len() as u32).to_le_bytes().into_iter().chain(text.bytes())).collect()
}

fn with_bytes(server: &Server, body: &Value, bytes: &[u8]) -> RequestBuilder {
    let body = body.to_string();
    server.request(INFER).header(LENGTH, body.len()).body([body.as_bytes(), bytes].concat())
}

/// The reply's JSON, and the bytes after it.
#[track_caller]
fn parts(request: RequestBuilder) -> (Value, Vec<u8>) {
    let mut reply = request.send().unwrap();
    assert!(reply.status() == 200, "{}", reply.text().unwrap());
    let (length, mut bytes) = (reply.headers()[LENGTH].to_str().unwrap().parse().unwrap(), Vec::new());
    match reply.headers().contains_key("content-encoding") {
        true => GzDecoder::new(reply).read_to_end(&mut bytes).unwrap(),
        false => reply.read_to_end(&mut bytes).unwrap(),
    };
    let rest = bytes.split_off(length);
    (serde_json::from_slice(&bytes).unwrap(), rest)
}

#[test]
fn both_back_ends_tensors_generate_as_json_as_bytes_and_raw() {
    let tiny = Tiny::new("llama");
    let server = tiny.launch().flags("--max-total-tokens 12").start();
    let whole = |text: &str, length| text.to_owned() + &generated(&server, text, length);

    let vllm = [
        tensor("sampling_parameters", "BYTES", &[1], json!([r#"{"temperature": "0", "max_tokens": "3"}"#])),
        tensor("text_input", "BYTES", &[1], json!(["t5 t6"])),
        tensor("exclude_input_in_output", "BOOL", &[1], json!([true])),
        tensor("return_num_input_tokens", "BOOL", &[1], json!([true])),
    ];
    let reply = server.json(INFER, &json!({"id": "7", "inputs": vllm, "parameters": {"max_tokens": 1, "priority": 2}}));
    let text = tensor("text_output", "BYTES", &[1], json!([generated(&server, "t5 t6", 3)]));
    let outputs = [text, tensor("num_input_tokens", "UINT32", &[1], json!([2]))];
    assert_eq!(reply, json!({"id": "7", "model_name": "ensemble", "model_version": "1", "outputs": outputs}));

    let texts = framed(&["t5", "t7 t8"]);
    let tensorrt = [
        binary("text_input", "BYTES", &[2, 1], texts.len()),
        tensor("bad_words", "BYTES", &[2, 1], json!([[""], [""]])),
        binary("max_tokens", "INT32", &[2, 1], 8),
        tensor("top_k", "INT32", &[1, 1], json!([1])),
        binary("top_p", "FP32", &[1, 1], 4),
        tensor("end_id", "INT32", &[1, 1], json!([2])),
    ];
    let wanted = json!([{"name": "num_output_tokens"}, {"name": "text_output", "parameters": {"binary_data": true}}]);
    let bytes = [&texts[..], &4_i32.to_le_bytes(), &1_i32.to_le_bytes(), &0_f32.to_le_bytes()].concat();
    let body = json!({"inputs": tensorrt, "outputs": wanted});
    let expected = framed(&[&whole("t5", 4), &whole("t7 t8", 1)]);
    let outputs = [
        tensor("num_output_tokens", "UINT32", &[2, 1], json!([4, 1])),
        binary("text_output", "BYTES", &[2, 1], expected.len()),
    ];
    let (reply, rest) = parts(with_bytes(&server, &body, &bytes));
    assert_eq!((&reply["outputs"], &rest), (&json!(outputs), &expected));

    let mut packer = ZlibEncoder::new(Vec::new(), Compression::fast());
    packer.write_all(&[body.to_string().as_bytes(), &bytes].concat()).unwrap();
    let packed = with_bytes(&server, &body, &[]).body(packer.finish().unwrap());
    assert_eq!(parts(packed.header("content-encoding", "deflate").header("accept-encoding", "gzip")), (reply, rest));
    assert_eq!(parts(server.request(INFER).header(LENGTH, 0).body("t5")).1, framed(&[&whole("t5", 11)]));
}

#[test]
fn a_tensor_that_is_wrong_is_named() {
    let tiny = Tiny::new("llama");
    let server = tiny.launch().start();
    let text = tensor("text_input", "BYTES", &[1], json!(["t5"]));
    let two = tensor("text_input", "BYTES", &[2], json!(["t5", "t6"]));
    let beside = |other: Value| json!({"inputs": [text, other]});
    let alone = |only: Value| json!({"inputs": [only]});
    let shared = with(&text, json!({"parameters": {"shared_memory_region": "r"}}));
    let cases: &[(Value, &[u8], &[&str])] = &[
        (alone(tensor("input_ids", "INT32", &[1], json!([5]))), b"", &["`text_input`", "tokenizes"]),
        (alone(tensor("text_input", "BYTES", &[2], json!(["t5"]))), b"", &["2 elements", "Given: 1"]),
        (alone(tensor("text_input", "BYTES", &[0], json!([]))), b"", &["1 to 128 texts"]),
        (alone(tensor("text_input", "BYTES", &[1], json!([5]))), b"", &["not BYTES"]),
        (alone(tensor("text_input", "BYTES", &[usize::MAX, 2], json!([]))), b"", &["--max-list-length"]),
        (alone(binary("text_input", "BYTES", &[1], 9)), b"\x02\0\0\0t5", &["only 6 bytes"]),
        (alone(binary("text_input", "BYTES", &[1], 6)), b"\xff\xff\xff\xfft5", &["cut short"]),
        (alone(binary("text_input", "BYTES", &[1], 5)), b"\x01\0\0\0\xe9", &["UTF-8"]),
        (alone(text.clone()), b"more", &["4 bytes", "no tensor"]),
        (alone(shared), b"", &["shared_memory_region"]),
        (beside(text.clone()), b"", &["twice"]),
        (beside(tensor("colour", "BYTES", &[1], json!(["red"]))), b"", &["`colour`", "sampling_parameters"]),
        (beside(tensor("bad_words", "BYTES", &[1], json!(["t6"]))), b"", &["`bad_words`", "not supported"]),
        (beside(tensor("beam_width", "INT32", &[1], json!([99]))), b"", &["`beam_width`", "--max-beams"]),
        (beside(tensor("end_id", "INT32", &[1], json!([9]))), b"", &["`end_id`", "special"]),
        (beside(tensor("stream", "BOOL", &[1], json!([true]))), b"", &["generate_stream"]),
        (json!({"inputs": [two], "parameters": {"stop": "t".repeat(70_000)}}), b"", &["65536", "several texts"]),
        (json!({"inputs": [text], "outputs": [{"name": "logits"}]}), b"", &["`logits`", "text_output"]),
    ];
    for (body, bytes, words) in cases {
        let reply = with_bytes(&server, body, bytes).send().unwrap();
        assert_eq!(reply.status(), 400, "{body}");
        assert_mentions(reply.json::<Value>().unwrap()["error"].as_str().unwrap(), words);
    }
    assert_eq!(server.request(INFER).header(LENGTH, 99).body("{}").send().unwrap().status(), 400);
    assert_eq!(server.post("/v2/models/other/infer", &alone(text.clone())).status(), 404);
}

#[test]
fn the_text_routes_take_settings_in_either_place_and_stream_only_new_text() {
    let tiny = Tiny::new("llama");
    let server = tiny.launch().flags("--model-name writer").start();
    let (output, body) = (
        generated(&server, "t5", 4),
        json!({"id": "7", "text_input": "t5", "max_tokens": 4, "bad_words": "", "stop_words": ""}),
    );
    let reply = json!({"id": "7", "model_name": "writer", "model_version": "1", "text_output": format!("t5{output}")});
    assert_eq!(server.json("/v2/models/any/generate", &body), reply);
    let stream = |body: &Value| Vec::from_iter(server.events("/v2/models/writer/versions/1/generate_stream", body));
    assert_eq!(stream(&body), [reply]);

    let events = stream(&with(&body, json!({"parameters": {"stream": true, "return_finish_reason": true}})));
    assert_eq!(joined(&events, "/text_output"), output);
    assert_eq!(column(&events, "/finish_reason"), [Value::Null, Value::Null, Value::Null, json!("length")]);
    let stop = events[1]["text_output"].as_str().unwrap();
    let stopped = server.json("/v2/models/writer/generate", &with(&body, json!({"stop_words": ["", stop]})));
    assert_eq!(stopped["text_output"], format!("t5{}", output.split(stop).next().unwrap()));

    let reply = |more| server.post("/v2/models/writer/generate", &with(&body, more)).json::<Value>().unwrap();
    assert_eq!(reply(json!({"stop": stop})), stopped);
    let layered = json!({"max_new_tokens": 1, "sampling_parameters": r#"{"max_tokens": 4, "logprobs": null}"#});
    assert_eq!(reply(layered)["text_output"], format!("t5{output}"));
    let beams = reply(json!({"beam_width": 2, "temperature": 1.0}));
    assert!(beams["text_output"].is_string() && beams == reply(json!({"beam_width": 2})), "{beams}");
    for name in ["logprobs", "prompt_logprobs", "decoder_text_input"] {
        assert_mentions(&reply(json!({"sampling_parameters": {name: 1}})).to_string(), &[name, "not supported"]);
    }
    let empty = tensor("embedding_bias_weights", "FP32", &[0], json!([]));
    let inputs = [tensor("text_input", "BYTES", &[1], json!(["t5"])), empty];
    assert_eq!(server.post(INFER, &json!({"inputs": inputs, "parameters": {"max_tokens": 1}})).status(), 200);

    let refused = server.post("/v2/models/writer/generate_stream", &json!({"stream": true}));
    assert_eq!(
        (refused.status().as_u16(), refused.json::<Value>().unwrap()),
        (400, json!({"error": "`text_input` is required"}))
    );
}

#[test]
fn encoders_give_the_pipelines_scores_and_vectors() {
    let floats = |values: &Value| list(values).iter().map(|it| it.as_f64().unwrap() as f32).collect::<Vec<_>>();
    let texts = tensor("TEXT", "BYTES", &[2, 1], json!([["t5"], ["t6 t7"]]));

    let tiny = Tiny::encoder("bert-classifier");
    let server = tiny.launch().start();
    let pairs = tensor("text_pair", "BYTES", &[2], json!(["t8", "t9"]));
    let [label, score, scores] = &list(&server.json(INFER, &json!({"inputs": [pairs, texts]}))["outputs"]).to_vec()[..]
    else {
        panic!()
    };
    let best = server.json("/predict", &json!({"inputs": [["t5", "t8"], ["t6 t7", "t9"]]}));
    assert_eq!(
        [&label["data"], &score["data"]],
        ["/label", "/score"].map(|at| json!(column(list(&best), at))).each_ref()
    );
    let config: Value = server.get("/v2/models/ensemble/config").json().unwrap();
    let labels: Vec<Value> =
        serde_json::from_str(config["parameters"]["labels"]["string_value"].as_str().unwrap()).unwrap();
    let place = labels.iter().position(|name| *name == best[1]["label"]).unwrap();
    assert_eq!((&scores["shape"], &scores["data"][3 + place]), (&json!([2, 3]), &best[1]["score"]));

    let tiny = Tiny::encoder("bert");
    let server = tiny.launch().start();
    let vectors = server.json("/predict", &json!({"inputs": ["t5", "t6 t7"]}));
    let (reply, bytes) =
        parts(with_bytes(&server, &json!({"inputs": [texts], "parameters": {"binary_data_output": true}}), &[]));
    assert_eq!(reply["outputs"], json!([binary("embedding", "FP32", &[2, 18], 2 * 18 * 4)]));
    assert_eq!(bytes, Vec::from_iter(list(&vectors).iter().flat_map(floats).flat_map(f32::to_le_bytes)));
    assert_eq!(
        floats(&server.json("/v2/models/any/generate", &json!({"text_input": "t5"}))["embedding"]),
        floats(&vectors[0])
    );
}
