//! Whether a request's grammar can be kept beside its other settings.

use penstock_scheduler::GrammarMatcher;

use super::input::Context;
use super::{Validated, Validator};
use crate::error::Error;
use crate::grammar::Compiler;
use crate::service::request::Settings;

impl Validator {
    /// It compiles, so it belongs on a thread that may block.
    pub(crate) fn matcher(
        &self,
        grammars: Option<&Compiler>,
        Settings { params, .. }: &Settings,
        Validated { request, context, constraint, .. }: &Validated,
    ) -> Result<Option<Box<dyn GrammarMatcher>>, Error> {
        let Some(constraint) = constraint else { return Ok(None) };
        let turned_off =
            || Error::invalid(constraint.field, "is refused, since the server has --disable-grammar-support");
        let grammars = grammars.ok_or_else(turned_off)?;
        let first = request.sampling.forced.iter().find(|(index, _)| *index == 0).map(|&(_, token)| token);
        let has_text = |token| !self.tokenizer.is_special(token) && !request.end_tokens.contains(&token);
        let conflicts = [
            ("ignore_eos", params.ignore_eos == Some(true)),
            ("min_new_tokens", params.min_new_tokens.is_some_and(|count| count > 0)),
            (
                "eos_token_id",
                params.eos_token_id.is_some()
                    && !self.defaults.end_tokens.iter().all(|it| request.end_tokens.contains(it)),
            ),
            ("min_tokens", params.min_tokens.is_some_and(|count| count > 0)),
            ("min_length", params.min_length.is_some_and(|count| count > 1)),
            ("forced_bos_token_id", first.is_some_and(has_text)),
        ];
        if let Some((field, _)) = conflicts.iter().find(|(_, given)| *given) {
            let reason =
                format!("cannot be combined with `{}`, which decides how the output begins and ends", constraint.field);
            return Err(Error::invalid(*field, reason));
        }
        Ok(Some(Box::new(grammars.matcher(constraint, *context == Context::Nothing, first.iter().count())?)))
    }
}
