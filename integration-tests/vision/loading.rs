//! A tower as people really save it, and one that cannot be used.

use serde_json::{Value, json};

use super::{FLOAT32, assert_recorded, cases, illustrated, pixels, tiny};
use crate::cuda::assert_near;
use crate::prequantized::writer::{Format, Quantized};
use crate::several_models::{entry, serve};
use crate::support::{Launch, Server, Tiny, assert_mentions, column, list, with};

const TEMPLATE: &str = "{%for(m)in(messages)%}{%for(p)in(m.content)%}{{p.text}}{%endfor%}{%endfor%}";

fn refusal(launch: Launch) -> String {
    refusal_by(&launch.env("CHAT_TEMPLATE", TEMPLATE).start())
}

/// Asserts that the model serves text, and returns why it refuses an image.
fn refusal_by(server: &Server) -> String {
    assert!(server.generate("t5 t6", json!({"max_new_tokens": 2}))["generated_text"].is_string());
    let content = json!([{"type": "image_url", "image_url": {"url": pixels(1, 8, 8)}}]);
    let reply = server.post("/v1/chat/completions", &json!({"messages": [{"role": "user", "content": content}]}));
    assert!(reply.status().is_client_error());
    reply.text().unwrap()
}

fn inspected(launch: Launch) -> Value {
    serde_json::from_str(&launch.flags("--json").output().1).unwrap()
}

#[test]
fn a_model_whose_tower_cannot_be_used_serves_text_and_says_why() {
    let model = tiny("gemma3");
    assert_mentions(&refusal(model.launch().flags("--max-images 0")), &["--max-images is 0"]);
    let config = &model.recording["files"]["config.json"];
    let changed = |fields: Value| json!({"vision_config": with(&config["vision_config"], fields)}).to_string();
    let odd = model.launch().env("HF_OVERRIDES", changed(json!({"hidden_act": "mish"})));
    assert_mentions(&refusal(odd), &["`hidden_act`", "mish"]);
    let wider = model.launch().env("HF_OVERRIDES", changed(json!({"intermediate_size": 30})));
    assert_mentions(&refusal(wider), &["mlp.fc1.weight", "[30, 24]"]);

    model.rename(|name| Vec::from_iter((!name.contains("post_layernorm.bias")).then(|| name.to_owned())));
    assert_mentions(&refusal(model.launch()), &["post_layernorm.bias` is missing"]);
    model.rename(|name| Vec::from_iter(name.contains("language_model").then(|| name.to_owned())));
    assert_mentions(&refusal(model.launch()), &["saved without the vision tower"]);
    let report = inspected(Launch::inspect(model.folder()));
    assert!(report["vision"].is_null() && report["warnings"].to_string().contains("images are refused"), "{report}");
}

#[test]
fn a_model_that_fits_only_without_its_tower_serves_text() {
    let (mut model, positions) = (tiny("qwen3-vl"), 900 * 900);
    let table = model.tensors.iter_mut().find(|(name, _)| name.ends_with("pos_embed.weight")).unwrap().1;
    *table = (vec![positions, 24], vec![0.0; positions * 24]);
    model.save("model.safetensors", &model.tensors);
    let vision = &model.recording["files"]["config.json"]["vision_config"];
    model.set("config.json", json!({"vision_config": with(vision, json!({"num_position_embeddings": positions}))}));
    model.write("chat_template.jinja", TEMPLATE);

    let with_memory = |mib: usize| serve(&[entry("m", &model, json!({}))], &format!("--models-memory {}", mib << 20));
    assert_eq!(with_memory(256).get("/info").json::<Value>().unwrap()["images"], true);
    assert_mentions(&refusal_by(&with_memory(72)), &["no room for its vision tower"]);
}

