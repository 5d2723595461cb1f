//! A request's JSON, whatever its content type says: `curl -d` calls it a form.

use axum::extract::{FromRequest, Request};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::bytes::Sizes;
use super::shape::measure;
use super::{BodyLimits, Bytes, TakesImages};
use crate::budget::costs::{json, parsing};
use crate::budget::{Account, Held};
use crate::error::{Error, require};
use crate::service::SamplingParams;
use crate::service::unsupported::{self, Off};

const BODY: &str = "the request's body";
const MOST_SHARED_BYTES: usize = 1 << 16;
/// Measuring a body takes time and no memory. It waits its turn as work of this many bytes for each of its own.
const SCAN_COST: usize = 4;
/// A typed request takes at most this fraction of the nodes of the JSON that it was read from.
const TYPED_SHARE: usize = 4;

/// A JSON object. Several types may each read their own fields from it.
///
/// It may take dozens of times the memory of its text, so drop it before waiting for the model.
pub struct Body(Value, Option<Held>, Option<Sent>);

/// A body's length as its client sent it, and the limits on that.
#[derive(Clone, Copy)]
struct Sent {
    length: usize,
    sizes: Sizes,
}

impl<S: Sync> FromRequest<S> for Body {
    type Rejection = Error;

    async fn from_request(request: Request, _: &S) -> Result<Self, Error> {
        let sizes = Sizes::of(request.extensions());
        let (Bytes { bytes, limits }, held) = Bytes::read(request).await?;
        let checked = |Self(value, held, _)| {
            sizes.check_text(&value, bytes.len())?;
            Ok(Self(value, held, Some(Sent { length: bytes.len(), sizes })))
        };
        let Some((account, mut held)) = Account::current().zip(held) else {
            return Self::from_bytes(&bytes, limits).and_then(checked);
        };
        account.step_aside(SCAN_COST * bytes.len()).await;
        let nodes = measure(&bytes, limits)?;
        account.step_aside(bytes.len() + nodes).await;
        let body = Self::of(parse(&bytes, nodes, BODY)?).and_then(checked)?;
        // In place of the bytes, this stands for the typed request that the handler makes of the body.
        held.resize(bytes.len() + nodes / TYPED_SHARE)?;
        held.keep();
        Ok(body)
    }
}

/// Any JSON value within the limits, and its memory in the current request's account. An error calls it `what`.
pub(crate) fn read_json(bytes: &[u8], limits: BodyLimits, what: &str) -> Result<(Value, Option<Held>), Error> {
    parse(bytes, measure(bytes, limits)?, what)
}

fn parse(bytes: &[u8], nodes: usize, what: &str) -> Result<(Value, Option<Held>), Error> {
    let held = Account::current().map(|account| account.hold(bytes.len() + nodes)).transpose()?;
    match serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)) {
        Ok(value) => Ok((value, held)),
        Err(error) => Err(Error::malformed(format!("{what} is not valid JSON: {error}"))),
    }
}

/// Bounds the `settings` that several texts share, since they are read again for each.
pub(crate) fn check_shared(field: &str, settings: &impl Serialize) -> Result<(), Error> {
    let bytes = serde_json::to_vec(settings).map(|json| json.len()).ok();
    let rule = format_args!("at most {MOST_SHARED_BYTES} bytes for several texts; send them one at a time");
    require(field, bytes, ..=MOST_SHARED_BYTES, rule)
}

impl From<Map<String, Value>> for Body {
    fn from(fields: Map<String, Value>) -> Self {
        Self(fields.into(), None, None)
    }
}

impl Body {
    pub(crate) fn from_bytes(bytes: &[u8], limits: BodyLimits) -> Result<Self, Error> {
        Self::of(read_json(bytes, limits, BODY)?)
    }

    fn of((value, held): (Value, Option<Held>)) -> Result<Self, Error> {
        match value {
            Value::Object(_) => Ok(Self(value, held, None)),
            _ => Err(Error::malformed("the request's body must be a JSON object")),
        }
    }

    /// Checks the limit on text again, now that only these `images` are known to be exempt from it.
    pub(crate) fn check_text_beside(&self, images: TakesImages) -> Result<(), Error> {
        self.2.map_or(Ok(()), |Sent { length, sizes }| sizes.counting(images).check_text(&self.0, length))
    }

    /// Their memory stays in the request's account until it ends.
    pub(crate) fn into_fields(self) -> Map<String, Value> {
        self.1.into_iter().for_each(Held::keep);
        if let Value::Object(fields) = self.0 { fields } else { Map::new() }
    }

