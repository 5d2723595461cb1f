//! The prompts of the requests: random words, or the lines of a file.

use std::path::Path;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use penstock_protocol::LoadError;
use serde_json::Value;

/// These words are so common that nearly every tokenizer has one token for each.
static WORDS: LazyLock<Vec<&str>> = LazyLock::new(|| {
    "time year people way day man thing woman life child world school state family student group country problem hand \
     part place case week company system program question work government number night point home water room mother \
     area money story fact month right study book eye job word business issue side kind head house service friend \
     father power hour game line end member law car city community name team minute body information back parent face \
     level office door health person art war history party result change reason research girl air force education \
     good new first last long great little own other old big high small large next early young important public bad \
     same make know take see come think look want give use find tell ask feel try leave call keep begin help show \
     play run move live write sit stand pay learn lead watch"
        .split_whitespace()
        .collect()
});

pub enum Prompts {
    Random { words: usize },
    Listed { prompts: Vec<String>, taken: AtomicUsize },
}

impl Prompts {
    pub fn read(path: &Path) -> Result<Self, LoadError> {
        let remedy = "Give --prompts a UTF-8 file with a prompt on each line. In a .jsonl file, a line is a string or \
                      {\"prompt\": string}.";
        let fault = |why: String| LoadError::new(format!("cannot read prompts from {path:?}: {why}"), remedy);
        let text = penstock_files::read_text(path).map_err(|error| LoadError::new(error.cause, remedy))?;
        let is_json = path.extension().is_some_and(|extension| extension == "jsonl");
        let prompt = |(number, line): (usize, &str)| {
            if !is_json {
                return Ok(line.to_owned());
            }
            let json: Value = serde_json::from_str(line).unwrap_or_default();
            let prompt = json.as_str().or(json["prompt"].as_str()).filter(|prompt| !prompt.is_empty());
            prompt.map(str::to_owned).ok_or_else(|| fault(format!("line {number} holds no prompt")))
        };
        let lines = (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty());
        let prompts: Vec<String> = lines.map(prompt).collect::<Result<_, _>>()?;
        if prompts.is_empty() {
            return Err(fault("it is empty".into()));
        }
        Ok(Self::Listed { prompts, taken: AtomicUsize::new(0) })
    }

    pub fn next(&self) -> String {
        match self {
            Self::Random { words } => random_words(*words),
            Self::Listed { prompts, taken } => prompts[taken.fetch_add(1, Ordering::Relaxed) % prompts.len()].clone(),
        }
    }

    pub fn have_repeated(&self) -> bool {
        matches!(self, Self::Listed { prompts, taken } if taken.load(Ordering::Relaxed) > prompts.len())
    }
}

/// The words are not seeded, or a second run would find the first's prompts in the server's prefix cache.
pub fn random_words(count: usize) -> String {
    (0..count).map(|_| WORDS[rand::random_range(0..WORDS.len())]).collect::<Vec<_>>().join(" ")
}
