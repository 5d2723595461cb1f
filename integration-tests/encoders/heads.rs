//! A model is served with the head that it was saved with, or refused. It is never served as something else.

use serde_json::{Value, json};

use super::routes::assert_refused;
use super::settings::modules;
use super::{FLOAT32, assert_recorded, predict};
use crate::cuda::assert_near;
use crate::support::{Launch, Tiny, assert_mentions, with};

/// The task that the model would be served for, or the refusal.
fn verdict(tiny: &Tiny) -> String {
    let report: Value = serde_json::from_str(&Launch::inspect(tiny.folder()).flags("--json").output().1).unwrap();
    let text = |field: &str| report[field].as_str().unwrap_or_default();
    format!("{}{} {}", text("task"), text("cause"), text("remedy"))
}

/// The tiny model `name`, saved as `classes` and with more `tensors`.
fn saved(name: &str, classes: &[&str], tensors: &[(&str, &[usize])]) -> Tiny {
    let mut tiny = Tiny::new(name);
    tiny.set("config.json", json!({"architectures": (!classes.is_empty()).then_some(classes)}));
    for (name, shape) in tensors {
        tiny.tensors.insert(name.to_string(), (shape.to_vec(), vec![0.5; shape.iter().product()]));
    }
    tiny.save("model.safetensors", &tiny.tensors);
    tiny
}

#[test]
fn a_class_whose_head_is_not_served_is_refused_in_every_kind_of_family() {
    for (name, class, words) in [
        ("llama", "LlamaForTokenClassification", ["token classification", "AutoModelForCausalLM"]),
        ("gpt2", "GPT2ForQuestionAnswering", ["question answering", "AutoModelForCausalLM"]),
        ("qwen2", "Qwen2ForRewardModel", ["rewards", "ForSequenceClassification"]),
        ("llama", "LlamaForCausalLMWithValueHead", ["values", "without that head"]),
        ("llama", "LlamaEncoderModel", ["modules.json", "Pooling"]),
        ("mistral", "MistralForMaskedLM", ["every other", "ForCausalLM"]),
        ("t5", "T5ForTokenClassification", ["token classification", "AutoModelForSeq2SeqLM"]),
        ("bart", "BartForQuestionAnswering", ["question answering", "AutoModelForSeq2SeqLM"]),
        ("bart", "BartForCausalLM", ["without its encoder", "whole model"]),
        ("marian", "MarianForCausalLM", ["without its encoder", "whole model"]),
        ("bert", "BertForMultipleChoice", ["multiple choice", "AutoModel."]),
        ("bert", "BertForNextSentencePrediction", ["next sentence", "AutoModel."]),
        ("bert", "BertLMHeadModel", ["generates text", "only as an encoder"]),
    ] {
        assert_mentions(&verdict(&saved(name, &[class], &[])), &[class, words[0], words[1]]);
    }
    for (name, class, words) in [
        ("pegasus", "PegasusForSequenceClassification", ["none for pegasus", "mbart"]),
        ("bart", "BartForSequenceClassification", ["`classification_head.out_proj.weight`", "with its head"]),
        ("llama", "LlamaForSequenceClassification", ["`score.weight`", "with its head"]),
    ] {
        assert_mentions(&verdict(&saved(name, &[class], &[])), &words);
    }
}

