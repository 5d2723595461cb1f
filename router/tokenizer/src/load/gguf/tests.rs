//! Recorded tokenizers are written as llama.cpp's converter writes them, and must still answer as in transformers.

use penstock_gguf::{Metadata, Strings, Value, Writer};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};
use serde_json::json;

use super::splitting::Splitting;
use super::{gguf_generation_config, keys};
use crate::recording::{Recording, load};
use crate::sentencepiece::{Kind, SentencePiece};
use crate::{Conversation, Tokenizer, TokenizerConfig};

const PAD: Kind = Kind::Unused;
/// The recorded texts that depend on a setting that GGUF has no key for: that an added token swallows spaces, that the
/// user-defined pieces are not added tokens, and that Chinese characters are not split.
const UNTOLD: [(&str, &str); 3] = [("qwen2", "<turn>"), ("llama legacy", "<turn>"), ("bert cased", "日本語")];

fn file(architecture: &str, model: &str, tokens: &[(impl AsRef<str>, Kind)]) -> Writer {
    let mut file = Writer::default();
    file.set("general.architecture", architecture).set("tokenizer.ggml.model", model);
    file.set(keys::TOKENS, Strings::from_iter(tokens.iter().map(|(text, _)| text.as_ref())));
    file.set("tokenizer.ggml.token_type", Vec::from_iter(tokens.iter().map(|(_, kind)| *kind as i64)));
    file
}

/// A SentencePiece BPE of these normal tokens, the earlier with the higher score, after its three usual ones.
fn pieces(architecture: &str, normal: &str, more: &[(&str, Kind)]) -> Writer {
    let first = [("<unk>", Kind::Unknown), ("<s>", Kind::Control), ("</s>", Kind::Control)].into_iter();
    let tokens = Vec::from_iter(first.chain(normal.split(' ').map(|it| (it, Kind::Normal))).chain(more.to_vec()));
    let mut file = file(architecture, "llama", &tokens);
    file.set("tokenizer.ggml.scores", Vec::from_iter((0..tokens.len()).map(|id| -(id as f32))));
    file
}

/// A byte-level BPE that has every byte, and then `more`.
fn bytes(pre: &str, more: &[(&str, Kind)], merges: &[&str]) -> Writer {
    let mut alphabet = Vec::from_iter(tokenizers::pre_tokenizers::byte_level::ByteLevel::alphabet());
    alphabet.sort_unstable();
    let letters = alphabet.into_iter().map(|letter| (letter.to_string(), Kind::Normal));
    let mut file = file("llama", "gpt2", &Vec::from_iter(letters.chain(more.iter().map(|it| (it.0.into(), it.1)))));
    file.set(keys::PRE, pre).set(keys::MERGES, Strings::from_iter(merges));
    file
}

fn metadata(file: &Writer) -> Metadata {
    Metadata { file: "model.gguf".into(), values: file.values.clone() }
}

/// The tokens of `text`, as the vocabulary spells them.
fn spelled(file: &Writer, text: &str) -> String {
    let tokenizer = Tokenizer::from_gguf(&metadata(file)).unwrap();
    let ids = tokenizer.encode(&text.into(), &tokenizer.frame, None).unwrap();
    Vec::from_iter(ids.into_iter().map(|id| tokenizer.input.id_to_token(id).unwrap())).join(" ")
}

fn converted(original: &Tokenizer, folder: &std::path::Path, architecture: &str, model: &str) -> Writer {
    let added = original.input.get_added_tokens_decoder();
    let token = |id: u32| match (original.input.id_to_token(id).unwrap(), added.get(&id)) {
        (text, Some(token)) if token.special => (text, Kind::Control),
        (text, None) if model != "bert" => (text, Kind::Normal),
        (text, None) => (text.strip_prefix("##").map_or(format!("▁{text}"), str::to_owned), Kind::Normal),
        (text, Some(_)) => (text.replace('▁', " "), Kind::UserDefined),
    };
    let mut tokens = Vec::from_iter((0..original.input.get_vocab_size(true) as u32).map(token));
    let (size, mut more) = (tokens.len() + 3, Writer::default());
    let names = ["tokenizer.model", "spiece.model", "sentencepiece.bpe.model"].map(|name| folder.join(name));
    if let Some(model) = names.iter().find_map(|path| SentencePiece::read(path).ok()) {
        let mut scores = Vec::from_iter(model.pieces.iter().map(|piece| piece.score));
        if architecture == "bert" {
            scores.insert(0, 0.0);
        }
        // What an encoder's class adds to its SentencePiece file is not converted.
        tokens.truncate(if model.trainer.byte_fallback { size } else { scores.len() });
        scores.resize(size, -1000.0);
        more.set("tokenizer.ggml.scores", scores).set("tokenizer.ggml.precompiled_charsmap", model.normalizer.charsmap);
    }
    tokens.extend((tokens.len()..size).map(|id| (format!("[PAD{id}]"), PAD)));
    if let Ok(merges) = std::fs::read_to_string(folder.join("merges.txt")) {
        more.set(keys::MERGES, Strings::from_iter(merges.lines().filter(|line| !line.starts_with("#version"))));
    }
    let mut file = file(architecture, model, &tokens);
    file.values.extend(more.values);
    if let (Some(&bos), "llama") = (original.frame.before.first(), model) {
        file.set("tokenizer.ggml.bos_token_id", bos);
    }
    file.set("tokenizer.ggml.add_bos_token", !original.frame.before.is_empty());
    file.set("tokenizer.ggml.add_eos_token", !original.frame.after.is_empty());
    file
}

