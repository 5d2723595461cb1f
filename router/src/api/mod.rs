//! The HTTP APIs. Each only translates between its own shapes and the service's. `routes.rs` lists every route.

mod anthropic;
mod billing;
mod either_tokenize;
mod errors;
mod images;
pub mod kserve;
pub mod openai;
mod openapi;
mod pooling;
mod routes;
mod routing;
pub mod sagemaker;
mod server;
mod signature;
mod tgi;
mod tokenize;

pub use self::routes::{Platforms, routes};
