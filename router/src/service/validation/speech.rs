//! The scheduler's request for one pass of a speech model's decoder.

use std::sync::Arc;

use penstock_protocol::{Audio, Token};
use penstock_scheduler::Request;

use super::Validator;
use crate::error::{Error, require};
use crate::service::request::Settings;

impl Validator {
    /// Decodes from `prompt` as the `settings` and the model's defaults say, for at most as long as there is room.
    pub(crate) fn speech_request(
        &self,
        audio: Arc<Audio>,
        prompt: Vec<Token>,
        settings: &Settings,
    ) -> Result<Request, Error> {
        require(settings.rules.length_field, settings.max_new_tokens, 1.., "at least 1")?;
        let (plan, end_tokens) = (self.plan(settings)?, self.defaults.end_tokens.clone());
        let cached = self.batch.longest_output(audio.positions(), prompt.len(), plan.search.beams());
        let longest = self.limits.total_tokens.saturating_sub(prompt.len());
        // A shorter output than the model may need would lose words.
        let wanted = settings.max_new_tokens.or(self.defaults.length(0, true)).unwrap_or(longest).min(longest);
        if !(1..=cached).contains(&wanted) {
            let reason = format!(
                "the server has no room for a window of audio with {} tokens of prompt and {} beams; ask for fewer, or \
                 raise --max-total-tokens or --max-batch-total-tokens",
                prompt.len(),
                plan.search.beams()
            );
            return Err(Error::TooLong { field: "prompt", reason, overflow: None });
        }
        Ok(Request {
            search: plan.search,
            sampling: Arc::new(self.decoding(plan, settings, &end_tokens, prompt.len(), wanted)?),
            source: Vec::new(),
            audio: Some(audio),
            prompt,
            images: Vec::new(),
            max_new_tokens: wanted,
            end_tokens,
            score_prompt: false,
            adapter: None,
            cache_salt: settings.params.cache_salt.clone(),
        })
    }
}
