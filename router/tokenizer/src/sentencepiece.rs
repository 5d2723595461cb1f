//! A SentencePiece model file: the fields of its protobuf that bear on tokenizing.

use std::collections::HashSet;
use std::path::Path;

use penstock_protocol::LoadError;
use prost::Message;
use serde_json::{Map, Value, json};

use crate::files::{damaged, read_bytes};

/// The longest piece, in bytes. A limit is needed because Unigram's trie is freed by a recursion as deep as its longest
/// piece.
pub(crate) const LONGEST_PIECE: usize = 2048;
/// This is six times the size of a model with 256,000 pieces.
const LARGEST_FILE: u64 = 32 << 20;
/// A piece can be cut in two in many ways, so a small file could ask for far more memory than this.
const LARGEST_MERGES: usize = 512 << 20;
const MERGE_OVERHEAD: usize = 256;

#[derive(Message)]
struct Model {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
    #[prost(message, optional, tag = "2")]
    trainer: Option<Trainer>,
    #[prost(message, optional, tag = "3")]
    normalizer: Option<Normalizer>,
}

#[derive(Message)]
pub(crate) struct Piece {
    #[prost(string, tag = "1")]
    pub(crate) text: String,
    #[prost(float, tag = "2")]
    pub(crate) score: f32,
    #[prost(enumeration = "Kind", optional, tag = "3")]
    pub(crate) kind: Option<i32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub(crate) enum Kind {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub(crate) enum Algorithm {
    Unigram = 1,
    Bpe = 2,
    Word = 3,
    Character = 4,
}

#[derive(Clone, Message)]
pub(crate) struct Trainer {
    #[prost(enumeration = "Algorithm", optional, tag = "3")]
    pub(crate) algorithm: Option<i32>,
    #[prost(bool, tag = "24")]
    treat_whitespace_as_suffix: bool,
    #[prost(bool, tag = "35")]
    pub(crate) byte_fallback: bool,
    #[prost(int32, optional, tag = "41", default = "1")]
    bos_id: Option<i32>,
    #[prost(int32, optional, tag = "42", default = "2")]
    eos_id: Option<i32>,
}

#[derive(Clone, Message)]
pub(crate) struct Normalizer {
    #[prost(bytes = "vec", tag = "2")]
    pub(crate) charsmap: Vec<u8>,
    #[prost(bool, optional, tag = "3", default = "true")]
    pub(crate) add_dummy_prefix: Option<bool>,
    #[prost(bool, optional, tag = "4", default = "true")]
    pub(crate) remove_extra_whitespaces: Option<bool>,
    #[prost(bool, optional, tag = "5", default = "true")]
    pub(crate) escape_whitespaces: Option<bool>,
}

/// A model that has passed its checks.
pub(crate) struct SentencePiece {
    pub(crate) pieces: Vec<Piece>,
    pub(crate) trainer: Trainer,
    pub(crate) normalizer: Normalizer,
    /// The index of the piece for unknown text.
    pub(crate) unknown: usize,
    path: std::path::PathBuf,
}

impl SentencePiece {
    pub(crate) fn read(path: &Path) -> Result<Self, LoadError> {
        let model = Model::decode(&read_bytes(path, LARGEST_FILE)?[..]);
        let model = model.map_err(|error| damaged(path, format_args!("it is no SentencePiece model ({error})")))?;
        // These two follow the pieces, so a file that is cut short between two pieces lacks them.
        let Model { pieces, trainer: Some(trainer), normalizer: Some(normalizer) } = model else {
            return Err(damaged(path, "it is cut short, or is no SentencePiece model"));
        };
        let mut seen = HashSet::new();
        let is_sound = |piece: &Piece| (1..=LONGEST_PIECE).contains(&piece.text.len()) && piece.score.is_finite();
        if let Some(id) = pieces.iter().position(|piece| !is_sound(piece) || !seen.insert(&piece.text)) {
            return Err(damaged(path, format_args!("its piece {id} is empty, too long, repeated or without a score")));
        }
        if !matches!(trainer.algorithm(), Algorithm::Unigram | Algorithm::Bpe) || trainer.treat_whitespace_as_suffix {
            return Err(damaged(path, "only unigram and BPE models whose spaces begin a piece can be converted"));
        }
        let unknown = pieces.iter().position(|piece| piece.kind() == Kind::Unknown);
        let unknown = unknown.ok_or_else(|| damaged(path, "it has no piece for unknown text"))?;
        Ok(Self { pieces, trainer, normalizer, unknown, path: path.to_owned() })
    }

    pub(crate) fn scored(&self) -> impl Iterator<Item = (String, f32)> {
        self.pieces.iter().map(|piece| (piece.text.clone(), piece.score))
    }

    /// SentencePiece's own BPE joins the normal piece with the highest score first.
    pub(crate) fn merges_by_score(&self) -> Result<Value, LoadError> {
        let mut ranked: Vec<&Piece> = self.pieces.iter().filter(|piece| piece.kind() == Kind::Normal).collect();
        ranked.sort_by(|a, b| b.score.total_cmp(&a.score));
        self.merges(ranked)
    }

    /// Transformers' Llama, Gemma and NLLB classes join the piece with the lowest id first.
    pub(crate) fn merges_by_id(&self) -> Result<Value, LoadError> {
        self.merges(self.pieces.iter().collect())
    }

    /// Lists the BPE merges: every way to make one of `ranked` from two others.
    fn merges(&self, ranked: Vec<&Piece>) -> Result<Value, LoadError> {
        let known: HashSet<&str> = ranked.iter().map(|piece| piece.text.as_str()).collect();
        let cuts = ranked.iter().flat_map(|it| it.text.char_indices().skip(1).map(|(at, _)| it.text.split_at(at)));
        let mut size = 0;
        let merge = |(left, right): (&str, &str)| {
            size += left.len() + right.len() + MERGE_OVERHEAD;
            (size <= LARGEST_MERGES).then(|| json!([left, right]))
        };
        let merges = cuts.filter(|(left, right)| known.contains(left) && known.contains(right)).map(merge);
        merges.collect::<Option<Value>>().ok_or_else(|| damaged(&self.path, "its pieces make too many merges"))
    }
}

/// The special tokens that the file itself names, by their names without `_token`.
pub(crate) fn special_pieces(path: &Path) -> Result<Vec<(&'static str, String)>, LoadError> {
    let SentencePiece { pieces, trainer, unknown, .. } = SentencePiece::read(path)?;
    let index = |id: i32| usize::try_from(id).ok();
    let places = [("bos", index(trainer.bos_id())), ("eos", index(trainer.eos_id())), ("unk", Some(unknown))];
    Ok(places.into_iter().filter_map(|(name, place)| Some((name, pieces.get(place?)?.text.clone()))).collect())
}

/// Builds a vocabulary in which each text's id is its index.
pub(crate) fn numbered(texts: impl IntoIterator<Item = String>) -> Map<String, Value> {
    texts.into_iter().zip(0_u32..).map(|(text, id)| (text, id.into())).collect()
}
