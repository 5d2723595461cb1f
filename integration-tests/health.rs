//! `penstock health`.
