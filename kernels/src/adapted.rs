//! A back end's matrix, with the LoRAs that are computed beside it: one for all rows, or each row's own (multi-LoRA).

use std::ops::{Deref, Range};
use std::sync::{Arc, RwLock, RwLockReadGuard};

use crate::revision::Revision;

/// It dereferences to its base, which matrices with other LoRAs may share, as a tied embedding and head do.
pub struct Adapted<M, L> {
    base: Arc<M>,
    loras: Loras<L>,
}

enum Loras<L> {
    None,
    Fixed(Arc<L>),
    /// Each row has the LoRA that its adapter holds for this site.
    ByRow(RowAdapters<L>, usize),
}

/// The LoRAs of one fine-tune. A *site* is the number of one of a model's matrices.
pub struct Adapter<L>(Vec<Option<Arc<L>>>);

impl<L> Default for Adapter<L> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<L> Adapter<L> {
    pub fn insert(&mut self, site: usize, lora: L) {
        self.0.resize(self.0.len().max(site + 1), None);
        self.0[site] = Some(Arc::new(lora));
    }

    fn at(&self, site: usize) -> Option<&Arc<L>> {
        self.0.get(site)?.as_ref()
    }
}

/// The adapter of each row, for the operations that follow. A model's matrices all share one.
pub struct RowAdapters<L>(Arc<RwLock<Assignment<L>>>);

struct Assignment<L> {
    /// Each adapter that has any row, once.
    adapters: Vec<Arc<Adapter<L>>>,
    /// Each row's place among those.
    rows: Vec<Option<usize>>,
    revision: Revision,
}

impl<L> Default for RowAdapters<L> {
    fn default() -> Self {
        let assignment = Assignment { adapters: Vec::new(), rows: Vec::new(), revision: Revision::default() };
        Self(Arc::new(RwLock::new(assignment)))
    }
}

impl<L> RowAdapters<L> {
    /// Unless no row has an adapter, the following operations must have exactly these `rows`.
    pub fn assign<'a>(&self, rows: impl IntoIterator<Item = Option<&'a Arc<Adapter<L>>>>)
    where
        L: 'a,
    {
        let Assignment { adapters, rows: places, revision } = &mut *self.0.write().expect("assigning does not panic");
        adapters.clear();
        places.clear();
        *revision = Revision::next();
        let mut place_of = |adapter: &Arc<Adapter<L>>| {
            adapters.iter().rposition(|known| Arc::ptr_eq(known, adapter)).unwrap_or_else(|| {
                adapters.push(adapter.clone());
                adapters.len() - 1
            })
        };
        places.extend(rows.into_iter().map(|adapter| adapter.map(&mut place_of)));
    }
}

/// The LoRAs that the rows' adapters have for one matrix.
pub(crate) struct Chosen<'a, L> {
    assignment: RwLockReadGuard<'a, Assignment<L>>,
    site: usize,
}

impl<L> Chosen<'_, L> {
    /// One for each adapter.
    pub(crate) fn loras(&self) -> impl ExactSizeIterator<Item = Option<&L>> + Clone {
        self.assignment.adapters.iter().map(|adapter| adapter.at(self.site).map(Arc::as_ref))
    }

    /// Each row's place among the [`Chosen::loras`].
    pub(crate) fn rows(&self) -> &[Option<usize>] {
        &self.assignment.rows
    }

    /// The rows of the adapter in this place.
    pub(crate) fn rows_of(&self, adapter: usize) -> Vec<usize> {
        (0..self.rows().len()).filter(|&row| self.rows()[row] == Some(adapter)).collect()
    }

    pub(crate) fn revision(&self) -> Revision {
        self.assignment.revision
    }

    fn of_row(&self, row: usize) -> Option<&Arc<L>> {
        self.assignment.adapters[self.assignment.rows[row]?].at(self.site)
    }
}

impl<M, L> Adapted<M, L> {
    pub(crate) fn with_lora(&self, lora: L) -> Self {
        Self { base: self.base.clone(), loras: Loras::Fixed(Arc::new(lora)) }
    }

    pub(crate) fn with_row_adapters(&self, rows: &RowAdapters<L>, site: usize) -> Self {
        assert!(matches!(self.loras, Loras::None), "adaptable: the matrix has a LoRA already");
        Self { base: self.base.clone(), loras: Loras::ByRow(RowAdapters(rows.0.clone()), site) }
    }

    /// The LoRA of all its rows.
    pub(crate) fn fixed(&self) -> Option<&L> {
        if let Loras::Fixed(lora) = &self.loras { Some(lora) } else { None }
    }

    /// It is `None` unless some row has an adapter.
    pub(crate) fn chosen(&self) -> Option<Chosen<'_, L>> {
        let Loras::ByRow(rows, site) = &self.loras else { return None };
        let assignment = rows.0.read().expect("assigning does not panic");
        (!assignment.adapters.is_empty()).then_some(Chosen { assignment, site: *site })
    }

    /// Whether any row has a LoRA.
    pub(crate) fn has_lora(&self) -> bool {
        self.fixed().is_some() || self.chosen().is_some_and(|chosen| chosen.loras().any(|lora| lora.is_some()))
    }

    /// Checks that the adapters were assigned for an operation on so many `rows`.
    pub(crate) fn check_rows(&self, rows: usize) {
        assert!(self.chosen().is_none_or(|it| it.rows().len() == rows), "the adapters were assigned to other rows");
    }

    pub(crate) fn lora_of(&self, row: usize) -> Option<Arc<L>> {
        match &self.loras {
            Loras::Fixed(lora) => Some(lora.clone()),
            _ => self.chosen()?.of_row(row).cloned(),
        }
    }

    /// Calls `each` for every run of the `places` that has one LoRA, in order. `row_of` gives a place's row.
    pub(crate) fn for_each_run(
        &self,
        places: Range<usize>,
        row_of: impl Fn(usize) -> usize,
        mut each: impl FnMut(Range<usize>, &Arc<L>),
    ) {
        if let Loras::Fixed(lora) = &self.loras {
            return each(places, lora);
        }
        let (Some(chosen), mut first) = (self.chosen(), places.start) else { return };
        while first < places.end {
            let adapter = chosen.rows()[row_of(first)];
            let end = (first..places.end).find(|&place| chosen.rows()[row_of(place)] != adapter).unwrap_or(places.end);
            chosen.of_row(row_of(first)).into_iter().for_each(|lora| each(first..end, lora));
            first = end;
        }
    }
}

impl<M, L> From<M> for Adapted<M, L> {
    fn from(base: M) -> Self {
        Self { base: Arc::new(base), loras: Loras::None }
    }
}

impl<M, L> Deref for Adapted<M, L> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.base
    }
}
