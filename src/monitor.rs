//! Seeing a running server: `status`, `top` and Prometheus metrics, all made from one [`Snapshot`].

pub mod client;
pub mod http;
mod prometheus;
pub mod reopen;
mod snapshot;
pub mod status;
pub mod top;

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result};

pub use self::snapshot::Snapshot;
use crate::serve::Server;

/// Opens the port for [`serve_metrics`].
pub fn bind_metrics(address: SocketAddr) -> Result<TcpListener> {
    let listener = TcpListener::bind(address)
        .with_context(|| format!("cannot serve metrics on {address}; choose another address"))?;
    listener.set_nonblocking(true)?;
    tracing::info!("metrics are at http://{}/metrics", listener.local_addr()?);
    Ok(listener)
}

/// Answers `GET /metrics` on a thread of its own.
pub fn serve_metrics(listener: Arc<TcpListener>, server: Arc<Server>) -> Result<()> {
    let serve = move || {
        let page = || prometheus::Page(&Snapshot::of(&server)).to_string();
        http::run(&listener, || server.succession.enter(), page)
    };
    thread::Builder::new().name("longbus-metrics".into()).spawn(serve)?;
    Ok(())
}
