//! The life of one model of the server: it is loaded, supervised, unloaded when it is idle, and tried again if it fails.

use std::future::pending;
use std::sync::Arc;
use std::time::{Duration, Instant};

use penstock_protocol::LoadError;
use penstock_router::registry::{ServedModel, Status};
use penstock_router::service::Service;
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::{error, info, warn};

use super::common::Common;
use super::needs::lendable;
use crate::cli::models::ModelSettings;
use crate::load::{Loaded, Plan};
use crate::machine::cores;
use crate::supervisor::Supervisor;

/// A model that has failed is checked again after a pause, which doubles with each failure in a row.
const FIRST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
const NO_ROOM: &str = "there is no room to load the model while the others are busy";

/// How far a model has come, which decides whether the server starts and whether it goes on.
#[derive(Clone)]
pub enum Outcome {
    Starting,
    /// It is loaded, or will be for a request.
    Available,
    Failed(LoadError),
}

pub struct Keeper {
    /// Its place among the server's models.
    pub place: usize,
    pub settings: ModelSettings,
    /// Whether its size was known when the memory was divided.
    pub was_counted: bool,
    pub served: Arc<ServedModel>,
    pub common: Arc<Common>,
    pub outcomes: watch::Sender<Vec<Outcome>>,
    pub supervisor: Option<Supervisor>,
}

impl Keeper {
    /// Keeps the model until the server `stops`, and then ends its shards. `plan` has been fitted to its share.
    pub async fn run(mut self, plan: Result<Plan, LoadError>, stops: impl Future) {
        tokio::select! {
            () = self.keep(plan) => {}
            _ = stops => {}
        }
        self.end_shards().await;
    }

    async fn keep(&mut self, mut plan: Result<Plan, LoadError>) {
        let mut pause = FIRST_PAUSE;
        loop {
            let began = Instant::now();
            let ended = match plan {
                Ok(plan) => self.serve(plan).await,
                Err(error) => Err(error),
            };
            if let Err(error) = ended {
                pause = if began.elapsed() > LONGEST_PAUSE { FIRST_PAUSE } else { pause };
                self.fail(error, pause).await;
                sleep(pause).await;
                pause = LONGEST_PAUSE.min(2 * pause);
            }
            plan = self.check_again().await;
        }
    }

    async fn check_again(&self) -> Result<Plan, LoadError> {
        let plan = self.common.check(&self.settings).await?;
        self.served.note_task(plan.task.clone());
        self.common.fit(self.place, &self.settings, plan).map_err(|error| match self.was_counted {
            true => error,
            false => LoadError::new(
                format!("the memory was divided without it, so the server must be restarted: {}", error.cause),
                "Start the server again, now that the model's files can be read.",
            ),
        })
    }

    /// Serves the model until it fails, or until its files are found to have changed while it was not loaded.
    async fn serve(&mut self, plan: Plan) -> Result<(), LoadError> {
        let (common, flags) = (self.common.clone(), &self.settings.served);
        let (on_gpu, lendable) = (plan.on_gpu(), lendable(&plan));
        let owner = common.owner(on_gpu);
        let (mut is_wanted, unload_after) = (!flags.load_on_demand, flags.unload_after.limit());
        // The limits of a model on GPUs are known only once its shards have measured their memory.
        let mut is_loaded = is_wanted || on_gpu;
        let service = self.start(plan, is_loaded).await?;
        let engine = service.engine().clone();
        if common.is_shared && !on_gpu {
            engine.share_cores(common.cores.clone(), cores::threads(&self.settings.engine.compute));
        }
        self.served.publish(service, if is_loaded { Status::Loaded } else { Status::Unloaded });
        self.outcomes.send_modify(|outcomes| outcomes[self.place] = Outcome::Available);
        loop {
            let supervisor = self.supervisor.as_mut().expect("the model has been started");
            if !is_loaded {
                engine.activity.busy().await;
                if let Some(file) = supervisor.changed_file() {
                    info!("{} has changed, so the model is checked again", file.display());
                    self.served
                        .withdraw(Status::Loading, "has changed on disk, and is being checked; send the request again");
                    return Ok(());
                }
                self.served.note(Status::Loading);
                if !common.admit(self.place, on_gpu).await {
                    warn!("{NO_ROOM}");
                    self.served.turn_away(&format!("{NO_ROOM}; send the request again"));
                    // Their clients need a moment to let go of the engine.
                    sleep(Duration::from_millis(100)).await;
                    continue;
                }
                supervisor.start().await?;
                self.served.note(Status::Loaded);
                is_wanted = true;
            }
            owner.note_loaded(self.place, engine.clone(), lendable);
            let expiry = async {
                match unload_after {
                    Some(time) => (sleep(time).await, engine.activity.idle_for(time).await).1,
                    None => pending().await,
                }
            };
            let why = tokio::select! {
                error = supervisor.run() => return Err(error),
                () = async {}, if !is_wanted => "no request needs it yet",
                () = expiry => "it is idle (--unload-after)",
                () = owner.eviction(self.place) => "another model needs its room",
            };
            self.served.note(Status::Unloaded);
            self.end_shards().await;
            info!("unloaded, since {why}");
            is_loaded = false;
        }
    }

    async fn start(&mut self, plan: Plan, loads: bool) -> Result<Service, LoadError> {
        // A shard on a GPU measures what is free, so no other may be loading meanwhile.
        let _turn = if plan.on_gpu() { Some(self.common.gpu_turn.lock().await) } else { None };
        if loads && !self.common.admit(self.place, plan.on_gpu()).await {
            return Err(LoadError::new(NO_ROOM, "Give the server more memory."));
        }
        let Loaded { mut service, supervisor, .. } = plan.load(self.served.label(), loads).await?;
        self.supervisor = Some(supervisor);
        service.rename(&self.served.names);
        self.common.configure(&mut service)?;
        Ok(service)
    }

    async fn fail(&mut self, error: LoadError, pause: Duration) {
        let mut was_last = false;
        self.outcomes.send_modify(|outcomes| {
            outcomes[self.place] = Outcome::Failed(error.clone());
            was_last = outcomes.iter().all(|outcome| matches!(outcome, Outcome::Failed(_)));
        });
        if self.common.is_shared {
            error!("{error}");
        }
        // After the last, the server stops and tells the requests why.
        if !was_last {
            warn!("the other models go on, and this one is tried again in {pause:?}");
            self.served.withdraw(Status::Failed, &format!("has failed: {}", error.cause));
        }
        self.end_shards().await;
    }

    async fn end_shards(&mut self) {
        if let Some(supervisor) = &mut self.supervisor {
            supervisor.stop().await;
        }
        self.common.release(self.place);
    }
}
