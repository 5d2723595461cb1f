//! `infer`: tensors in, tensors out.

use std::io::Write;

use axum::http::header::{ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_TYPE};
use axum::http::{HeaderMap, HeaderValue};
use axum::response::{IntoResponse, Response};
use flate2::Compression;
use flate2::write::{GzEncoder, ZlibEncoder};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::repository::Model;
use super::signature::{Signature, TEXT, names};
use super::tensor::{Data, Datatype, Input, InputTensor, Output, check_parameters};
use super::{encoders, generators, prompt};
use crate::error::Error;
use crate::http::{Body, Bytes};
use crate::service::Service;

/// How many of a body's bytes are its JSON. With 0, the body is the text itself.
const JSON_LENGTH: &str = "inference-header-content-length";

#[derive(Deserialize, ToSchema)]
struct InferBody {
    id: Option<String>,
    /// Settings for every text, and `binary_data_output`.
    parameters: Option<Map<String, Value>>,
    inputs: Vec<InputTensor>,
    outputs: Option<Vec<WantedTensor>>,
}

#[derive(Deserialize, ToSchema)]
struct WantedTensor {
    name: String,
    /// With `binary_data`, its data comes as bytes after the JSON.
    parameters: Option<Map<String, Value>>,
}

#[derive(Serialize, ToSchema)]
struct Inferred {
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    model_name: String,
    model_version: String,
    outputs: Vec<OutputTensor>,
}

#[derive(Serialize, ToSchema)]
struct OutputTensor {
    name: &'static str,
    shape: Vec<usize>,
    datatype: Datatype,
    #[serde(skip_serializing_if = "Option::is_none")]
    parameters: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    data: Option<Data>,
}

/// Generate, classify or embed, for each text of a tensor.
#[utoipa::path(
    post,
    path = "/v2/models/{name}/infer",
    tag = "KServe",
    params(
        ("name" = String, Path),
        ("Inference-Header-Content-Length" = Option<usize>, Header,
            description = "The bytes of the JSON, if binary tensors follow it. With 0, the body is one text"),
    ),
    request_body = InferBody,
    responses(
        (status = 200, description = "The outputs; with binary ones, laid out as a request is", content(
            (Inferred = "application/json"),
            ("application/octet-stream"),
        )),
    ),
)]
pub(super) async fn infer(
    service: &Service,
    model: Model,
    headers: &HeaderMap,
    body: Bytes,
) -> Result<Response, Error> {
    let (InferBody { id, parameters, inputs, outputs: wanted }, binary) = split(headers, &body)?;
    let (signature, parameters) = (Signature::of(service.task()), parameters.unwrap_or_default());
    let (inputs, wanted) = (read(inputs, binary, service, body.limits.items)?, wanted.unwrap_or_default());
    drop(body);
    for WantedTensor { name, parameters } in &wanted {
        if !signature.outputs.iter().any(|port| port.name == name) {
            let reason = format!("has `{name:.80}`, and this model gives {}", names(&signature.outputs));
            return Err(Error::invalid("outputs", reason));
        }
        check_parameters(name, parameters.as_ref())?;
    }
    let is_binary = parameters.get("binary_data_output").is_some_and(|on| on == true);
    let as_bytes = |it: WantedTensor| (it.name, it.parameters.and_then(|it| it.get("binary_data")?.as_bool()));
    let wanted: Vec<_> = wanted.into_iter().map(as_bytes).collect();
    let wanted_names: Vec<_> = wanted.iter().map(|(name, _)| name.as_str()).collect();
    let mut outputs = match service.task().generates() {
        true => generators::outputs(service, inputs, parameters, &wanted_names).await?,
        false => encoders::outputs(service, inputs, parameters).await?,
    };

    let place = |output: &Output| wanted_names.iter().position(|&name| name == output.name);
    outputs.retain(|output| wanted.is_empty() || place(output).is_some());
    outputs.sort_by_key(place);
    let mut binary = None::<Vec<u8>>;
    let tensor = |output: Output| {
        let own = place(&output).and_then(|place| wanted[place].1);
        let Output { name, shape, data } = output;
        let (datatype, mut parameters) = (data.datatype(), None);
        if own.unwrap_or(is_binary) {
            let binary = binary.get_or_insert_default();
            let start = binary.len();
            data.write(binary);
            parameters = Some(json!({"binary_data_size": binary.len() - start}));
        }
        OutputTensor { name, shape, datatype, data: parameters.is_none().then_some(data), parameters }
    };
    let outputs = outputs.into_iter().map(tensor).collect();
    let (reply, coding) =
        (Inferred { id, model_name: model.name, model_version: model.version, outputs }, coding(headers));
    write(&reply, binary, coding).or(Err(Error::Incomplete))
}