#[test]
fn a_head_that_only_the_weights_show_is_refused() {
    let refusal = |name: &str, classes: &[&str], tensors: &[(&str, &[usize])]| verdict(&saved(name, classes, tensors));
    for (refusal, tensor) in [
        (refusal("llama", &[], &[("score.weight", &[3, 36]), ("score.bias", &[3])]), "score.bias"),
        (refusal("llama", &["LlamaForCausalLM"], &[("v_head.weight", &[1, 36])]), "v_head.weight"),
        (refusal("llama", &["MyLlama"], &[("projection.weight", &[8, 36])]), "projection.weight"),
        (refusal("gpt2", &[], &[("classifier.weight", &[3, 36])]), "classifier.weight"),
        (refusal("t5", &[], &[("qa_outputs.weight", &[2, 20])]), "qa_outputs.weight"),
        (refusal("mt5-encoder", &["MT5EncoderModel"], &[("classifier.weight", &[3, 20])]), "classifier.weight"),
        (refusal("bert", &[], &[("qa_outputs.weight", &[2, 18])]), "qa_outputs.weight"),
        (refusal("bert", &["BertForMaskedLM"], &[("fc.weight", &[3, 18])]), "fc.weight"),
    ] {
        assert_mentions(&refusal, &[tensor, "does not serve", "without that head"]);
    }
    assert_mentions(&verdict(&saved("llama-classifier", &["MeanLlama"], &[])), &["MeanLlama", "is not known"]);
    let tagger = saved("bert-classifier", &[], &[]);
    tagger.set("config.json", json!({"id2label": {"0": "O", "1": "B-PER", "2": "I-PER"}}));
    assert_mentions(&verdict(&tagger), &["token classification"]);
}

#[test]
fn old_bare_and_custom_classes_keep_their_tasks() {
    let critic: &[(&str, &[usize])] = &[("v_head.summary.weight", &[1, 36]), ("v_head.summary.bias", &[1])];
    for tiny in [
        saved("llama", &["LlamaModel"], &[]),
        saved("llama", &[], &[]),
        saved("llama", &["MyLlama"], &[]),
        saved("llama", &["RewardTunedLlamaForCausalLM"], &[]),
        saved("llama", &["LlamaForCausalLM"], critic),
        saved("qwen3", &["Qwen3ForCausalLM"], &[("score.weight", &[1, 36])]),
        saved("gpt2", &["GPT2DoubleHeadsModel"], &[("multiple_choice_head.summary.weight", &[1, 36])]),
        saved("t5", &["T5WithLMHeadModel"], &[]),
        saved("mbart", &["BartModel", "BartForMaskedLM", "BartForSequenceClassification"], &[]),
    ] {
        assert_eq!(verdict(&tiny).trim(), "text-generation");
    }
    for class in ["BertForPreTraining", "MyBert"] {
        let tiny = saved("bert", &[class], &[("cls.seq_relationship.weight", &[2, 18])]);
        assert_eq!(verdict(&tiny).trim(), "feature-extraction");
    }
}

#[test]
fn a_classifier_beside_its_bases_config_classifies() {
    for (name, classes) in [
        ("bart-classifier", &["BartForConditionalGeneration"][..]),
        ("t5-classifier", &[]),
        ("gpt2-classifier", &["GPT2LMHeadModel"]),
    ] {
        let tiny = saved(name, classes, &[]);
        let server = tiny.launch().start();
        assert_recorded(&server, &tiny.recording, FLOAT32);
        assert_mentions(&server.start_log, &["a classifier that config.json does not name"]);
        assert_refused(&server, "/generate", json!({"inputs": "t5"}), &["classifies text", "/predict"]);
    }
}

#[test]
fn an_adapters_task_overrules_its_base() {
    let with_settings = |name: &str, fields: Value| {
        let (adapter, _base) = Tiny::adapter(name);
        adapter.set("adapter_config.json", fields);
        verdict(&adapter)
    };
    let task = |task: &str| json!({"task_type": task});
    let wrapped = |class: &str| json!({"task_type": null, "auto_mapping": {"base_model_class": class}});
    for (verdict, words) in [
        (with_settings("lora-llama", task("TOKEN_CLS")), ["`task_type`", "token classification"]),
        (with_settings("lora-t5", task("QUESTION_ANS")), ["`task_type`", "question answering"]),
        (with_settings("lora-llama", task("FEATURE_EXTRACTION")), ["`task_type`", "modules.json"]),
        (with_settings("lora-llama", task("SEQ_CLS")), ["`score.weight`", "`modules_to_save`"]),
        (with_settings("lora-t5", task("SEQ_CLS")), ["`classification_head`", "`modules_to_save`"]),
        (with_settings("lora-llama", wrapped("LlamaForQuestionAnswering")), ["`base_model_class`", "answering"]),
    ] {
        assert_mentions(&verdict, &words);
    }
    assert_eq!(with_settings("lora-bart", task("CAUSAL_LM")).trim(), "text-generation");
    assert_eq!(with_settings("lora-qwen3-classifier", json!({"task_type": null})).trim(), "text-classification");

    let (adapter, base) = Tiny::adapter("lora-llama");
    base.write("modules.json", modules(&[("", "Transformer"), ("1_Pooling", "Pooling")]));
    base.write("1_Pooling/config.json", "{}");
    for (name, served) in [("CAUSAL_LM", "text-generation"), ("FEATURE_EXTRACTION", "feature-extraction")] {
        adapter.set("adapter_config.json", task(name));
        assert_eq!(verdict(&adapter).trim(), served);
    }
}

