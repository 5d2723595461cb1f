//! The thread that starts every shard.
//!
//! A shard asks to be killed when its parent dies, and to the kernel the parent is the thread that started it. The
//! runtime's own threads will not do, since it retires one that has done blocking work and then been idle.

use std::io;
use std::sync::mpsc::{Sender, channel};

use parking_lot::Mutex;
use tokio::process::{Child, Command};
use tokio::runtime::Handle;

type Order = (Command, Handle, Sender<io::Result<Child>>);

static ORDERS: Mutex<Option<Sender<Order>>> = Mutex::new(None);

/// Starts a process from a thread that lasts as long as the program.
pub(super) fn spawn(command: Command) -> io::Result<Child> {
    let ((reply, child), mut orders) = (channel(), ORDERS.lock());
    let orders = match &mut *orders {
        Some(orders) => orders,
        none => none.insert(start()?),
    };
    _ = orders.send((command, Handle::current(), reply));
    child.recv().map_err(io::Error::other)?
}

fn start() -> io::Result<Sender<Order>> {
    let (sender, orders) = channel::<Order>();
    std::thread::Builder::new().name("shard-parent".into()).spawn(move || {
        for (mut command, runtime, reply) in orders {
            let _entered = runtime.enter();
            _ = reply.send(command.spawn());
        }
    })?;
    Ok(sender)
}