    /// Keeps it as text while it waits for `event`.
    pub(crate) async fn after<T>(self, event: impl Future<Output = T>) -> Result<(Self, T), Error> {
        let text = self.0.to_string();
        drop(self.0);
        let outcome = event.await;
        if let Some(account) = Account::current() {
            account.step_aside(parsing(text.len())).await;
        }
        Ok((Self(serde_json::from_str(&text).or(Err(Error::Incomplete))?, self.1, self.2), outcome))
    }

    pub(crate) fn parse<T: DeserializeOwned>(&self) -> Result<T, Error> {
        serde_path_to_error::deserialize(&self.0).map_err(|error| {
            let (path, reason) = (error.path().to_string(), error.inner().to_string());
            if let Some(variant) = reason.strip_prefix("unknown variant ") {
                let variant = variant.replacen("`, expected", "`, which is not supported; expected", 1);
                return Error::invalid(format!("{path:.200}"), format!("has {variant}"));
            }
            match reason.strip_prefix("missing field `").map(|rest| rest.trim_end_matches('`')) {
                Some(field) if path == "." => Error::invalid(field, "is required"),
                Some(field) => Error::invalid(format!("{path}.{field}"), "is required"),
                None => Error::invalid(format!("{path:.200}"), format!("is not valid: {reason}")),
            }
        })
    }

    /// Lets the text under `other` stand in for a `field` that is absent.
    pub(crate) fn or_text_under(mut self, field: &str, other: Option<&str>) -> Result<Self, Error> {
        if let Some(other) = other.filter(|_| self.0[field].is_null()) {
            if !self.0[other].is_string() {
                return Err(Error::invalid(other, format!("must be a string, unless there is `{field}`")));
            }
            self.0[field] = self.0[other].take();
        }
        Ok(self)
    }

    /// Lets one text under `field` stand for a list of it.
    pub(crate) fn with_list_under(mut self, field: &str) -> Self {
        if let Some(text @ Value::String(_)) = self.0.get_mut(field) {
            *text = vec![text.take()].into();
        }
        self
    }

    /// The object under `field`, if there is one.
    pub(crate) fn section(&self, field: &str) -> Result<Option<Body>, Error> {
        match &self.0[field] {
            Value::Null => Ok(None),
            object @ Value::Object(_) => Ok(Some(Body(object.clone(), None, None))),
            _ => Err(Error::invalid(field, "must be an object")),
        }
    }

    /// Serde would also take a list for one of these `fields`, and fill its struct in order.
    pub(crate) fn require_objects(&self, fields: &[&str]) -> Result<(), Error> {
        match fields.iter().find(|&&field| !matches!(self.0[field], Value::Null | Value::Object(_))) {
            Some(field) => Err(Error::invalid(*field, "must be an object")),
            None => Ok(()),
        }
    }

    pub(crate) fn memory(&self) -> usize {
        json(&self.0)
    }

    pub(crate) fn has(&self, field: &str) -> bool {
        !self.0[field].is_null()
    }

    pub(crate) fn get(&self, field: &str) -> &Value {
        &self.0[field]
    }

    /// The first of `fields` that it sets to more than null, false or nothing.
    pub(crate) fn first_on<'a>(&self, fields: &[&'a str]) -> Option<&'a str> {
        fields.iter().copied().find(|field| !Off::Empty.is(&self.0[field]))
    }

    /// Reads the sampling parameters that all APIs share. It refuses any other setting that is not among the route's
    /// `own`.
    pub(crate) fn params(&self, own: &[&str]) -> Result<SamplingParams, Error> {
        let others = unsupported::ANYWHERE.iter().chain(unsupported::IN_A_REQUEST).filter(|it| !own.contains(&it.0));
        if let Some(field) = unsupported::first_on(&self.0, others) {
            return Err(Error::unsupported(field));
        }
        let params: SamplingParams = self.parse()?;
        params.check_lengths_agree().map(|()| params)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn depth_and_items_are_counted_outside_strings_and_without_numbers() {
        let limits = BodyLimits { depth: 3, items: 2, ..BodyLimits::default() };
        let refusal = |json: &str| Body::from_bytes(json.as_bytes(), limits).err().map(|error| error.to_string());
        for fine in [r#"{"a": [[1, 2, -3, 4], [ ]], "b": "[[[[,\",,\\"}"#, r#"{"a": {"b": ["x", null]}}"#] {
            assert_eq!(refusal(fine), None);
        }
        assert!(refusal(r#"{"a": [[[]]]}"#).unwrap().contains("--max-json-depth"));
        for long in [r#"{"a": 1, "b": 2, "c": 3}"#, r#"{"a": ["x", [], true]}"#] {
            assert!(refusal(long).unwrap().contains("--max-list-length"));
        }
    }
}
