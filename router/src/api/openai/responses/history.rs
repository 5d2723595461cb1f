//! A request's conversation: what it names in the store, and what it sends.

use std::sync::Arc;

use serde_json::json;

use super::input::Item;
use super::reply::{Reply, place_of};
use super::store::{LONGEST_HISTORY, OwnStore, Stored, bytes_of};
use crate::api::images;
use crate::budget::Account;
use crate::error::{Error, require};
use crate::http::{Body, TextOr};

pub(super) struct History {
    /// The items of the previous response and of those before it.
    pub(super) earlier: Vec<Item>,
    /// The request's `input`, with each reference replaced by its item.
    pub(super) input: Vec<Item>,
    /// Both, as they would be stored.
    pub(super) record: Record,
}

/// What is stored with a response, once that is complete.
pub(super) struct Record {
    store: OwnStore,
    items: Vec<Arc<str>>,
    image_bytes: usize,
}

pub(super) fn not_stored(store: &OwnStore, id: &str) -> String {
    let why = match store.is_on() {
        true => "it was not stored with this key, or has been deleted or evicted (--response-store-bytes)",
        false => "no responses are stored here",
    };
    format!("names {:?}, which was not found: {why}", format!("{id:.100}"))
}

/// A few bytes can name a history with many images, so the request is charged for them before they are read.
pub(super) async fn make_room(body: &Body, store: &OwnStore) -> Result<(), Error> {
    let previous = body.get("previous_response_id").as_str().and_then(|id| store.get(id));
    if let Some((account, previous)) = Account::current().zip(previous) {
        account.hold(previous.image_bytes)?.keep();
        account.step_aside(previous.image_bytes).await;
    }
    Ok(())
}

impl History {
    /// `input` is that of `body`, parsed.
    pub(super) fn gather(
        previous: Option<&str>,
        input: Option<TextOr<Vec<Item>>>,
        body: &Body,
        store: &OwnStore,
    ) -> Result<Self, Error> {
        let find = |id| store.get(id).ok_or_else(|| Error::invalid("previous_response_id", not_stored(store, id)));
        let previous = previous.map(find).transpose()?;
        let (mut items, earlier_images) = previous.map(|it| (it.items.clone(), it.image_bytes)).unwrap_or_default();
        let parse = |json: &str| serde_json::from_str::<Item>(json).or(Err(Error::Incomplete));
        let earlier = items.iter().map(|json| parse(json)).collect::<Result<Vec<_>, _>>()?;
        let mut input = input.map_or_else(Vec::new, |input| input.into_list(Item::said));
        require("input", Some(earlier.len() + input.len()), 1.., "at least 1 item")?;
        let (sent, mut named_bytes) = (body.get("input"), 0);
        for (index, item) in input.iter_mut().enumerate() {
            if let Some(id) = item.reference() {
                let field = format!("input[{index}].id");
                let json = output_item(store, id).ok_or_else(|| Error::invalid(&field, not_stored(store, id)))?;
                named_bytes += bytes_of(&json);
                if named_bytes > LONGEST_HISTORY {
                    return Err(Error::invalid(field, format!("takes the items named past {LONGEST_HISTORY} bytes")));
                }
                *item = parse(&json)?;
                items.push(json);
            } else if store.is_on() && *body.get("store") != false {
                let said = || json!({"role": "user", "content": sent}).to_string();
                items.push(sent.get(index).map_or_else(said, ToString::to_string).into());
            }
        }
        let image_bytes = earlier_images + images::in_messages(sent);
        Ok(Self { earlier, input, record: Record { store: store.clone(), items, image_bytes } })
    }
}

fn output_item(store: &OwnStore, id: &str) -> Option<Arc<str>> {
    let (response, index) = place_of(id)?;
    let stored = store.get(&response)?;
    stored.items[stored.first_output..].get(index).cloned()
}

impl Record {
    /// Has only the output stored, since a summary takes the place of all that came before it.
    pub(super) fn forget_history(&mut self) {
        (self.items, self.image_bytes) = (Vec::new(), 0);
    }

    /// Returns whether the store took it.
    pub(super) fn keep(self, reply: &Reply) -> bool {
        let Self { store, mut items, image_bytes } = self;
        let first_output = items.len();
        items.extend(reply.output.iter().map(|item| json!(item).to_string().into()));
        let json = serde_json::to_string(reply).expect("replies are plain data with string keys");
        store.insert(&reply.id, Stored { reply: json.into_boxed_str().into(), items, first_output, image_bytes })
    }
}
