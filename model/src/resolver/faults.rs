//! All that is wrong with a checkpoint's tensors, in a few lines.

use penstock_protocol::LoadError;

use crate::checkpoint::{BundleFault, StoredTensor, saved_empty};

/// So many errors of one kind are spelled out. A wrong config gives one for each layer, and they all say the same.
const SHOWN: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Missing,
    Empty,
    Misshapen,
    Mistyped,
    /// An adapter's tensor that nothing takes.
    Stray,
}

pub(super) struct Faults {
    file: &'static str,
    /// The source of the expected shapes, as errors name it.
    authority: &'static str,
    remedy: &'static str,
    found: Vec<(Kind, String)>,
}

impl Faults {
    pub(super) fn new(file: &'static str, authority: &'static str, remedy: &'static str) -> Self {
        Self { file, authority, remedy, found: Vec::new() }
    }

    pub(super) fn add(&mut self, kind: Kind, name: &str, fault: &str) {
        let fault = (kind, format!("in {}, `{name:.200}` {fault}", self.file));
        // One stacked tensor is checked for each of its experts.
        if !self.found.iter().rev().take(4).any(|known| *known == fault) {
            self.found.push(fault);
        }
    }

    pub(super) fn add_of_bundle(&mut self, fault: BundleFault) {
        match fault {
            BundleFault::Missing(name) => self.add(Kind::Missing, &name, "is missing"),
            BundleFault::Misfit(name, fault) => self.add(Kind::Misshapen, &name, &fault),
        }
    }

    /// Whether the tensor called `name` has the `shape` and a type that can be served.
    pub(super) fn check(&mut self, name: &str, stored: &StoredTensor, shape: &[usize]) -> bool {
        match &stored.dtype {
            _ if stored.shape.contains(&0) => self.add(Kind::Empty, name, "is saved empty, with no values"),
            Err(dtype) => self.add(Kind::Mistyped, name, &format!("is of the type {dtype}")),
            Ok(_) if stored.shape != shape => {
                let found = format!("{:?}", stored.shape);
                self.add(Kind::Misshapen, name, &format!("is {found:.80} where {} implies {shape:?}", self.authority));
            }
            Ok(_) => return true,
        }
        false
    }

    pub(super) fn into_errors(self) -> Vec<LoadError> {
        let of_kind = |kind: Kind| {
            let faults: Vec<&str> = self.found.iter().filter(|it| it.0 == kind).map(|it| it.1.as_str()).collect();
            let more = (faults.len() > SHOWN).then(|| format!(", and so are {} more", faults.len() - SHOWN));
            let cause = faults[..faults.len().min(SHOWN)].join("\n") + &more.unwrap_or_default();
            let unquantized =
                "Save the model in float32, bfloat16 or float16, or with the `quantization_config` of its format.";
            (!faults.is_empty()).then(|| match kind {
                Kind::Empty => saved_empty(cause),
                Kind::Mistyped => LoadError::new(cause, unquantized),
                _ => LoadError::new(cause, self.remedy),
            })
        };
        [Kind::Missing, Kind::Empty, Kind::Misshapen, Kind::Mistyped, Kind::Stray]
            .into_iter()
            .filter_map(of_kind)
            .collect()
    }
}
