//! What a request's `src_lang` and `tgt_lang` come to, with the model's defaults for those that it leaves out.

use penstock_protocol::Token;
use penstock_tokenizer::{Frame, Languages, Target};

use super::{Validator, within};
use crate::error::Error;
use crate::service::params::SamplingParams;

/// The tokens that say what is read and what is to be written.
pub(super) struct Direction {
    pub(super) frame: Frame,
    pub(super) start_token: Option<Token>,
    /// What must follow the start token, if the request or its language says so.
    pub(super) first_token: Option<Token>,
}

impl Validator {
    /// `text` is the input if it is to be framed. Token ids and a rendered chat go to the model as they are.
    pub(super) fn direction(&self, asked: &SamplingParams, text: Option<&str>) -> Result<Direction, Error> {
        let (defaults, start_token) = (&self.defaults.params, self.defaults.start_token);
        let frame = text.map(|_| self.tokenizer.frame.clone()).unwrap_or_default();
        let mut direction = Direction { frame, start_token, first_token: asked.forced_bos_token_id };
        let Some(languages) = self.tokenizer.languages.as_ref().filter(|_| start_token.is_some()) else {
            let reason = "is not taken by this model, which has no language codes; leave it out";
            refuse("src_lang", &asked.src_lang, reason)?;
            return refuse("tgt_lang", &asked.tgt_lang, reason).map(|()| direction);
        };
        let unframed = "cannot be added to token ids or to a chat template's prompt; put the language in the input";
        let source = asked.src_lang.as_ref().or(defaults.src_lang.as_ref()).or(languages.default_source.as_ref());
        match (source.map(|code| languages.source_frame(code)).transpose()?, text) {
            (Some(frame), Some(_)) => direction.frame = frame,
            _ => refuse("src_lang", &asked.src_lang, unframed)?,
        }

        let place = self.place_of_target(languages);
        let has_default = match place {
            Target::FirstOutput => defaults.forced_bos_token_id.is_some(),
            Target::DecoderStart => start_token.is_some_and(|token| languages.includes(token)),
            Target::BeforeSource => false,
        };
        let default = defaults.tgt_lang.as_ref().or(languages.default_target.as_ref().filter(|_| !has_default));
        let Some(code) = asked.tgt_lang.as_ref().or(default) else { return Ok(direction) };
        let target = languages.token("tgt_lang", code)?;
        match (place, text) {
            (Target::BeforeSource, None) => refuse("tgt_lang", &asked.tgt_lang, unframed)?,
            (Target::BeforeSource, Some(text)) if text.starts_with(">>") && text.contains("<<") => {
                refuse("tgt_lang", &asked.tgt_lang, "cannot be given for an input that begins with a `>>code<<`")?;
            }
            (Target::BeforeSource, Some(_)) => direction.frame.before.push(target),
            (Target::FirstOutput, _) if asked.forced_bos_token_id.is_some_and(|token| token != target) => {
                refuse("tgt_lang", &asked.tgt_lang, "and `forced_bos_token_id` name different tokens; give one")?;
            }
            (Target::FirstOutput, _) => direction.first_token = Some(target),
            (Target::DecoderStart, _) => direction.start_token = Some(target),
        }
        if place != Target::BeforeSource {
            within("tgt_lang", &[target], self.model.output_vocabulary)?;
        }
        Ok(direction)
    }

    /// An mBART that was fine-tuned in mBART-50's way shows it by forcing a language.
    fn place_of_target(&self, languages: &Languages) -> Target {
        let forces_language = self.defaults.params.forced_bos_token_id.is_some_and(|token| languages.includes(token));
        if languages.target == Target::DecoderStart && forces_language { Target::FirstOutput } else { languages.target }
    }
}

fn refuse(field: &str, code: &Option<String>, reason: &str) -> Result<(), Error> {
    code.as_ref().map_or(Ok(()), |_| Err(Error::invalid(field, reason)))
}
