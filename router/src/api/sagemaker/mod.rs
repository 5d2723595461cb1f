//! SageMaker's contract with a container, for endpoints and for batch transforms.

pub(super) mod advice;
mod deployment;
mod header;
mod invocation;
mod job;
mod keys;
mod media;
mod parameters;
mod pipeline;
mod records;
mod reply;
mod request;
mod routes;
mod table;
mod trial;
mod window;
mod writer;

pub use self::deployment::SageMaker;
pub use self::job::{BatchJob, Strategy};
pub use self::parameters::Parameters;
pub use self::pipeline::Pipeline;
pub(crate) use self::routes::guarded_routes;
