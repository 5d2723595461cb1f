//! KServe's Open Inference Protocol over HTTP, with Triton's extensions.

mod describe;
mod encoders;
mod error;
mod generate;
mod generators;
mod infer;
mod prompt;
mod repository;
mod routes;
mod signature;
mod tensor;

pub(crate) use self::error::ErrorBody;
pub(crate) use self::repository::Catalog;
pub use self::repository::Repository;
pub(crate) use self::routes::{guarded_routes, open_routes};
