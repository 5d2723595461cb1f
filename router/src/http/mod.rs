//! What all APIs share on the wire: bodies, access, server-sent events and statuses. It knows none of the APIs.

mod accept;
mod access;
mod body;
mod bytes;
mod errors;
pub mod listener;
mod metered;
mod named_events;
mod origins;
mod shape;
mod sse;
mod text_or;
mod timing;
mod upload;

pub(crate) use self::accept::accepted;
pub use self::access::Access;
pub(crate) use self::access::{Caller, KEY_HEADER, require_key, screen_browsers};
pub use self::body::Body;
pub(crate) use self::body::{check_shared, read_json};
pub use self::bytes::BodyLimits;
pub(crate) use self::bytes::Bytes;
pub(crate) use self::bytes::TakesImages;
pub(crate) use self::errors::{error_response, no_route};
pub(crate) use self::metered::metered;
pub(crate) use self::named_events::{EventEncoder, Events, encode_reply};
pub use self::origins::{AllowedHost, AllowedOrigin, Browsers};
pub(crate) use self::sse::{Answered, event, event_stream, generation_stream};
pub(crate) use self::text_or::TextOr;
pub(crate) use self::timing::{Timing, pooling_headers};
pub(crate) use self::upload::{Room, Upload};
