//! `longbus serve`, from outside.

mod errors;
mod exports;
mod monitor;
mod network;
mod process;
mod rdma;
mod upgrade;

use crate::harness::{Folder, Server};

impl Folder {
    /// Starts `serve` with the words of `line`, on a free port unless they name one.
    fn spawn(&self, line: &str) -> Server {
        Server::spawn(self, &on_any_port(line))
    }

    /// The same, and waits until it is ready.
    #[track_caller]
    fn serve(&self, line: &str) -> Server {
        Server::start(self, &on_any_port(line))
    }
}

fn on_any_port(line: &str) -> String {
    let listen = if line.contains("--listen") { "" } else { "--listen tcp://127.0.0.1:0" };
    format!("{line} {listen}")
}
