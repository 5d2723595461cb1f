//! The server's models: all are checked, the memory is divided among them, and each is then kept by a task of its own.

mod common;
mod division;
mod keeper;
mod lending;
mod needs;
mod owner;

use std::sync::Arc;

use futures::future::join_all;
use penstock_protocol::LoadError;
use penstock_router::engine::Cores;
use penstock_router::registry::{Registry, ServedModel};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tracing::{Instrument, Span, error, error_span};

use self::common::Common;
pub use self::common::ServiceFlags;
use self::keeper::{Keeper, Outcome};
use self::needs::needs;
use self::owner::Owner;
use crate::cli::models::ModelSettings;
use crate::load::Plan;
use crate::machine::device;

/// Models whose files have been read, and none of whose weights have.
pub struct CheckedModels {
    models: Vec<(ModelSettings, Result<Plan, LoadError>, Span)>,
    memory: usize,
}

/// Dropping it ends the shards.
pub struct Models {
    pub registry: Registry,
    outcomes: watch::Receiver<Vec<Outcome>>,
    stops: watch::Sender<bool>,
    keepers: JoinSet<()>,
}

impl CheckedModels {
    /// Checks all the models at once. It fails only if each of them does. `memory` is `--models-memory`.
    pub async fn read(all: Vec<ModelSettings>, memory: Option<usize>) -> Result<Self, LoadError> {
        let (memory, count) = (device::available_memory().min(memory.unwrap_or(usize::MAX)), all.len());
        let check = |settings: ModelSettings| async move {
            // A span of a lower level would be left out of the warnings under `LOG_LEVEL=warn`.
            let span = if count > 1 { error_span!("model", name = %settings.names()[0]) } else { Span::none() };
            let plan = Plan::read(settings.engine.clone(), Some(memory)).instrument(span.clone()).await;
            (settings, plan, span)
        };
        let models = join_all(all.into_iter().map(check)).await;
        let errors = models.iter().map(|(_, plan, span)| plan.as_ref().err().map(|error| (error, span)));
        match errors.collect::<Option<Vec<_>>>().as_deref() {
            None => Ok(Self { models, memory }),
            Some([(only, _)]) => Err((*only).clone()),
            Some(errors) => {
                errors.iter().for_each(|(error, span)| span.in_scope(|| error!("{error}")));
                Err(LoadError::new(format!("none of the {count} models can be served"), "The reasons are above."))
            }
        }
    }

    /// Those that passed their check.
    pub fn plans(&self) -> impl Iterator<Item = &Plan> {
        self.models.iter().filter_map(|(_, plan, _)| plan.as_ref().ok())
    }

    /// Returns once each model is loaded, waits for its first request, or has failed. The models divide so
    /// many `threads`.
    pub async fn start(mut self, flags: ServiceFlags, threads: usize) -> Result<Models, LoadError> {
        let (cpu, gpus, count) = (self.owner(false), self.owner(true), self.models.len());
        let common = Common {
            cores: Cores::new(threads),
            flags,
            memory: self.memory,
            is_shared: count > 1,
            cpu,
            gpus,
            gpu_turn: Default::default(),
        };
        let (common, stops) = (Arc::new(common), watch::Sender::new(false));
        let lender = common.clone();
        tokio::spawn(async move { lending::run(&lender.cpu).await });
        let (reports, mut outcomes) = watch::channel(vec![Outcome::Starting; count]);
        let (mut all, mut keepers) = (Vec::new(), JoinSet::new());
        for (place, (settings, plan, span)) in self.models.into_iter().enumerate() {
            let (served, mut stops) = (ServedModel::named(settings.id(), settings.names()), stops.subscribe());
            all.push(served.clone());
            let was_counted = plan.as_ref().inspect(|plan| served.note_task(plan.task.clone())).is_ok();
            let plan = plan.and_then(|plan| span.in_scope(|| common.fit(place, &settings, plan)));
            let keeper = Keeper {
                place,
                settings,
                was_counted,
                served,
                common: common.clone(),
                outcomes: reports.clone(),
                supervisor: None,
            };
            keepers
                .spawn(keeper.run(plan, async move { stops.wait_for(|&stops| stops).await.is_ok() }).instrument(span));
        }
        tokio::select! {
            _ = outcomes.wait_for(|all| !all.iter().any(|outcome| matches!(outcome, Outcome::Starting))) => {}
            _ = keepers.join_next() => return Err(panicked()),
        }
        let failure = total_failure(&outcomes.borrow());
        failure.map_or_else(|| Ok(Models { registry: Registry::new(all), outcomes, stops, keepers }), Err)
    }

    fn owner(&mut self, on_gpu: bool) -> Owner {
        let count = self.models.len();
        let plans = self.models.iter_mut().filter_map(|(settings, plan, _)| Some((&*settings, plan.as_mut().ok()?)));
        let mut plans: Vec<_> = plans.filter(|(_, plan)| plan.on_gpu() == on_gpu).collect();
        let total = match on_gpu {
            false => self.memory,
            // The command line's fraction is for all the models together, unless each has one of its own.
            true => {
                let shared = plans.iter().filter(|(it, _)| !it.has_own_fraction).map(|(_, plan)| plan.machine.memory);
                shared.min().or(plans.iter().map(|(_, plan)| plan.gpu_bytes()).min()).unwrap_or(usize::MAX)
            }
        };
        Owner::new(total, count, plans.iter_mut().map(|(settings, plan)| needs(plan, settings)))
    }
}

impl Models {
    /// Waits until no model is left that could serve, and returns why.
    pub async fn failure(&mut self) -> LoadError {
        tokio::select! {
            Ok(all) = self.outcomes.wait_for(|all| total_failure(all).is_some()) => total_failure(&all).unwrap_or_else(panicked),
            _ = self.keepers.join_next() => panicked(),
        }
    }

    /// Returns once all the shards are gone.
    pub async fn stop(mut self) {
        self.stops.send_replace(true);
        while self.keepers.join_next().await.is_some() {}
    }
}

fn total_failure(outcomes: &[Outcome]) -> Option<LoadError> {
    let error = |outcome: &Outcome| if let Outcome::Failed(error) = outcome { Some(error.clone()) } else { None };
    match outcomes.iter().map(error).collect::<Option<Vec<_>>>()?.as_slice() {
        [only] => Some(only.clone()),
        all => Some(LoadError::new(format!("all {} models have failed", all.len()), "The reasons are above.")),
    }
}

fn panicked() -> LoadError {
    LoadError::new("the supervision of a model has stopped", "Its last log lines are above.")
}
