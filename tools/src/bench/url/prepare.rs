//! The probe and warm-up requests. They find the model, the fields that the server takes and the prompts' length.

use std::time::Instant;

use penstock_protocol::LoadError;
use serde_json::json;

use super::UrlFlags;
use super::address::shown;
use super::failure::{Cause, Failure};
use super::prompts::{Prompts, random_words};
use super::reply::Reply;
use super::server::Server;

/// The lengths in words of two probes, whose token counts give the tokens per word and the template's overhead.
const SHORT: usize = 8;
const LONG: usize = 40;
const MODELS_SHOWN: usize = 8;

pub async fn model(server: &Server) -> Result<String, LoadError> {
    let url = &server.address.models;
    let mut models = server.models().await.map_err(|failure| failure.at(url))?;
    let listed = match models.len() {
        1 => return Ok(models.remove(0)),
        0 => "no model".to_owned(),
        count => {
            let names: Vec<String> = models.iter().take(MODELS_SHOWN).map(|name| server.quote(name)).collect();
            format!("{count} models: {}{}", names.join(", "), if count > MODELS_SHOWN { ", …" } else { "" })
        }
    };
    Err(LoadError::new(format!("{} lists {listed}", shown(url)), "Name the one to measure with --model."))
}

/// Gives `server` the most fields that it takes, and returns the reply to `prompt`.
async fn negotiate(server: &mut Server, model: &str, flags: &UrlFlags, prompt: &str) -> Result<Reply, Failure> {
    let mut attempt = async |ignore_eos: bool, usage: bool| {
        let own = [
            ("model", json!(model)),
            ("stream", json!(true)),
            ("temperature", json!(0)),
            ("ignore_eos", json!(ignore_eos.then_some(true))),
            ("stream_options", json!(usage.then(|| json!({"include_usage": true})))),
        ];
        let own = own.into_iter().map(|(name, value)| (name.to_owned(), value));
        server.fields = own.chain(flags.extra_body.clone().unwrap_or_default()).collect();
        server.fields.retain(|_, value| !value.is_null());
        ask(server, prompt, 1).await
    };
    for (ignore_eos, usage) in [(true, true), (false, true), (true, false)] {
        match attempt(ignore_eos, usage).await {
            // The server may have disliked one of the two fields.
            Err(Failure { cause: Cause::Status(400 | 422), .. }) => {}
            result => return result,
        }
    }
    attempt(false, false).await
}

async fn ask(server: &Server, prompt: &str, tokens: usize) -> Result<Reply, Failure> {
    server.stream(server.request(prompt, tokens), Instant::now()).await
}

/// How many words make a prompt of `tokens`, if `SHORT` and `LONG` words made `counts`.
fn words_for(tokens: usize, counts: Option<(u32, u32)>) -> usize {
    // No word takes less than a token, so a count that says otherwise is made up.
    let Some((short, long)) = counts.filter(|&(short, long)| long.saturating_sub(short) as usize >= LONG - SHORT)
    else {
        return tokens;
    };
    let words_a_token = (LONG - SHORT) as f64 / f64::from(long - short);
    (SHORT as f64 + (tokens as f64 - f64::from(short)) * words_a_token).round().max(1.0) as usize
}

/// Readies and warms up the server, and returns the prompts to measure it with: those `listed`, or random ones.
pub async fn prepare(
    server: &mut Server,
    model: &str,
    flags: &UrlFlags,
    listed: Option<Prompts>,
) -> Result<Prompts, Failure> {
    // Both begin alike, since a word without a space before it may take more tokens.
    let opening = random_words(SHORT);
    let long = format!("{opening} {}", random_words(LONG - SHORT));
    let short = negotiate(server, model, flags, &opening).await?.usage.prompt;
    let words = match short {
        // A file's prompts are kept out of the cache until they are measured.
        _ if listed.is_some() => LONG,
        Some(_) => words_for(flags.prompt_tokens, short.zip(ask(server, &long, 1).await?.usage.prompt)),
        None => flags.prompt_tokens,
    };
    for _ in 0..flags.warmup {
        ask(server, &random_words(words), flags.output_tokens).await?;
    }
    Ok(listed.unwrap_or(Prompts::Random { words }))
}

#[cfg(test)]
mod tests {
    use super::words_for;

    #[test]
    fn a_prompt_leaves_room_for_the_template_and_for_words_of_several_tokens() {
        assert_eq!(words_for(128, Some((38, 70))), 98);
        assert_eq!(words_for(128, Some((18, 82))), 63);
        assert_eq!(words_for(5, Some((38, 70))), 1);
        assert_eq!([Some((7, 7)), Some((9, 3)), None].map(|counts| words_for(128, counts)), [128; 3]);
    }
}
