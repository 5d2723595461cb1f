//! How a decoder's forward pass gets the rows of images.

use penstock_kernels::{Backend, Result};
use penstock_model::Model;
use penstock_protocol::{PlacedImage, Step, VisionSetup};

use super::Forward;
use super::images::Images;
use super::rows::Rows;

impl<B: Backend> Forward<B> {
    pub(crate) fn load_tower(&mut self, backend: &B, model: &Model, setup: VisionSetup) -> Result<()> {
        self.buffers.images = Some(Box::new(Images::new(backend, model, setup, self.size.step_tokens)?));
        Ok(())
    }

    /// Makes the back end take the memory that the largest image needs.
    pub(crate) fn warm_up_tower(&mut self, backend: &B) -> Result<()> {
        self.buffers.images.iter_mut().try_for_each(|images| images.tower.warm_up(backend))
    }

    /// Runs the vision tower as `step` says, and finds the rows that images fill among its `rows`. `sequences` has the
    /// images of each of its entries. Encoding waits for the device.
    pub(crate) fn prepare_images<'a>(
        &mut self,
        backend: &B,
        step: &Step,
        rows: &mut Rows,
        sequences: impl Iterator<Item = &'a [PlacedImage]>,
    ) -> Result<()> {
        let Some(images) = &mut self.buffers.images else { return Ok(()) };
        images.encode(backend, &step.evicted_images, &step.encodes)?;
        images.place(rows, sequences);
        Ok(())
    }
}
