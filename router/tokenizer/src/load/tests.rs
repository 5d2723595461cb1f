use std::path::Path;

use penstock_protocol::Token;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

use crate::recording::{Recording, TokenizerCase, load};
use crate::{Detokenizer, Tokenizer};

/// Encodes as for a request that names no languages.
fn encode(tokenizer: &Tokenizer, text: &str) -> tokenizers::Result<Vec<Token>> {
    let frame = tokenizer.languages.as_ref().and_then(|it| it.source_frame(it.default_source.as_ref()?).ok());
    tokenizer.encode(&text.into(), frame.as_ref().unwrap_or(&tokenizer.frame), None)
}

fn differences(recording: &Recording, case: &TokenizerCase, folder: &Path) -> Vec<String> {
    let tokenizer = load(folder).unwrap_or_else(|error| panic!("{}: {error}", case.name));
    let mut differences = Vec::new();
    for (text, (ids, decoded)) in recording.texts.iter().zip(&case.answers) {
        let (mut detokenizer, mut clean_up) = (Detokenizer::default(), tokenizer.clean_up(None));
        let plain = ids.iter().filter(|&&id| !tokenizer.is_special(id));
        let mut streamed: String =
            plain.map(|&id| clean_up.push(detokenizer.push(&tokenizer, id).unwrap(), false)).collect();
        streamed += &clean_up.push(detokenizer.flush(&tokenizer).unwrap(), true);
        let encoded = encode(&tokenizer, text).unwrap();
        if encoded != *ids {
            differences.push(format!("{}: {text:?} gives {encoded:?}, not {ids:?}", case.name));
        }
        if streamed != *decoded {
            differences.push(format!("{}: {text:?} reads back as {streamed:?}, not {decoded:?}", case.name));
        }
    }
    differences
}

fn check_all(change: impl Fn(&str, &Path)) {
    let (recording, mut found) = (Recording::read(), Vec::new());
    for case in &recording.tokenizers {
        let folder = recording.save(&case.files);
        case.files.keys().for_each(|name| change(name, &folder.path().join(name)));
        assert!(Tokenizer::is_in(folder.path()), "{}", case.name);
        found.extend(differences(&recording, case, folder.path()));
    }
    assert!(found.is_empty(), "{}", found.join("\n"));
}

#[test]
fn every_form_encodes_and_decodes_as_in_transformers_from_the_files_that_it_asks_for() {
    check_all(|name, path| {
        if name != "config.json" && !Tokenizer::files(|file| path.with_file_name(file).exists()).contains(&name) {
            std::fs::remove_file(path).unwrap();
        }
    });
}

#[test]
fn files_saved_on_windows_mean_the_same() {
    check_all(|name, path| {
        if name.ends_with(".json") || name.ends_with(".txt") {
            let text = std::fs::read_to_string(path).unwrap().replace('\n', "\r\n");
            std::fs::write(path, format!("\u{feff}{text}")).unwrap();
        }
    });
}

#[test]
fn a_pointer_or_an_empty_file_is_refused_by_name() {
    let recording = Recording::read();
    for case in &recording.tokenizers {
        let needed = Tokenizer::files(|file| case.files.contains_key(file));
        for name in needed.into_iter().filter(|name| case.files[*name].is_string()) {
            for (content, word) in [("version https://git-lfs.github.com/spec/v1\n", "Git LFS"), ("", "cannot read")] {
                let folder = recording.save(&case.files);
                std::fs::write(folder.path().join(name), content).unwrap();
                let refusal = load(folder.path()).err().map(|it| it.to_string()).unwrap_or_default();
                assert!([name, word].iter().all(|it| refusal.contains(it)), "{name}: {refusal}");
            }
        }
    }
}

#[test]
fn nllb_and_pegasus_have_the_ids_of_the_released_models_whatever_their_settings_omit() {
    let recording = Recording::read();
    let load = |name: &str, settings: Value| {
        let folder = recording.save(&recording.tokenizers.iter().find(|case| case.name == name).unwrap().files);
        std::fs::write(folder.path().join("tokenizer_config.json"), settings.to_string()).unwrap();
        load(folder.path()).unwrap()
    };
    let nllb = load("nllb", json!({"tokenizer_class": "NllbTokenizer"}));
    assert_eq!(["ace_Arab", "zul_Latn", "<mask>"].map(|it| nllb.id_of(it).unwrap()), [151, 352, 353]);
    let pegasus = load("pegasus", json!({"mask_token": "<mask_2>", "mask_token_sent": "<mask_1>"}));
    assert_eq!(["<mask_1>", "<mask_2>", "<unk>"].map(|it| pegasus.id_of(it).unwrap()), [2, 3, 105]);
}

fn seeded(seed: u64) -> Config {
    Config { cases: 1500, rng_seed: RngSeed::Fixed(seed), failure_persistence: None, ..Config::default() }
}

/// A changed file may still be a tokenizer. Then it has to run, and if not, the refusal has to help.
fn survives(recording: &Recording, case: Index, file: Index, change: impl FnOnce(&mut Vec<u8>)) {
    let files = &case.get(&recording.tokenizers).files;
    let folder = recording.save(files);
    let path = folder.path().join(file.get(&Vec::from_iter(files.keys())));
    let mut bytes = std::fs::read(&path).unwrap();
    change(&mut bytes);
    std::fs::write(path, bytes).unwrap();
    match load(folder.path()) {
        Ok(tokenizer) => {
            for text in &recording.texts {
                _ = encode(&tokenizer, text).and_then(|tokens| tokenizer.decode(&tokens));
            }
        }
        Err(refusal) => assert!(
            refusal.cause.contains(folder.path().to_str().unwrap()) || refusal.remedy.contains("tokenizer.json"),
            "{refusal}"
        ),
    }
}

#[test]
fn changed_or_missing_bytes_never_panic() {
    let recording = Recording::read();
    let edits = prop::collection::vec(any::<(Index, u8)>(), 0..4);
    proptest!(seeded(3), |(case: Index, file: Index, edits in edits, cut in prop::option::weighted(0.2, any::<Index>()))| {
        survives(&recording, case, file, |bytes| {
            edits.iter().for_each(|(at, byte)| *at.get_mut(bytes) = *byte);
            bytes.truncate(cut.map_or(usize::MAX, |cut| cut.index(bytes.len())));
        });
    });
}

#[test]
fn odd_values_in_json_never_panic() {
    let recording = Recording::read();
    let odd = json!([null, true, 0, -1, u32::MAX, u64::MAX, 0.5, "", " ", "é", "<unk>", [], [[]], {}, {"content": 1}]);
    let odd = select(odd.as_array().unwrap().clone());
    proptest!(seeded(4), |(case: Index, file: Index, path in prop::collection::vec(any::<Index>(), 1..6), odd in odd)| {
        survives(&recording, case, file, |bytes| {
            if let Ok(mut json) = serde_json::from_slice::<Value>(bytes) {
                *path.iter().fold(&mut json, child) = odd;
                *bytes = json.to_string().into();
            }
        });
    });
}

/// A value without children is returned itself.
fn child<'a>(value: &'a mut Value, at: &Index) -> &'a mut Value {
    match (value.as_array().map(Vec::len), value.as_object().map(|it| Vec::from_iter(it.keys().cloned()))) {
        (Some(length @ 1..), _) => &mut value[at.index(length)],
        (_, Some(keys)) if !keys.is_empty() => &mut value[at.get(&keys)],
        _ => value,
    }
}
