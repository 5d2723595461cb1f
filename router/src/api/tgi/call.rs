//! One of TGI's requests, from its body to its reply.

use axum::http::HeaderMap;
use axum::response::Response;
use futures::future::try_join_all;

use super::held::HeldDeltas;
use super::parameters::GenerateBody;
use super::reply::{Details, ErrorBody, Generated, StreamDetails, StreamEvent};
use crate::error::Error;
use crate::finish_reason::FinishReason;
use crate::http::{Body, Timing, event, generation_stream};
use crate::service::{Delta, Input, Output, Service};

pub(crate) struct Call<'a> {
    service: &'a Service,
    pub(super) body: GenerateBody,
    /// The memory of the JSON that it was read from.
    memory: usize,
    timing: Timing,
    echoes_by_default: bool,
}

impl<'a> Call<'a> {
    pub(crate) fn read(service: &'a Service, body: Body) -> Result<Self, Error> {
        let (memory, body) = (body.memory(), GenerateBody::read(body, service)?);
        let timing = Timing::start(service, body.inputs.chars().count());
        Ok(Self { service, body, memory, timing, echoes_by_default: false })
    }

    /// Makes a decoder echo its prompt unless it is told not to, as transformers' pipeline does.
    pub(crate) fn like_pipeline(self) -> Self {
        let tag = self.service.identity.pipeline_tag.as_ref();
        Self { echoes_by_default: tag.is_none_or(|tag| tag == "text-generation"), ..self }
    }

    fn input(&self) -> Input {
        self.service.with_markdown_images(&self.body.inputs, "inputs")
    }

    /// What `generated_text` starts with, and whether `details` are wanted.
    fn extras(&self) -> (String, bool) {
        let options = self.body.parameters.as_ref();
        let echoes = options.and_then(|it| it.return_full_text).unwrap_or(self.echoes_by_default);
        let echo = if echoes && !self.service.has_encoder() { self.body.inputs.clone() } else { String::new() };
        (echo, options.is_some_and(|it| it.details == Some(true) || it.decoder_input_details == Some(true)))
    }

    /// Validates it, and generates nothing.
    pub(crate) fn check(self) -> Result<(), Error> {
        let (settings, _) = self.body.settings(self.service, false)?;
        self.service.validator.validate(self.input(), &settings).map(drop)
    }

    pub(crate) async fn whole(self) -> Result<(HeaderMap, Generated), Error> {
        let ((echo, details), (settings, count)) = (self.extras(), self.body.settings(self.service, false)?);
        let _copies = self.service.account().hold(count.saturating_sub(1) * self.memory)?;
        // No sequence of a `best_of` waits for another to start, or two calls could each hold what the other needs.
        let run = |settings| async {
            let mut generation = self.service.generate_one(self.input(), settings).await?;
            generation.repeat(&echo, 1)?;
            let (Output(deltas), mut held) = (generation.output().await?, HeldDeltas::default());
            Ok::<_, Error>((generation, Output(deltas.into_iter().flat_map(|delta| held.settle(delta)).collect())))
        };
        let mut ranked = try_join_all(std::iter::repeat_n(settings, count).map(run)).await?;
        ranked.sort_by(|(_, a), (_, b)| b.mean_logprob().total_cmp(&a.mean_logprob()));
        let mut all = ranked.iter().map(|(generation, output)| {
            (echo.clone() + &output.text(), details.then(|| Details::new(generation, output)))
        });
        let (generated_text, best) = all.next().ok_or(Error::Incomplete)?;
        let details = best.map(|best| best.with_losers(all.filter_map(|(text, details)| Some((text, details?)))));
        // The headers count the prompt once, and every output.
        let output_tokens = ranked.iter().map(|(generation, _)| generation.output_tokens).sum();
        let (mut counted, best) = ranked.swap_remove(0);
        counted.output_tokens = output_tokens;
        let is_cut = matches!(best.finish_reason(), Some(FinishReason::Length));
        Ok((self.timing.headers(&[counted]), Generated { generated_text, details, is_cut }))
    }

    pub(crate) async fn stream(self) -> Result<Response, Error> {
        let ((mut text, details), (settings, _)) = (self.extras(), self.body.settings(self.service, true)?);
        let mut generation = self.service.generate_one(self.input(), settings).await?;
        generation.count_text();
        let (mut held, mut sent) = (HeldDeltas::default(), 0);
        Ok(generation_stream(&self.timing, generation, move |generation, next| {
            let encode = |delta: Delta| {
                text += &delta.text;
                sent += 1;
                let mut reply = StreamEvent::new(sent, generation, &delta);
                reply.generated_text = delta.finish_reason.map(|_| std::mem::take(&mut text));
                reply.details = delta.finish_reason.filter(|_| details).map(|it| StreamDetails::new(generation, it));
                event(&reply)
            };
            match next {
                Ok(delta) => held.settle(delta).into_iter().map(encode).collect(),
                Err(error) => vec![event(&ErrorBody::of(&error))],
            }
        }))
    }
}
