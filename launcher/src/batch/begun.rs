//! An output goes on with the defaults that it was begun with, whatever those of this release are.

use penstock_protocol::LoadError;

use super::identity::Identity;
use crate::checked::{Checked, Need};
use crate::device;
use crate::flags::{EngineFlags, GenerationConfig};

/// Fills in the flags that are not given. It blocks.
pub fn restore_defaults(engine: &mut EngineFlags, begun: &Identity) -> Result<(), LoadError> {
    if begun.is_format_1() {
        engine.model.generation_config = GenerationConfig::AsInBatchFormat1;
    }
    let is_open = engine.model.precision().is_none() && engine.model.quantization()?.is_none();
    if let Some(dtype) = begun.dtype().filter(|_| is_open) {
        // Naming the type that is the default anyway would change a model whose weights were saved in several.
        let (machine, _) = device::choose(&engine.compute)?;
        if Checked::read(&engine.model, &engine.limits, Need::Headers, machine)?.model.held_as() != dtype {
            engine.model.hold_as(&dtype);
        }
    }
    Ok(())
}
