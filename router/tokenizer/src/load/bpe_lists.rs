//! The vocabulary and the merges of a BPE's tokenizer.json, read past the JSON tree.
//!
//! As a tree they are a million small allocations, and the heap keeps that size for good: 200 MiB for Qwen's.

use std::fmt;
use std::ops::Range;
use std::path::Path;

use penstock_protocol::{LoadError, Token};
use serde::de::{Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value, json};
use tokenizers::AddedToken;

use super::description;
use crate::files;
use crate::model::{Bpe, Merges, Model, Pipeline, Vocabulary};

#[derive(Deserialize)]
struct File {
    model: BpeLists,
    #[serde(flatten)]
    steps: Map<String, Value>,
}

#[derive(Deserialize)]
pub(super) struct BpeLists {
    vocab: List,
    merges: List,
    #[serde(flatten)]
    options: Map<String, Value>,
}

/// Texts in one string, each with a number: a token's id, or the length of a merge's left part.
#[derive(Default)]
struct List {
    texts: String,
    entries: Vec<(Range<usize>, u32)>,
    is_object: bool,
}

/// Reads a tokenizer.json. If its lists come apart, the model in the description has empty ones.
pub(super) fn read(path: &Path) -> Result<(Value, Option<BpeLists>), LoadError> {
    let file = serde_json::from_str::<File>(&files::read_text(path)?).ok();
    let Some(File { mut model, mut steps }) = file.filter(|it| it.model.vocab.is_object && !it.model.merges.is_object)
    else {
        return Ok((files::read_json(path)?, None));
    };
    model.options.extend([("vocab".into(), json!({})), ("merges".into(), json!([]))]);
    steps.insert("model".into(), std::mem::take(&mut model.options).into());
    Ok((steps.into(), Some(model)))
}

impl BpeLists {
    /// Builds the tokenizer that `description` describes once it has these lists.
    pub(super) fn build(self, mut description: Value) -> tokenizers::Result<Pipeline> {
        let Some(model) = self.model(&description["model"]) else {
            description["model"]["vocab"] = self.vocab.iter().collect();
            description["model"]["merges"] = self.pairs().map(|pair| json!(pair)).collect();
            return description::build(&description);
        };
        // They get their ids from the model, so they have to come after it.
        let added = description.as_object_mut().and_then(|fields| fields.shift_remove("added_tokens"));
        let mut tokenizer = description::build(&description)?;
        tokenizer.with_model(model);
        description::add_tokens(&mut tokenizer, &added.map_or(Ok(Vec::new()), Vec::<AddedToken>::deserialize)?)?;
        Ok(tokenizer)
    }

    fn pairs(&self) -> impl Iterator<Item = (&str, &str)> {
        self.merges.iter().map(|(both, left)| both.split_at(left as usize))
    }

    /// Our own BPE, unless the `options` or the lists have something unusual, which is then the crate's to run or refuse.
    fn model(&self, options: &Value) -> Option<Model> {
        let mut texts = vec![""; self.vocab.entries.len()];
        for (text, id) in self.vocab.iter() {
            *texts.get_mut(id as usize)? = text;
        }
        let vocabulary = Vocabulary::new(texts.iter());
        let is_dense = texts.iter().zip(0..).all(|(text, id)| vocabulary.id(text) == Some(id));
        let is_off = |name: &str| options[name].is_null() || options[name] == "";
        let unknown = match options["unk_token"].as_str() {
            Some(text) => Some(vocabulary.id(text).filter(|_| options["fuse_unk"] == true)?),
            None => None,
        };
        let is_usual = ["dropout", "continuing_subword_prefix", "end_of_word_suffix"].into_iter().all(is_off);
        if !is_dense || !is_usual || !is_off("type") && options["type"] != "BPE" {
            return None;
        }
        let merges = Merges::listed(&vocabulary, self.pairs());
        let is_whole = matches!(&merges, Merges::Listed(pairs) if pairs.len() == self.merges.entries.len());
        let (ignore_merges, byte_fallback) = (options["ignore_merges"] == true, options["byte_fallback"] == true);
        is_whole.then_some(Model::Bpe(vocabulary, Bpe { merges, ignore_merges, byte_fallback, unknown }))
    }
}

impl List {
    fn push(&mut self, parts: &[&str], number: u32) {
        let start = self.texts.len();
        self.texts.extend(parts.iter().copied());
        self.entries.push((start..self.texts.len(), number));
    }

    fn iter(&self) -> impl Iterator<Item = (&str, u32)> {
        self.entries.iter().map(|(bytes, number)| (&self.texts[bytes.clone()], *number))
    }
}

impl<'de> Deserialize<'de> for List {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for List {
    type Value = Self;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a vocabulary or a list of merges")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut tokens: A) -> Result<Self, A::Error> {
        while let Some((text, id)) = tokens.next_entry::<String, Token>()? {
            self.push(&[&text], id);
        }
        Ok(Self { is_object: true, ..self })
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut merges: A) -> Result<Self, A::Error> {
        while let Some(merge) = merges.next_element::<Value>()? {
            let pair = match merge.as_str() {
                Some(line) => {
                    line.split_once(' ').filter(|(_, right)| !right.contains(' ') && !line.starts_with("#version"))
                }
                None => merge[0].as_str().zip(merge[1].as_str()).filter(|_| merge.get(2).is_none()),
            };
            let (left, right) = pair.ok_or_else(|| A::Error::custom("a merge is not two tokens"))?;
            self.push(&[left, right], left.len() as u32);
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};
    use tokenizers::Model as _;

    use super::*;

    #[test]
    fn our_bpe_cuts_words_as_the_crates_does_and_leaves_it_what_is_unusual() {
        let config = Config { rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Config::default() };
        let merges = prop::collection::btree_set(("[abé]{1,2}", "[abé]{1,2}"), 0..40).prop_map(Vec::from_iter);
        proptest!(config, |(merges in merges.prop_shuffle(), options: [bool; 3], words in prop::collection::vec("[aabbé水]{1,12}", 9))| {
            let texts = merges.iter().flat_map(|(left, right)| [left.clone(), right.clone(), format!("{left}{right}")]);
            let texts = std::collections::BTreeSet::from_iter(texts.chain(["a", "b", "?"].map(String::from)));
            let vocabulary = crate::sentencepiece::numbered(texts);
            let [ignore_merges, fuse_unk, has_unknown] = options;
            let model = json!({"type": "BPE", "vocab": vocabulary, "merges": merges, "ignore_merges": ignore_merges,
                               "fuse_unk": fuse_unk, "unk_token": has_unknown.then_some("?")});
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, json!({"model": model}).to_string()).unwrap();
            let (steps, lists) = read(file.path()).unwrap();
            let (ours, theirs) = (lists.unwrap().build(steps).unwrap(), description::build(&json!({"model": model})).unwrap());
            prop_assert_eq!(matches!(ours.get_model(), Model::Bpe(..)), fuse_unk || !has_unknown);
            for word in &words {
                // Where it leaves out an unknown letter, the crate's offsets are too low.
                let cut = |tokenizer: &Pipeline| {
                    let tokens = tokenizer.get_model().tokenize(word).unwrap().into_iter();
                    Vec::from_iter(tokens.map(|token| (token.id, has_unknown.then_some(token.offsets))))
                };
                prop_assert_eq!(cut(&ours), cut(&theirs));
            }
        });
    }
}
