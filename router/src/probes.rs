//! Entry points for the fuzz targets. These parts read a model's output, and are otherwise reached only through a
//! shard.

use penstock_protocol::Token;
use penstock_tokenizer::{Detokenizer, Stops, Tokenizer};

pub use crate::chat::read_reply;

/// The text that a stream gives for `output`, and the stop string that ended it.
pub fn decode_in_turn(
    tokenizer: &Tokenizer,
    prompt: &[Token],
    output: &[Token],
    stops: &[String],
    keep_stop: bool,
) -> (String, Option<String>) {
    let mut detokenizer = Detokenizer::after(tokenizer, prompt, true).expect("the prompt decodes");
    let (mut stops, mut given) = (Stops::new(stops.to_vec(), keep_stop), String::new());
    for token in output.iter().map(Some).chain([None]) {
        let gained = match token {
            Some(&token) => detokenizer.push(tokenizer, token),
            None => detokenizer.flush(tokenizer),
        };
        let (text, stop) = stops.push(&gained.expect("the output decodes"), true);
        given += &text;
        if stop.is_some() {
            return (given, stop);
        }
    }
    (given + &stops.flush(), None)
}