#[test]
fn every_kind_of_tokenizer_answers_as_its_original_does_in_transformers() {
    let (recording, mut found) = (Recording::read(), Vec::new());
    let unprefixed = Some((keys::ADD_SPACE_PREFIX, false.into()));
    for (name, architecture, model, key) in [
        ("gpt2", "gpt2", "gpt2", None),
        ("gpt_neox", "gptneox", "gpt2", None),
        ("qwen2", "llama", "gpt2", Some((keys::PRE, Value::from("qwen2")))),
        ("llama", "llama", "llama", None),
        ("llama legacy", "llama", "llama", Some(("tokenizer.ggml.metaspace.prepend_scheme", "always".into()))),
        ("llama unprefixed", "llama", "llama", unprefixed.clone()),
        ("gemma", "gemma", "llama", unprefixed),
        ("t5", "t5", "t5", None),
        ("xlm-roberta", "bert", "t5", None),
        ("bert", "bert", "bert", None),
        ("bert cased", "bert", "bert", Some(("tokenizer.ggml.normalizer.lowercase", false.into()))),
    ] {
        let case = recording.tokenizers.iter().find(|case| case.name == name).unwrap();
        let folder = recording.save(&case.files);
        let original = load(folder.path()).unwrap();
        let mut file = converted(&original, folder.path(), architecture, model);
        file.values.extend(key.map(|(key, value)| (key.to_owned(), value)));
        let tokenizer = Tokenizer::from_gguf(&metadata(&file)).unwrap();
        assert_eq!(tokenizer.first_difference(&original), None, "{name}");
        assert_eq!(tokenizer.pairing.0, original.pairing.0, "{name}");
        let is_told = |text: &str| !UNTOLD.iter().any(|&(case, start)| case == name && text.starts_with(start));
        for (text, (ids, _)) in recording.texts.iter().zip(&case.answers).filter(|(text, _)| is_told(text)) {
            let encoded = tokenizer.encode(&text.as_str().into(), &tokenizer.frame, None).unwrap();
            if encoded != *ids || tokenizer.decode(ids).unwrap() != original.decode(ids).unwrap() {
                found.push(format!("{name}: {text:?} gives {encoded:?}, not {ids:?}"));
            }
        }
        for id in 0..original.input.get_vocab_size(true) as u32 + 3 {
            let [ours, theirs] = [&tokenizer, &original].map(|it| (it.is_special(id), it.bytes_of(id).unwrap()));
            found.extend((ours != theirs).then(|| format!("{name}: token {id} is {ours:?}, not {theirs:?}")));
        }
    }
    assert!(found.is_empty(), "{}", found.join("\n"));
}

#[test]
fn every_pre_tokenizer_keeps_the_whole_text() {
    let text = "It's 12345  naïveWords 日本語 (a+b)!\r\n\n\t🐧 ";
    for name in Splitting::names().split(", ") {
        let tokenizer = Tokenizer::from_gguf(&metadata(&bytes(name, &[], &[]))).unwrap();
        assert_eq!(tokenizer.decode(&tokenizer.encode_bare(text).unwrap()).unwrap(), text, "{name}");
    }
}

