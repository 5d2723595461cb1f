//! A PEFT LoRA adapter, merged into each weight as that is read, unless the weight stays quantized or
//! requests choose the adapter.

mod differences;
mod lora;
mod merge;
mod open;
mod patches;
mod saved;
mod settings;
mod ties;
mod unmerged;

pub(crate) use self::differences::Differences;
pub(super) use self::merge::Patch;
pub(crate) use self::open::Adapter;
pub(super) use self::patches::Patches;
pub(crate) use self::unmerged::Factors;