#[test]
fn the_processors_template_is_used_only_while_images_are_on() {
    let model = tiny("qwen2-5-vl");
    model.set("tokenizer_config.json", json!({"chat_template": "t4 {{ messages[0].content }}"}));
    model.write("chat_template.json", json!({"chat_template": format!("t5 {TEMPLATE}")}).to_string());
    let chat = json!({"messages": [{"role": "user", "content": "t7"}]});
    for (flags, prompt) in [("", "t5 t7"), ("--max-images 0", "t4 t7")] {
        assert_eq!(model.launch().flags(flags).start().json("/chat_tokenize", &chat)["templated_text"], prompt);
    }
    // A model whose tokenizer has no template of its own still chats.
    model.set("tokenizer_config.json", json!({"chat_template": null}));
    assert_eq!(model.launch().flags("--max-images 0").start().json("/chat_tokenize", &chat)["templated_text"], "t5 t7");
}

#[test]
fn inspect_describes_the_tower() {
    let model = tiny("qwen3-vl");
    let in_tower = model.tensors.iter().filter(|(name, _)| name.contains("visual"));
    let bytes: usize = in_tower.map(|(_, (_, values))| size_of_val(&values[..])).sum();
    let vision = &inspected(Launch::inspect(model.folder()))["vision"];
    assert_eq!([&vision["layers"], &vision["width"], &vision["weight_bytes"]], [3, 24, bytes]);
    assert_mentions(&Launch::inspect(model.folder()).output().1, &["vision        3 layers of 24"]);
}

#[test]
fn a_tower_is_found_under_the_names_of_transformers_4() {
    let model = tiny("gemma3");
    model.rename(|name| vec![name.replace("vision_tower.", "vision_tower.vision_model.")]);
    assert_recorded(&model.launch().start(), &model.recording, FLOAT32);
}

#[test]
fn an_adapter_is_merged_into_the_tower() {
    for (name, base) in [("lora-qwen3-vl", "qwen3-vl"), ("lora-gemma3", "gemma3")] {
        let (adapter, _base) = Tiny::adapter(&format!("vision/{name}"));
        assert_eq!(adapter.recording["base"], format!("vision/{base}"));
        assert_recorded(&adapter.launch().flags("--num-shard 2").start(), &adapter.recording, FLOAT32);
    }
}

fn first_logprobs(server: &Server, recording: &Value) -> Value {
    let first = |case: &Value| {
        let reply = server.generate(case["inputs"].as_str().unwrap(), json!({"max_new_tokens": 1}));
        column(list(&reply["details"]["tokens"]), "/logprob").remove(0)
    };
    cases(recording).iter().map(first).collect()
}

#[test]
fn a_tower_that_was_saved_quantized_answers_as_its_values_do() {
    let format = Format::Packed { bits: 8, group: 4, act_order: false };
    let of_layers = |name: &str| (name.contains("attn") || name.contains("merger")).then_some(format);
    let mut pair = [tiny("qwen3-vl"), tiny("qwen3-vl")];
    pair[0].recording["config"] = json!({"model_type": "qwen3_vl"});
    let Quantized { tiny: packed, twin, .. } = Quantized::of(pair, of_layers, format.config());
    let expected = first_logprobs(&twin.launch().start(), &twin.recording);
    for flags in ["--dtype float32", "--dtype float32 --num-shard 3"] {
        assert_near(&first_logprobs(&packed.launch().flags(flags).start(), &twin.recording), &expected, FLOAT32);
    }
}

#[test]
fn a_tower_with_fewer_heads_than_shards_is_whole_on_each() {
    let model = tiny("mistral3");
    assert_recorded(&model.launch().flags("--num-shard 4").start(), &model.recording, FLOAT32);
}

#[test]
fn an_image_at_the_input_limit_is_encoded() {
    let model = tiny("qwen2-5-vl");
    let server = model.launch().flags("--max-input-tokens 152").start();
    // Each of its windows is one row high, and so leaves most of a block empty.
    let reply = server.generate(&illustrated("[1 1200x8]"), json!({"max_new_tokens": 1}));
    assert_eq!(reply["details"]["generated_tokens"], 1);
}
