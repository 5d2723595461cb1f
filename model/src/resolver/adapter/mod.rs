//! A PEFT LoRA adapter, merged into each weight as that is read.

mod merge;
mod open;
mod patches;
mod saved;
mod settings;
mod ties;

pub(super) use self::merge::Patch;
pub(crate) use self::open::Adapter;
pub(super) use self::patches::Patches;
