//! `penstock batch`.
