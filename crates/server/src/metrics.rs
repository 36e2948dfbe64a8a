//! Prometheus metrics over HTTP.

mod activity;
pub mod http;
mod prometheus;

use std::cell::RefCell;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result};

use crate::server::Server;
use crate::snapshot;

/// Opens the port for [`serve`].
pub fn bind(address: SocketAddr) -> Result<TcpListener> {
    let listener = TcpListener::bind(address)
        .with_context(|| format!("cannot serve metrics on {address}; choose another address"))?;
    listener.set_nonblocking(true)?;
    tracing::info!("metrics are at http://{}/metrics", listener.local_addr()?);
    Ok(listener)
}

/// Answers `GET /metrics` on a thread of its own.
pub fn serve(listener: Arc<TcpListener>, server: Arc<Server>) -> Result<()> {
    let serve = move || {
        let activity = RefCell::default();
        let page = || prometheus::Page(&snapshot::of(&server), &activity).to_string();
        http::run(&listener, || server.succession.enter(), page)
    };
    thread::Builder::new().name("longbus-metrics".into()).spawn(serve)?;
    Ok(())
}
