//! One of TGI's requests, from its body to its reply.

use axum::http::HeaderMap;
use axum::response::Response;
use axum::response::sse::Event;
use futures::future::try_join_all;
use futures::{StreamExt, stream};

use super::GenerateBody;
use super::held::HeldDeltas;
use super::reply::{Details, ErrorBody, Generated, StreamDetails, StreamEvent};
use crate::error::Error;
use crate::finish_reason::FinishReason;
use crate::http::{Timing, event, event_stream};
use crate::service::{Delta, Generation, Output, Service};

pub(crate) struct Call<'a> {
    service: &'a Service,
    body: GenerateBody,
    timing: Timing,
    echoes_by_default: bool,
    waits_for_room: bool,
}

impl<'a> Call<'a> {
    pub(crate) fn new(service: &'a Service, body: GenerateBody) -> Self {
        let timing = Timing::start(service, body.inputs.chars().count());
        Self { service, body, timing, echoes_by_default: false, waits_for_room: false }
    }

    /// Makes a decoder echo its prompt unless it is told not to, as transformers' pipeline does.
    pub(crate) fn like_pipeline(self) -> Self {
        let tag = self.service.identity.pipeline_tag.as_ref();
        Self { echoes_by_default: tag.is_none_or(|tag| tag == "text-generation"), ..self }
    }

    pub(crate) fn waiting(self, waits_for_room: bool) -> Self {
        Self { waits_for_room, ..self }
    }

    /// What `generated_text` starts with, and whether `details` are wanted.
    fn extras(&self) -> (String, bool) {
        let options = self.body.options();
        let echoes = options.return_full_text.unwrap_or(self.echoes_by_default) && !self.service.has_encoder();
        let echo = if echoes { self.body.inputs.clone() } else { String::new() };
        (echo, options.details == Some(true) || options.decoder_input_details == Some(true))
    }

    pub(crate) async fn whole(self) -> Result<(HeaderMap, Generated), Error> {
        let ((echo, details), service) = (self.extras(), self.service);
        // No sequence of a `best_of` waits for another to start, or two calls could each hold what the other needs.
        let run = async |request| {
            let mut generation = service.generate_one(request).await?;
            let (Output(deltas), mut held) =
                (generation.outputs().await?.pop().ok_or(Error::Incomplete)?, HeldDeltas::default());
            Ok::<_, Error>((generation, Output(deltas.into_iter().flat_map(|delta| held.settle(delta)).collect())))
        };
        let requests = self.body.into_requests(service, false, self.waits_for_room)?;
        let mut ranked = try_join_all(requests.into_iter().map(run)).await?;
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
        let (echo, details) = self.extras();
        let request = self.body.into_requests(self.service, true, self.waits_for_room)?.pop();
        let generation = self.service.generate_one(request.ok_or(Error::Incomplete)?).await?;
        let stream = Stream { generation, held: HeldDeltas::default(), text: echo, sent: 0, details };
        let events = stream::unfold(stream, |mut stream| async { Some((stream::iter(stream.next().await?), stream)) });
        Ok(event_stream(&self.timing, events.flatten()))
    }
}

struct Stream {
    generation: Generation,
    held: HeldDeltas,
    /// The echo, and the output so far.
    text: String,
    sent: usize,
    details: bool,
}

impl Stream {
    async fn next(&mut self) -> Option<Vec<Event>> {
        Some(match self.generation.next().await.transpose()? {
            Ok(delta) => self.held.settle(delta).iter().map(|delta| self.event(delta)).collect(),
            Err(error) => vec![event(&ErrorBody::of(&error))],
        })
    }

    fn event(&mut self, delta: &Delta) -> Event {
        self.text += &delta.text;
        self.sent += 1;
        let mut reply = StreamEvent::new(self.sent, delta);
        reply.generated_text = delta.finish_reason.map(|_| std::mem::take(&mut self.text));
        reply.details = delta.finish_reason.filter(|_| self.details).map(|it| StreamDetails::new(&self.generation, it));
        event(&reply)
    }
}
