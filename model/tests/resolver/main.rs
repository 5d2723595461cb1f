//! Which saved values reach which weight. The configs and the tensors' names are those that transformers saved for the
//! integration tests, which also hold the whole forward pass against its answers.

mod adapters;
mod checkpoints;
mod files;
