//! What it takes to start the same shards again.

use std::iter::repeat;
use std::path::PathBuf;

use penstock_hub::{Archive, Unpacked};
use penstock_model::Machine;
use penstock_protocol::{CacheSize, FreeMemory, FromShard, LoadError, Setup, ToShard};

use super::files::Stamps;
use super::shards::Shards;
use crate::error::system_error;

#[derive(Clone)]
pub struct LaunchConfig {
    machine: Machine,
    json_logs: bool,
    /// One for each shard, without its peers.
    setups: Vec<Setup>,
    /// The size of the cache on GPUs, once it has been measured. Restarted shards must get the same.
    gpu_cache: Option<CacheSize>,
    stamps: Stamps,
}

impl LaunchConfig {
    pub fn new(machine: Machine, json_logs: bool, setups: Vec<Setup>, archives: Vec<Archive>) -> Self {
        let stamps = Stamps::of(&setups[0], archives);
        Self { machine, json_logs, setups, gpu_cache: None, stamps }
    }

    /// A copy whose archives are unpacked again. The unpacked files must last until the shards have loaded.
    pub(super) async fn with_files(&self) -> Result<(Self, Vec<Unpacked>), LoadError> {
        let mut launch = self.clone();
        let unpacking = tokio::task::spawn_blocking(|| {
            let unpacked: Vec<Unpacked> =
                launch.stamps.archives.iter().map(Archive::unpack_again).collect::<Result<_, _>>()?;
            for folders in launch.setups.iter_mut().flat_map(|it| [&mut it.folders].into_iter().chain(&mut it.draft)) {
                unpacked.iter().for_each(|files| files.redirect(folders));
            }
            Ok((launch, unpacked))
        });
        unpacking.await.map_err(std::io::Error::other).map_err(system_error("unpack the model again"))?
    }

    pub fn spawn(&self) -> Result<Shards, LoadError> {
        Shards::spawn(self.machine, self.json_logs)
    }

    /// Loads the model into shards on the CPU, or into restarted shards on GPUs. Returns the name of their kernels.
    pub async fn load(&self, shards: &mut Shards) -> Result<String, LoadError> {
        let kernels = match self.gpu_cache {
            None => shards.ask(self.load_messages(shards), ready).await?.remove(0),
            Some(size) => {
                self.warm_up(shards).await?;
                allocate_cache(shards, size).await?
            }
        };
        self.check_unwritten().map(|()| kernels)
    }

    /// Loads the model into shards on GPUs for the first time. `size` sizes the cache from their free memory.
    pub async fn load_on_gpus(
        &mut self,
        shards: &mut Shards,
        size: impl FnOnce(&[FreeMemory]) -> Result<CacheSize, LoadError>,
    ) -> Result<String, LoadError> {
        let size = size(&self.warm_up(shards).await?)?;
        self.check_unwritten()?;
        self.gpu_cache = Some(size);
        allocate_cache(shards, size).await
    }

    pub(super) fn changed_file(&self) -> Option<PathBuf> {
        self.stamps.first_change()
    }

    /// Open streams must not go on with other weights.
    pub(super) fn check_files(&self) -> Result<(), LoadError> {
        self.changed_file().map_or(Ok(()), |file| {
            Err(LoadError::new(
                format!("the shards cannot be restarted, since {} has changed since they loaded it", file.display()),
                "Start the server again. Save a new checkpoint in a folder of its own.",
            ))
        })
    }

    /// Shards that read a file while it was being overwritten hold a mix of old and new weights.
    fn check_unwritten(&self) -> Result<(), LoadError> {
        self.stamps.first_write().map_or(Ok(()), |file| {
            let cause = format!("{} has changed while the shards loaded it", file.display());
            Err(LoadError::new(cause, "Start the server again once the model is saved."))
        })
    }

    async fn warm_up(&self, shards: &mut Shards) -> Result<Vec<FreeMemory>, LoadError> {
        let warmed_up = |answer| if let FromShard::WarmedUp(free) = answer { Some(free) } else { None };
        shards.ask(self.load_messages(shards), warmed_up).await
    }

    fn load_messages(&self, shards: &Shards) -> Vec<ToShard> {
        let placed = self.setups.iter().zip(shards.peers.clone());
        placed.map(|(setup, peers)| ToShard::Load(Box::new(Setup { peers, ..setup.clone() }))).collect()
    }
}

async fn allocate_cache(shards: &mut Shards, size: CacheSize) -> Result<String, LoadError> {
    Ok(shards.ask(repeat(ToShard::AllocateCache(size)), ready).await?.remove(0))
}

fn ready(answer: FromShard) -> Option<String> {
    if let FromShard::Ready { kernels } = answer { Some(kernels) } else { None }
}