/// The JSON, and the bytes after it.
fn split<'a>(headers: &HeaderMap, Bytes { bytes, limits }: &'a Bytes) -> Result<(InferBody, &'a [u8]), Error> {
    let length = headers.get(JSON_LENGTH).map_or(Some(bytes.len()), |it| it.to_str().ok()?.parse().ok());
    let Some((json, binary)) = length.and_then(|length| bytes.split_at_checked(length)) else {
        let reason = format!("`Inference-Header-Content-Length` must be from 0 to the body's {} bytes", bytes.len());
        return Err(Error::malformed(reason));
    };
    if !json.is_empty() || binary.is_empty() {
        return Ok((Body::from_bytes(json, *limits)?.parse()?, binary));
    }
    // Triton takes a raw text bare, and some clients put its length before it all the same.
    let framed =
        binary.split_first_chunk().filter(|(length, text)| u32::from_le_bytes(**length) as usize == text.len());
    let text = str::from_utf8(framed.map_or(binary, |(_, text)| text));
    let text = text.map_err(|_| Error::malformed("a raw body must be a text in UTF-8"))?;
    let input = json!({"name": TEXT, "shape": [1], "datatype": Datatype::Bytes, "data": [text]});
    let fields = [("inputs".into(), json!([input])), ("parameters".into(), json!({"binary_data_output": true}))];
    Ok((Body::from(Map::from_iter(fields)).parse()?, &[]))
}

/// The texts, then the other inputs.
fn read(mut tensors: Vec<InputTensor>, mut binary: &[u8], service: &Service, most: usize) -> Result<Vec<Input>, Error> {
    let ports = Signature::of(service.task()).inputs;
    let is_known = |name: &str| {
        ports.iter().any(|port| port.name == name) || service.task().generates() && prompt::is_unsupported(name)
    };
    // A Python back end names its input as it likes, so the one tensor with an unknown name is the text.
    if !tensors.iter().any(|tensor| tensor.name == TEXT) {
        let mut strangers = tensors.iter_mut().filter(|tensor| !is_known(&tensor.name));
        match (strangers.next(), strangers.next()) {
            (Some(only), None) if only.datatype == Datatype::Bytes => only.name = TEXT.into(),
            _ => {
                return Err(Error::invalid("inputs", format!("must have `{TEXT}`, as BYTES: the server tokenizes it")));
            }
        }
    }
    let mut inputs: Vec<Input> = Vec::new();
    for tensor in tensors {
        let name = &tensor.name;
        if !is_known(name) {
            return Err(Error::invalid("inputs", format!("has `{name:.40}`, and this model takes {}", names(&ports))));
        }
        if inputs.iter().any(|input| input.name == *name) {
            return Err(Error::invalid("inputs", format!("has `{name}` twice")));
        }
        inputs.push(tensor.read(&mut binary, most)?);
    }
    if !binary.is_empty() {
        return Err(Error::malformed(format!("{} bytes after the JSON belong to no tensor", binary.len())));
    }
    inputs.sort_by_key(|input| input.name != TEXT);
    Ok(inputs)
}

/// The compression that the client takes, if any.
fn coding(headers: &HeaderMap) -> Option<&'static str> {
    let given = headers.get(ACCEPT_ENCODING)?.to_str().ok()?;
    ["gzip", "deflate"].into_iter().find(|name| given.split(',').any(|offer| offer.trim() == *name))
}

fn write(reply: &Inferred, binary: Option<Vec<u8>>, coding: Option<&'static str>) -> std::io::Result<Response> {
    let (mut bytes, mut headers) = (serde_json::to_vec(reply)?, HeaderMap::new());
    let kind = if binary.is_some() { "application/octet-stream" } else { "application/json" };
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    if let Some(binary) = binary {
        headers.insert(JSON_LENGTH, bytes.len().into());
        bytes.extend(binary);
    }
    let Some(coding) = coding else { return Ok((headers, bytes).into_response()) };
    headers.insert(CONTENT_ENCODING, HeaderValue::from_static(coding));
    let mut packed = Vec::new();
    // Each encoder finishes its stream when it is dropped.
    match coding {
        "gzip" => GzEncoder::new(&mut packed, Compression::fast()).write_all(&bytes)?,
        _ => ZlibEncoder::new(&mut packed, Compression::fast()).write_all(&bytes)?,
    }
    Ok((headers, packed).into_response())
}
