//! One memory budget for all that requests make the router allocate (`--max-router-memory`).
//!
//! It has two parts, so that no request waits for memory that another waiting request has:
//!
//! - *Held* memory stays for as long as a client or the model takes: bodies, parsed requests, grammars and replies.
//!   Nobody waits for it. A request that finds no room is refused, which frees what it had.
//! - *Work* memory is needed only while a thread computes: to parse, tokenize, compile, decode or serialize. Requests
//!   wait their turn for it, and whoever has it waits for nothing else.
//!
//! Each request draws on both through its [`Account`].

mod account;
pub(crate) mod costs;
mod held;
mod parts;
mod unread;
mod work;

pub(crate) use self::account::{Account, Held, Scope};
pub use self::parts::Budget;
pub(crate) use self::unread::Sending;
pub(crate) use self::work::{Kind, Work};
