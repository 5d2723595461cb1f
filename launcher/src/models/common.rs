//! What a server's models have in common: the memory, the cores, and the flags of the whole server.

use penstock_protocol::LoadError;
use penstock_router::engine::Cores;
use penstock_router::service::Service;
use tokio::sync::Mutex;

use super::lending;
use super::needs::needs;
use super::owner::Owner;
use crate::cli::flags::Runner;
use crate::cli::models::ModelSettings;
use crate::load::Plan;

/// The server's flags that each model's service follows.
pub struct ServiceFlags {
    pub runner: Option<Runner>,
    pub follows_vllm: bool,
    pub compute_type: Option<String>,
    pub input_key: Option<String>,
}

pub struct Common {
    pub flags: ServiceFlags,
    /// The host's memory that was free at the start. A model that is checked later is planned for the same.
    pub memory: usize,
    /// The only model of a server has the device to itself, and takes what it wants.
    pub is_shared: bool,
    pub cores: Cores,
    pub cpu: Owner,
    pub gpus: Owner,
    pub gpu_turn: Mutex<()>,
}

impl Common {
    pub fn owner(&self, on_gpu: bool) -> &Owner {
        if on_gpu { &self.gpus } else { &self.cpu }
    }

    pub async fn check(&self, settings: &ModelSettings) -> Result<Plan, LoadError> {
        Plan::read(settings.engine.clone(), Some(self.memory)).await
    }

    /// Shrinks the `plan` of the model at this `place` to its share of the memory.
    pub fn fit(&self, place: usize, settings: &ModelSettings, mut plan: Plan) -> Result<Plan, LoadError> {
        if self.is_shared {
            let needs = needs(&mut plan, settings);
            let share = self.owner(plan.on_gpu()).share(place, needs)?;
            if share < needs.wanted_share || plan.on_gpu() {
                plan.keep_to(share)?;
            }
        }
        Ok(plan)
    }

    /// Makes room to load the model at this `place`. Returns false if the others are too busy to give way.
    pub async fn admit(&self, place: usize, on_gpu: bool) -> bool {
        let has_room = self.owner(on_gpu).admit(place).await;
        lending::recall(self.owner(on_gpu)).await;
        has_room
    }

    pub fn configure(&self, service: &mut Service) -> Result<(), LoadError> {
        let ServiceFlags { runner, follows_vllm, compute_type, input_key } = &self.flags;
        service.follows_vllm = *follows_vllm;
        service.input_key.clone_from(input_key);
        compute_type.iter().for_each(|named| service.compute_type.clone_from(named));
        runner.map_or(Ok(()), |runner| runner.check(service.task()))
    }

    pub fn release(&self, place: usize) {
        [&self.cpu, &self.gpus].into_iter().for_each(|owner| owner.release(place));
    }
}
