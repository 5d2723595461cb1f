//! The routes that belong to no API: health, information, metrics and the pages.

pub(super) mod health;
pub(super) mod pages;
pub(super) mod status;
