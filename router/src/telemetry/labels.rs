//! The labels that say which model a metric is of. The recorder adds them, so no metric can forget them.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::sync::Arc;

use metrics::{Counter, Gauge, Histogram, Key, KeyName, Label, Metadata, Recorder, SharedString, Unit};
use metrics_exporter_prometheus::PrometheusRecorder;

use super::vllm::PREFIX;

const MODEL: &str = "model";

thread_local! {
    static CURRENT: RefCell<Option<ModelLabel>> = const { RefCell::new(None) };
}

/// A model's first name.
#[derive(Clone, Default)]
pub struct ModelLabel(Arc<str>);

/// It belongs to its thread, so it cannot be held across an `await` in a task.
pub struct Entered {
    outer: Option<ModelLabel>,
    thread: PhantomData<*const ()>,
}

impl ModelLabel {
    pub fn new(name: &str) -> Self {
        Self(name.into())
    }

    pub fn name(&self) -> &str {
        &self.0
    }

    /// The metrics that this thread looks up are this model's, until the result is dropped.
    #[must_use]
    pub fn enter(&self) -> Entered {
        Entered { outer: CURRENT.replace(Some(self.clone())), thread: PhantomData }
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        CURRENT.set(self.outer.take());
    }
}

/// Gives vLLM's metrics the labels that its dashboards select by, and each of several models' metrics a `model`.
pub(super) struct Labelled {
    pub(super) recorder: PrometheusRecorder,
    /// The model of a server that has just one. Its other metrics have TGI's form, which has no such label.
    pub(super) only: Option<ModelLabel>,
}

impl Labelled {
    fn register<T>(&self, key: &Key, register: impl FnOnce(&Key) -> T) -> T {
        let mut labels = Vec::new();
        if let Some(ModelLabel(name)) = self.only.clone().or_else(|| CURRENT.with_borrow(Clone::clone)) {
            if key.name().starts_with(PREFIX) {
                labels.extend([Label::new("engine", "0"), Label::new("model_name", name.clone())]);
            }
            labels.extend(self.only.is_none().then(|| Label::new(MODEL, name)));
        }
        if labels.is_empty() { register(key) } else { register(&key.with_extra_labels(labels)) }
    }
}

impl Recorder for Labelled {
    fn describe_counter(&self, name: KeyName, unit: Option<Unit>, description: SharedString) {
        self.recorder.describe_counter(name, unit, description);
    }

    fn describe_gauge(&self, name: KeyName, unit: Option<Unit>, description: SharedString) {
        self.recorder.describe_gauge(name, unit, description);
    }

    fn describe_histogram(&self, name: KeyName, unit: Option<Unit>, description: SharedString) {
        self.recorder.describe_histogram(name, unit, description);
    }

    fn register_counter(&self, key: &Key, metadata: &Metadata) -> Counter {
        self.register(key, |key| self.recorder.register_counter(key, metadata))
    }

    fn register_gauge(&self, key: &Key, metadata: &Metadata) -> Gauge {
        self.register(key, |key| self.recorder.register_gauge(key, metadata))
    }

    fn register_histogram(&self, key: &Key, metadata: &Metadata) -> Histogram {
        self.register(key, |key| self.recorder.register_histogram(key, metadata))
    }
}