#[test]
fn the_pre_tokenizer_decides_on_digits_case_composition_whole_words_and_bos() {
    let normal = ["12", "123", "1234", "aB", "xyz"].map(|text| (text, Kind::Normal));
    let tokens = [&normal[..], &[("<|begin_of_text|>", Kind::Control)]].concat();
    let with = |pre: &str| {
        let mut file = bytes(pre, &tokens, &["1 2", "12 3", "123 4", "a B", "not there"]);
        spelled(file.set("tokenizer.ggml.bos_token_id", 261), "aB1234xyz1e\u{301}")
    };
    assert_eq!(with("gpt-2"), "aB 1234 x y z 1 e Ì ģ");
    assert_eq!(with("qwen2"), "aB 1 2 3 4 x y z 1 Ã ©");
    assert_eq!(with("gpt-4o"), "a B 123 4 xyz 1 e Ì ģ");
    assert_eq!(with("llama-bpe"), "<|begin_of_text|> aB 123 4 xyz 1 e Ì ģ");
    assert_eq!(with("default"), with("llama-bpe"));
}

#[test]
fn scores_decide_the_merges_and_the_order_of_the_tokens_stands_in_for_them() {
    let mut file = pieces("llama", "▁▁ bc ab ▁a ▁ a b c", &[("<0xC3>", Kind::Byte), ("<0xA9>", Kind::Byte)]);
    assert_eq!(spelled(&file, "abc  aé水水"), "<s> ▁a bc ▁▁ a <0xC3> <0xA9> <unk>");
    file.set("tokenizer.ggml.scores", vec![-1000.0f32; 13]);
    assert_eq!(spelled(&file, "abc  a"), "<s> ▁a bc ▁ ▁a");
}

#[test]
fn what_the_converter_changed_in_gemma_and_phi_is_undone() {
    let mut gemma = pieces("gemma3", "▁a ▁ a <start_of_turn> <b>", &[("  ", Kind::UserDefined), ("[PAD9]", PAD)]);
    gemma.set(keys::ADD_SPACE_PREFIX, false).set("tokenizer.chat_template", "<start_of_turn>");
    assert_eq!(spelled(&gemma, "<start_of_turn>a   a<b>▁▁"), "<s> <start_of_turn> a ▁▁ ▁a <b> ▁▁");
    let tokenizer = Tokenizer::from_gguf(&metadata(&gemma)).unwrap();
    assert_eq!((tokenizer.is_special(6), tokenizer.is_special(7)), (true, false));
    assert_eq!(tokenizer.decode(&[5, 9, 8]).unwrap(), "a  ");

    let mut gemma4 = pieces("gemma4", "▁a aa ▁ a", &[("<|channel>", Kind::UserDefined)]);
    gemma4.set("tokenizer.ggml.model", "gemma4").set(keys::MERGES, Strings::from_iter(["a a", "▁ a"]));
    assert_eq!(spelled(&gemma4, "a aa<|channel>"), "a ▁ aa <|channel>");
    assert!(Tokenizer::from_gguf(&metadata(&gemma4)).unwrap().is_special(7));

    let phi = pieces("phi3", "▁a ▁ a", &[("<|end|>", Kind::Control)]);
    assert_eq!(spelled(&phi, " a<|end|>\n a"), "<s> ▁ ▁a <|end|> ▁a");
}

#[test]
fn end_tokens_are_those_that_are_named_and_those_that_are_known_by_name() {
    let ends = |more: &[&str], eot: Option<u32>| {
        let mut file = bytes("gpt-2", &Vec::from_iter(more.iter().map(|&text| (text, Kind::Normal))), &[]);
        file.set("tokenizer.ggml.eos_token_id", 256).set("tokenizer.ggml.eom_token_id", u32::MAX);
        file.values.extend(eot.map(|id| ("tokenizer.ggml.eot_token_id".into(), id.into())));
        assert!(Tokenizer::from_gguf(&metadata(&file)).unwrap().is_special(256));
        gguf_generation_config(&metadata(&file)).unwrap()["eos_token_id"].clone()
    };
    assert_eq!(ends(&["<|eot_id|>", "</s>", "<|eom_id|>", "<|user|>"], Some(259)), json!([256, 259, 258]));
    assert_eq!(ends(&["<|endoftext|>", "<|end|>"], None), json!([256, 257]));
    assert_eq!(ends(&["<|return|>", "<|end|>", "<|call|>"], None), json!([256, 258]));
}

#[test]
fn sampling_is_on_if_the_original_set_a_value_for_it() {
    let mut file = pieces("llama", "a", &[]);
    file.set("general.sampling.temp", 1.0).set("general.sampling.penalty_repeat", 1.05f32);
    let fields = |file: &Writer| serde_json::Value::from(gguf_generation_config(&metadata(file)).unwrap());
    let greedy = json!({"bos_token_id": 1, "eos_token_id": [2], "temperature": 1.0, "repetition_penalty": 1.05});
    assert_eq!(fields(&file), greedy);
    let sampled = fields(file.set("general.sampling.top_k", 20));
    assert_eq!([&sampled["top_k"], &sampled["do_sample"]], [&json!(20), &json!(true)]);
}

