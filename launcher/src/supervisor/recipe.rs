//! What it takes to start the same shards again.

use std::iter::repeat;

use penstock_hub::{Archive, Unpacked};
use penstock_protocol::{Extras, FreeMemory, GpuSetup, LoadError, PoolSize, Ready, Setup};

use super::Shards;
use super::files::Stamps;
use crate::limits::Machine;
use crate::system_error;

#[derive(Clone)]
pub struct Recipe {
    machine: Machine,
    json_logs: bool,
    /// One for each shard, without its peers.
    setups: Vec<Setup>,
    extras: Extras,
    gpu: Option<(GpuSetup, PoolSize)>,
    stamps: Stamps,
    archives: Vec<Archive>,
}

impl Recipe {
    pub fn new(machine: Machine, json_logs: bool, setups: Vec<Setup>, extras: Extras, unpacked: &[Unpacked]) -> Self {
        let archives: Vec<Archive> = unpacked.iter().map(Unpacked::archive).collect();
        let stamps = Stamps::of(setups.iter().map(|setup| &setup.folders).chain(&extras.draft), &archives);
        Self { machine, json_logs, setups, extras, gpu: None, stamps, archives }
    }

    /// The same, with its archives unpacked again. They must last until the shards have loaded.
    pub(super) async fn with_files(&self) -> Result<(Self, Vec<Unpacked>), LoadError> {
        let mut recipe = self.clone();
        let unpacking = tokio::task::spawn_blocking(|| {
            let unpacked: Vec<Unpacked> =
                recipe.archives.iter().map(Archive::unpack_again).collect::<Result<_, _>>()?;
            for folders in recipe.setups.iter_mut().map(|setup| &mut setup.folders).chain(&mut recipe.extras.draft) {
                unpacked.iter().for_each(|files| files.redirect(folders));
            }
            Ok((recipe, unpacked))
        });
        unpacking.await.map_err(std::io::Error::other).map_err(system_error("unpack the model again"))?
    }

    pub fn spawn(&self) -> Result<Shards, LoadError> {
        Shards::spawn(self.machine, self.json_logs)
    }

    /// Readies shards on the CPU, or on GPUs for the second time.
    pub async fn load(&self, shards: &mut Shards) -> Result<Ready, LoadError> {
        let ready = match self.gpu {
            None => shards.ask(self.setups_for(shards)).await?.remove(0),
            Some((gpu, pool)) => {
                self.warm_up(shards, gpu).await?;
                take_pool(shards, pool).await?
            }
        };
        self.check_unwritten().map(|()| ready)
    }

    /// Readies shards on GPUs for the first time. `size` makes the pool fit the room that they report.
    pub async fn load_on_gpus(
        &mut self,
        shards: &mut Shards,
        gpu: GpuSetup,
        size: impl FnOnce(&[FreeMemory]) -> Result<PoolSize, LoadError>,
    ) -> Result<Ready, LoadError> {
        let pool = size(&self.warm_up(shards, gpu).await?)?;
        self.check_unwritten()?;
        self.gpu = Some((gpu, pool));
        take_pool(shards, pool).await
    }

    /// Open streams must not go on with other weights.
    pub(super) fn check_files(&self) -> Result<(), LoadError> {
        self.stamps.first_change().map_or(Ok(()), |file| {
            Err(LoadError::new(
                format!("the shards cannot be restarted, since {} has changed since they loaded it", file.display()),
                "Start the server again. Save a new checkpoint in a folder of its own.",
            ))
        })
    }

    /// Shards that read a file while it was saved again hold some of each save.
    fn check_unwritten(&self) -> Result<(), LoadError> {
        self.stamps.first_write().map_or(Ok(()), |file| {
            let cause = format!("{} has changed while the shards loaded it", file.display());
            Err(LoadError::new(cause, "Start the server again once the model is saved."))
        })
    }

    async fn warm_up(&self, shards: &mut Shards, gpu: GpuSetup) -> Result<Vec<FreeMemory>, LoadError> {
        shards.ask(self.setups_for(shards).into_iter().map(|(setup, extras)| (setup, extras, gpu))).await
    }

    fn setups_for(&self, shards: &Shards) -> Vec<(Setup, Extras)> {
        let placed = self.setups.iter().zip(shards.peers.clone());
        placed.map(|(setup, peers)| (Setup { peers, ..setup.clone() }, self.extras.clone())).collect()
    }
}

async fn take_pool(shards: &mut Shards, pool: PoolSize) -> Result<Ready, LoadError> {
    Ok(shards.ask(repeat(pool)).await?.remove(0))
}
