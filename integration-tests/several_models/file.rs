//! How the command line and `--models-file` give each model its flags.

use serde_json::json;

use super::{get, listed, tokens, tokens_alone, with_file};
use crate::support::{Launch, Tiny, assert_mentions};

#[test]
fn a_repeated_model_id_serves_each_with_the_same_flags() {
    let (llama, t5) = (Tiny::new("llama"), Tiny::new("t5"));
    let ids = [&llama, &t5].map(|tiny| tiny.folder().to_str().unwrap());
    let both = || llama.launch().flags(&format!("--model-id {} --max-best-of 3 --model-id {}", ids[1], ids[0]));
    let server = both().start();
    assert_eq!(listed(&server, "id"), ids);
    assert_eq!(tokens(&server, ids[1]), tokens_alone(&t5));
    assert_eq!(ids.map(|id| get(&server, &format!("/info?model={id}"))["max_best_of"].take()), [3, 3]);
    assert_mentions(&server.start_log, &[&format!("--json '{{\"model\": \"{}\", \"inputs\"", ids[0])]);

    assert_mentions(&both().flags("--revision v2").refusal(), &["--revision is for one model", "--models-file"]);
    assert_mentions(&both().env("SERVED_MODEL_NAME", "x").refusal(), &["SERVED_MODEL_NAME is for one model"]);
    assert_mentions(&both().flags("--model-name x").refusal(), &["--model-name", "has 2"]);
}

#[test]
fn a_models_keys_go_over_the_command_line_and_the_variables() {
    let tiny = Tiny::new("llama");
    let id = tiny.folder().display();
    let text = format!(
        "\u{feff}# As an editor on Windows saves it.\r\nmodels:\r\n\
         - model_id: {id}\r\n  served-model-name: [no, also]\r\n  max_best_of: 5\r\n  load-on-demand: no\r\n  \
           override-generation-config: {{temperature: 0.5}}\r\n  quantize:\r\n\
         - {{model-id: {id}, served-model-name: 7, quantize: int8}}\r\n"
    );
    let (launch, _file) = with_file(text);
    let launch = launch.flags(&format!("--model-id {id} --served-model-name first --max-best-of 3 --load-on-demand"));
    let server = launch.env("MAX_STOP_SEQUENCES", "2").start();
    assert_eq!(listed(&server, "id"), ["first", "no", "also", "7"]);
    assert_eq!(listed(&server, "loaded"), [false, true, true, false]);
    let infos = ["first", "also", "7"].map(|name| get(&server, &format!("/info?model={name}")));
    let field = |pointer: &str| json!(infos.each_ref().map(|info| info.pointer(pointer)));
    assert_eq!([field("/max_best_of"), field("/max_stop_sequences")], [json!([3, 5, 3]), json!([2, 2, 2])]);
    assert_eq!(field("/generation_config/temperature"), json!([null, 0.5, null]));
    assert_eq!(field("/model_dtype"), json!(["float32", "float32", "int8"]));
}

#[test]
fn a_fault_is_named_with_its_file_model_and_key() {
    let second = |keys: &str| format!("models:\n- model-id: a\n- {{model-id: b, {keys}}}");
    for (text, words) in [
        (second("quantise: int8"), &["model 2 (b): `quantise` is not a flag", "Did you mean `quantize`?"][..]),
        (second("port: 80"), &["model 2 (b): `port` is for the whole server", "--port"]),
        (second("json_output: true"), &["`json_output` is for the whole server"]),
        (second("max-total-tokens: many"), &["model 2 (b): `max-total-tokens` cannot be \"many\"", "digit"]),
        (second("dtype: half"), &["`dtype` cannot be \"half\"", "bfloat16"]),
        (second("threads: [1, 2]"), &["`threads` takes one value"]),
        (second("load-on-demand: perhaps"), &["`load-on-demand` cannot be \"perhaps\""]),
        (second("quantize: int3"), &["model 2 (b): ", "--quantize \"int3\""]),
        (second("max-input-tokens: 5, max-input-length: 6"), &["model 2 (b): ", "--max-input-length"]),
        (second("dtype: float16, dtype: float32"), &["dtype", "line 3"]),
        ("models:\n- quantize: int8".into(), &["model 1: `model-id` is required"]),
        ("- model-id: a".into(), &["no list of models", "`models`"]),
        ("models: []".into(), &["lists no model"]),
    ] {
        let (launch, file) = with_file(text);
        assert_mentions(&launch.refusal(), &[words, &[file.path().to_str().unwrap()]].concat());
    }
    let (launch, _file) = with_file(second("served-model-name: a"));
    assert_mentions(&launch.refusal(), &["models 1 and 2 are both called \"a\"", "served-model-name"]);
    assert_mentions(
        &Launch::bare().flags("--models-file /no/such.yaml").refusal(),
        &["/no/such.yaml", "--models-file"],
    );
}