#[test]
fn modules_that_cannot_be_followed_are_refused() {
    let bart = Tiny::new("bart");
    bart.write("modules.json", modules(&[("", "Transformer"), ("1_Pooling", "Pooling")]));
    assert_mentions(&verdict(&bart), &["only T5 embeds", "remove modules.json"]);
    let scorer = Tiny::new("qwen3");
    scorer.write("modules.json", modules(&[("", "Transformer"), ("1_LogitScore", "LogitScore")]));
    assert_mentions(&verdict(&scorer), &["LogitScore", "remove modules.json"]);
    for (file, fields, word) in [
        ("sentence_bert_config.json", json!({"modality_config": {"text": {}, "message": {}}}), "chat template"),
        ("config.json", json!({"auto_map": {"AutoModel": "modeling.Qwen3Model"}}), "own Python code"),
        ("config.json", json!({"is_causal": false}), "`is_causal`"),
    ] {
        let tiny = Tiny::encoder("qwen3-embedder");
        tiny.set(file, fields);
        assert_mentions(&verdict(&tiny), &[word]);
    }
}

#[test]
fn a_text_without_the_end_token_is_refused() {
    let tiny = Tiny::encoder("bart-classifier");
    tiny.set("config.json", json!({"eos_token_id": [9]}));
    let server = tiny.launch().start();
    assert_refused(&server, "/predict", json!({"inputs": ["t9", "t5"]}), &["`inputs[1]`", "end token 9"]);
}

#[test]
fn mbarts_tokenizer_ends_a_text_and_a_pair_with_its_language() {
    let tiny = Tiny::encoder("mbart-classifier");
    let words = std::fs::read_to_string(tiny.path("tokenizer.json")).unwrap().replace(r#""t2""#, r#""de_DE""#);
    let mut tokenizer: Value = serde_json::from_str(&words).unwrap();
    let language = with(&tokenizer["added_tokens"][0], json!({"id": 2, "content": "de_DE"}));
    tokenizer["added_tokens"].as_array_mut().unwrap().push(language);
    tokenizer["post_processor"] = Value::Null;
    tiny.write("tokenizer.json", tokenizer.to_string());
    let settings = json!({"tokenizer_class": "MBartTokenizer", "eos_token": "t3", "src_lang": "de_DE"});
    tiny.set("tokenizer_config.json", settings);
    let server = tiny.launch().start();
    for case in [3, 4].map(|index| &tiny.recording["cases"][index]) {
        assert_near(&predict(&server, case), &case["answer"], FLOAT32);
    }
}

#[test]
fn inspect_shows_the_stacks_that_classify() {
    let report = |name: &str, positions: usize| {
        let tiny = Tiny::encoder(name);
        tiny.set("config.json", json!({"max_position_embeddings": positions}));
        tiny.set("tokenizer_config.json", json!({"model_max_length": null}));
        let (is_ok, text) = Launch::inspect(tiny.folder()).output();
        assert!(is_ok && !text.contains("cache"), "{text}");
        text
    };
    let words = ["text-classification", "last end token", "encoder       1 layers", "decoder       2 layers"];
    assert_mentions(&report("bart-classifier", 256), &words);
    let decoder = report("qwen3-reranker", 40_000);
    assert_mentions(&decoder, &["decoder       2 layers", "8192 tokens"]);
    assert!(!decoder.contains("encoder"), "{decoder}");
}
