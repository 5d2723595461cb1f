//! OpenAI's transcriptions and translations.

mod request;
mod subtitles;

use axum::Json;
use axum::extract::{FromRequest, Request};
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures::channel::mpsc::channel;
use futures::{FutureExt, StreamExt, stream};
use serde::Serialize;
use utoipa::ToSchema;

use self::request::{AudioForm, ResponseFormat};
use super::ErrorBody;
use crate::api::routing::{Models, Purpose};
use crate::error::Error;
use crate::http::{BodyLimits, Room, Timing, Upload, event, event_stream};
use crate::service::{Segment, Timestamps, Transcript, Transcription, Word};

#[derive(Serialize, ToSchema)]
#[schema(as = Transcription)]
struct Reply {
    text: String,
    /// Only `verbose_json` has these.
    #[serde(flatten)]
    details: Option<Details>,
    usage: Usage,
}

#[derive(Serialize, ToSchema)]
#[schema(as = TranscriptionDetails)]
struct Details {
    task: &'static str,
    /// The English name of the text's language.
    language: String,
    duration: f64,
    segments: Vec<Segment>,
    #[serde(skip_serializing_if = "Option::is_none")]
    words: Option<Vec<Word>>,
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[schema(as = TranscriptionUsage)]
enum Usage {
    Duration { seconds: u64 },
    Tokens { input_tokens: usize, output_tokens: usize, total_tokens: usize },
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type")]
enum TranscriptEvent {
    #[serde(rename = "transcript.text.delta")]
    Delta { delta: String },
    #[serde(rename = "transcript.text.done")]
    Done { text: String, usage: Usage },
}

/// Write down what is said in a recording.
#[utoipa::path(post, path = "/v1/audio/transcriptions", tag = "Speech",
    request_body(content = AudioForm, content_type = "multipart/form-data"),
    responses((status = 200, description = "The transcript", content(
        (Reply = "application/json"), (String = "text/plain"), (TranscriptEvent = "text/event-stream"),
    ))),
)]
pub(crate) async fn transcriptions(models: Models, request: Request) -> Result<Response, Error> {
    answer(models, request, false).await
}

/// Write down in English what is said in a recording.
#[utoipa::path(post, path = "/v1/audio/translations", tag = "Speech",
    request_body(content = AudioForm, content_type = "multipart/form-data"),
    responses((status = 200, description = "The translation", content(
        (Reply = "application/json"), (String = "text/plain"), (TranscriptEvent = "text/event-stream"),
    ))),
)]
pub(crate) async fn translations(models: Models, request: Request) -> Result<Response, Error> {
    answer(models, request, true).await
}

async fn answer(models: Models, request: Request, translates: bool) -> Result<Response, Error> {
    // An upload may be large, so a server that has no use for it says so before it takes any.
    models.check_any_suits(Purpose::Transcribe, "transcribe speech")?;
    let most_seconds = request.extensions().get::<BodyLimits>().and_then(|limits| limits.audio_seconds);
    let Upload { fields, file, room } = Upload::from_request(request, &()).await?;
    let form = AudioForm::read(fields)?;
    let service = models.route(form.model.as_deref(), Purpose::Transcribe).await?;
    let (format, streams, timing) = (form.response_format, form.stream, Timing::start(&service, 0));
    let options = form.options(translates, most_seconds)?;
    let has_words = options.timestamps == Timestamps::Words;
    let transcription = service.transcribe(file, options).await?;
    if streams {
        return Ok(streamed(&timing, transcription, room));
    }
    let Transcript { text, language, duration, segments, words, .. } = transcription.run(None).await?;
    let usage = Usage::Duration { seconds: duration.ceil() as u64 };
    Ok(match format {
        ResponseFormat::Json => Json(Reply { text, details: None, usage }).into_response(),
        ResponseFormat::VerboseJson => {
            let (task, language) = if translates { ("translate", "english") } else { ("transcribe", language.name()) };
            let details =
                Details { task, language: language.into(), duration, segments, words: has_words.then_some(words) };
            Json(Reply { text, details: Some(details), usage }).into_response()
        }
        ResponseFormat::Text => (text + "\n").into_response(),
        ResponseFormat::Srt => subtitles::srt(&segments).into_response(),
        ResponseFormat::Vtt => ([(CONTENT_TYPE, "text/vtt; charset=utf-8")], subtitles::vtt(&segments)).into_response(),
    })
}

fn streamed(timing: &Timing, transcription: Transcription, room: Room) -> Response {
    // Each delta is taken before the transcription goes on, so none can come after its end.
    let (sender, deltas) = channel(0);
    let end = transcription.run(Some(sender)).map(move |transcript| {
        drop(room);
        match transcript {
            Ok(Transcript { text, input_tokens, output_tokens, .. }) => {
                let usage = Usage::Tokens { input_tokens, output_tokens, total_tokens: input_tokens + output_tokens };
                event(&TranscriptEvent::Done { text, usage })
            }
            Err(error) => event(&ErrorBody::of(&error)),
        }
    });
    event_stream(
        timing,
        stream::select(deltas.map(|delta| event(&TranscriptEvent::Delta { delta })), end.into_stream()),
    )
}
