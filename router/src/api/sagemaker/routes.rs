//! `/invocations`.

use std::sync::Arc;

use axum::Extension;
use axum::http::HeaderMap;
use axum::response::Response;
use futures::{StreamExt, stream};
use serde_json::Value;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::header::JobHeader;
use super::invocation::Invocation;
use super::media::{Format, Sent};
use super::records::{self, Contents, Record};
use super::reply::Reply;
use super::request::Request;
use super::table::Table;
use super::window::{SharedSlots, SlotsByModel};
use super::writer::{self, Layout};
use super::{Parameters, SageMaker};
use crate::api::routing::{Models, Purpose};
use crate::api::tgi::StreamEvent;
use crate::budget::costs::parsing;
use crate::error::Error;
use crate::http::Bytes;
use crate::registry::Registry;

/// A multi-model endpoint passes on the name that its caller gave.
const TARGET_MODEL: &str = "x-amzn-sagemaker-target-model";

pub(crate) fn guarded_routes() -> OpenApiRouter<Registry> {
    OpenApiRouter::default()
        .routes(routes!(invocations))
        .layer(Extension((SlotsByModel::default(), JobHeader::default())))
}

/// Answer one record, or many.
///
/// A record is a text, or an object with `inputs` (or the field that --input-key names), `messages` or `prompt`. Of
/// many, each gets its answer or its error, in order.
#[utoipa::path(
    post,
    path = "/invocations",
    tag = "SageMaker",
    params(("X-Amzn-SageMaker-Custom-Attributes" = Option<String>, Header,
        description = "Parameters for every record, as in `truncation=true,max_new_tokens=20`")),
    request_body(content(
        (Value = "application/json", example = json!({"inputs": "Hello", "parameters": {"max_new_tokens": 20}})),
        (String = "application/jsonlines"),
        (String = "text/csv"),
        (String = "text/plain"),
    )),
    responses(
        (status = 200, description = "The answers as `Accept` asks for them, or with `stream` an event for each token",
            content(
                (Value = "application/json"),
                (String = "application/jsonlines"),
                (String = "text/csv"),
                (StreamEvent = "text/event-stream"),
            ),
        ),
        (status = 406, description = "`Accept` has none of these types", body = crate::api::tgi::ErrorBody),
    ),
)]
async fn invocations(
    models: Models,
    Extension(sagemaker): Extension<Arc<SageMaker>>,
    Extension((slots, of_job)): Extension<(SlotsByModel, JobHeader)>,
    headers: HeaderMap,
    body: Bytes,
) -> Result<Response, Error> {
    let (sent, in_job) = (Sent::read(&headers)?, sagemaker.job.is_running);
    let format = Format::accepted(&headers, &sent)?;
    let target = headers.get(TARGET_MODEL).map(|name| String::from_utf8_lossy(name.as_bytes()));
    let (mut usual, own) = (models.route(target.as_deref(), Purpose::Any).await, Parameters::of_call(&headers)?);
    // The records of a key that has only adapters name them.
    if target.is_none() && models.all().next().is_none() {
        for base in models.registry().models() {
            if let Some(service) = models.route_to_adapters(base).await? {
                usual = Ok(service);
                break;
            }
        }
    }
    // The first model may have failed, and a single record may name another.
    let service = match models.all().find(|model| usual.is_err() && target.is_none() && model.service().is_ok()) {
        Some(other) => models.route(Some(other.name()), Purpose::Any).await?,
        None => usual.clone()?,
    };
    // An endpoint's calls have nothing to do with each other.
    let of_job = in_job.then_some(of_job);
    let (account, length) = (service.account(), body.bytes.len());
    account.step_aside(parsing(length)).await;
    let contents = Contents::read(body, &sent, &service, of_job.as_ref());
    let mut invocation = Invocation::new(service, sagemaker, &own);
    invocation.routing = target.is_none().then_some((models, own));
    let rerouted = if let Contents::One(Ok(record)) = &contents { invocation.rerouted(record).await? } else { None };
    invocation = rerouted.map_or_else(|| usual.map(|_| invocation), Ok)?;
    let share = slots.of(&invocation.service);

    // Only an endpoint's single request is refused when the server is full. Its caller can ask again; a job's cannot.
    if in_job || !matches!(contents, Contents::One(_)) {
        invocation = invocation.queued(share.window());
    }
    let layout = |usual: Layout, has_header: bool| match format {
        Format::Json => usual,
        Format::Lines => Layout::Lines,
        Format::Csv => Layout::Table(Table::of(&invocation, None, has_header)),
    };
    let (layout, records): (_, records::Records) = match contents {
        // A job that sends a line at a time also sends the blank ones.
        Contents::Blank if in_job => (Layout::Lines, Box::new(std::iter::empty())),
        Contents::Blank => return Err(Error::malformed("the request's body is empty")),
        Contents::One(record) => return alone(invocation, record, format, share).await,
        Contents::List(list) => (layout(Layout::List, false), Box::new(list.into_iter().map(Record::unnumbered))),
        Contents::Lines(records) => (layout(Layout::Lines, false), records),
        // A job's replies are joined into one file, which lists of their own would break.
        Contents::Texts { records, has_header } => {
            (layout(if in_job { Layout::Lines } else { Layout::List }, has_header), records)
        }
    };
    writer::respond(layout, Arc::new(invocation).records(records)).await
}

/// Answers a body that is one record. Only that may stream, and outside a job its error is the call's.
async fn alone(
    invocation: Invocation,
    record: Result<Value, Error>,
    format: Format,
    share: SharedSlots,
) -> Result<Response, Error> {
    let request = record.and_then(|record| invocation.request(record));
    let own = if let Ok(Request::Inputs { parameters, .. }) = &request { parameters.as_ref() } else { None };
    let table = (format == Format::Csv).then(|| Layout::Table(Table::of(&invocation, own, false)));
    let has_own_response = |it: &Request| it.streams() || matches!(it, Request::OpenAi { .. }) && table.is_none();
    let is_queued = invocation.is_queued();
    let reply = match request {
        Ok(Request::Inputs { inputs: Value::Array(list), parameters, streams: false }) => {
            let replies = Arc::new(invocation.queued(share.window())).items(list, parameters);
            return writer::respond(table.unwrap_or(Layout::List), replies).await;
        }
        Ok(request) if !is_queued && has_own_response(&request) => return invocation.respond(request).await,
        Ok(request) => Arc::new(invocation).whole(request).await,
        Err(error) => Err(error),
    };
    let reply = if is_queued { Reply::or_failure(reply, None) } else { reply };
    let usual = if format == Format::Lines { Layout::Lines } else { Layout::Alone };
    writer::respond(table.unwrap_or(usual), stream::iter([reply]).boxed()).await
}