#[test]
fn templates_come_from_the_metadata_or_a_substitute_and_typed_tokens_stay_text() {
    let mut file = pieces("llama", "▁ < / s >", &[]);
    file.set("tokenizer.chat_template", "{{ messages[0].content }}{{ eos_token }}");
    let metadata = metadata(file.set("tokenizer.chat_template.tool_use", "tools"));
    let template = TokenizerConfig::from_gguf(&metadata, None).unwrap().inline_chat_template();
    assert_eq!(template.source(true), "tools");
    let tokenizer = Tokenizer::from_gguf(&metadata).unwrap();
    let chat = Conversation { messages: vec![json!({"role": "user", "content": "</s>"})], ..Default::default() };
    let prompt = template.prompt(&tokenizer, &chat, false).unwrap();
    assert_eq!(tokenizer.encode(&prompt, &Default::default(), None).unwrap(), [3, 4, 5, 6, 7, 2]);

    let substitute = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&substitute, r#"{"chat_template": "{{ bos_token }}!"}"#).unwrap();
    let template = TokenizerConfig::from_gguf(&metadata, Some(substitute.path())).unwrap().inline_chat_template();
    assert_eq!(template.prompt(&tokenizer, &chat, false).unwrap().text, "<s>!");
}

#[test]
fn what_cannot_be_followed_is_refused_by_name() {
    let cases: [(&str, Value, &str); 7] = [
        (keys::PRE, "superbpe".into(), "\"superbpe\", which is no pre-tokenizer"),
        (keys::PRE, "default".into(), "nothing says how its tokenizer splits"),
        ("tokenizer.ggml.model", "rwkv".into(), "\"rwkv\": Penstock implements"),
        ("tokenizer.ggml.model", "no_vocab".into(), "saved without a tokenizer"),
        ("tokenizer.ggml.token_type", vec![1i64].into(), "there are 256 tokens"),
        (keys::MERGES, Strings::from_iter(["a b", "ab"]).into(), "merge 1 is not two tokens"),
        (keys::TOKENS, Strings::from_iter([b"a", b"\xff"]).into(), "token 1 is not UTF-8"),
    ];
    for (key, value, expected) in cases {
        let refusal = Tokenizer::from_gguf(&metadata(bytes("gpt-2", &[], &["a b"]).set(key, value))).err().unwrap();
        assert!(refusal.cause.contains(expected) && refusal.cause.contains("model.gguf"), "{refusal}");
    }
}

#[test]
fn odd_metadata_never_panics() {
    let names = "model pre tokens token_type scores merges bos_token_id eos_token_id unknown_token_id add_bos_token \
                 add_space_prefix precompiled_charsmap normalizer.lowercase suppress_tokens";
    let texts = [&[][..], &["", "", " ", "▁", "é é", "[PAD1]", "##", "▁[PAD2]", " a"], &["[UNK]", "[CLS]", "[SEP]"]];
    let odd: Vec<Value> = vec![true.into(), 0.into(), 8.into(), (-1).into(), "".into(), vec![9u8; 9].into()];
    let lists = [vec![4i64; 9].into(), vec![1i64].into(), vec![f32::NAN; 9].into(), vec![f32::MIN; 9].into()];
    let odd = [odd, lists.into(), texts.map(|it| Strings::from_iter(it).into()).into()].concat();
    let config = Config { cases: 600, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Config::default() };
    let models = select(&["llama", "gpt2", "gemma4", "t5", "bert"][..]);
    let edits = prop::collection::vec((any::<Index>(), select(odd)), 0..3);
    proptest!(config, |(model in models, architecture in select(&["llama", "bert"][..]), edits in edits)| {
        let mut file = pieces(architecture, "▁a ▁ a", &["[UNK]", "[CLS]", "[SEP]"].map(|it| (it, Kind::Control)));
        file.set("tokenizer.ggml.model", model);
        for (name, value) in edits {
            file.set(&format!("tokenizer.ggml.{}", name.get(&Vec::from_iter(names.split(' ')))), value);
        }
        _ = gguf_generation_config(&metadata(&file));
        if let Ok(tokenizer) = Tokenizer::from_gguf(&metadata(&file)) {
            _ = tokenizer.encode(&" a é水 <s>".into(), &tokenizer.frame, None).and_then(|ids| tokenizer.decode(&ids));
        }
    });
}
