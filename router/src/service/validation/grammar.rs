//! What masks a request's tokens: its grammar, if that can be kept beside its other settings, and its thinking budget.

use penstock_scheduler::GrammarMatcher;
use penstock_tokenizer::{Frame, Stops};

use super::input::Context;
use super::{Validated, Validator, untokenizable, within};
use crate::error::{Error, require};
use crate::grammar::{Asker, Compiler, TokenMatcher};
use crate::service::output::OutputProcessor;
use crate::service::request::Settings;
use crate::service::thinking_budget::ThinkingBudget;

impl Validator {
    pub(crate) async fn matcher(
        &self,
        grammars: Option<&Compiler>,
        settings: &Settings,
        validated: &Validated,
        asker: Asker<'_>,
    ) -> Result<Option<Box<dyn GrammarMatcher>>, Error> {
        const FIELD: &str = "thinking_token_budget";
        let (asked, Validated { request, processor, .. }) = (settings.params.thinking_token_budget, validated);
        require(FIELD, asked, -1.., "at least 0, or -1")?;
        let grammar = self.grammar(grammars, settings, validated, asker).await?;
        let Some(budget) = asked.and_then(|asked| usize::try_from(asked).ok()) else { return Ok(grammar) };
        let parser = processor.parser.as_ref().ok_or_else(|| Error::unsupported(FIELD))?;
        let Some(end) = parser.thought_end().filter(|_| budget < request.max_new_tokens) else { return Ok(grammar) };
        let closing = self.tokenizer.encode(&end.as_str().into(), &Frame::default(), None);
        let closing = closing.map_err(|error| untokenizable(FIELD, &error))?;
        within(FIELD, &closing, self.model.output_vocabulary)?;
        if closing.is_empty() {
            return Err(Error::invalid(FIELD, format!("cannot be kept, since the model has no tokens for {end:?}")));
        }
        // A stop string that may be under way would keep text from the parser.
        let reader = OutputProcessor { stops: Stops::new(Vec::new(), false), ..processor.clone() };
        Ok(Some(Box::new(ThinkingBudget::new(budget, closing, reader, self.model.output_vocabulary, grammar))))
    }

    async fn grammar(
        &self,
        grammars: Option<&Compiler>,
        Settings { params, .. }: &Settings,
        Validated { request, context, constraint, .. }: &Validated,
        asker: Asker<'_>,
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
        let compiled = grammars.compile(constraint, *context == Context::Nothing, asker).await?;
        let account = asker.account;
        // Each of a request's prompts gets a copy, so all that it has so far counts.
        account.step_aside(account.held() + compiled.bytes).await;
        Ok(Some(Box::new(TokenMatcher::new(&compiled, first.iter().count(), account)?)))
    }
}
