//! OpenAI's requests where they come as records: in its batch files, and in SageMaker's bodies.

use serde::Serialize;
use serde_json::Value;

use super::{chat, completions, embeddings, rerank, responses};
use crate::error::Error;
use crate::http::{Answered, Body};
use crate::service::{Pooled, Service};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Endpoint {
    Chat,
    Completions,
    Responses,
    Embeddings,
    Rerank,
}

/// The whole reply to a request that asks for no stream, and how many of its inputs were truncated for pooling.
pub async fn answer(service: &Service, endpoint: Endpoint, body: Body) -> Result<(Value, usize), Error> {
    let service = &service.choosing(body.get("adapter_id").as_str())?;
    match endpoint {
        Endpoint::Chat => whole(chat::answer(service.clone(), body).await?),
        Endpoint::Completions => whole(completions::answer(service.clone(), body).await?),
        Endpoint::Responses => whole(responses::answer(service.clone(), Default::default(), body).await?),
        Endpoint::Embeddings => pooled(embeddings::whole(service, body).await?),
        Endpoint::Rerank => pooled(rerank::whole(service, body).await?),
    }
}

fn whole(answered: Answered<impl Serialize>) -> Result<(Value, usize), Error> {
    match answered {
        Answered::Whole(_, reply) => Ok((as_sent(reply)?, 0)),
        Answered::Stream(_) => Err(Error::invalid("stream", "must be false")),
    }
}

fn pooled((pooled, reply): (Pooled, impl Serialize)) -> Result<(Value, usize), Error> {
    Ok((as_sent(reply)?, pooled.truncated))
}

/// `serde_json::to_value` would widen each float32, and so write it with other digits than the route does.
fn as_sent(reply: impl Serialize) -> Result<Value, Error> {
    serde_json::to_vec(&reply).and_then(|json| serde_json::from_slice(&json)).or(Err(Error::Incomplete))
}
