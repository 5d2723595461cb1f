//! Decodes images and resizes them as a model's processor does.
