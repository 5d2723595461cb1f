//! Models that have only an encoder.
