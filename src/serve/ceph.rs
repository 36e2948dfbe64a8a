//! Images whose cluster did not answer when they were opened.

use std::io;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use super::Server;
use crate::config::{ErrorKind, Key, Storage};

const RETRY_INTERVAL: Duration = Duration::from_secs(5);

/// Tries them again on a thread of its own, for as long as there are any.
pub fn retry_silent_images(server: &Arc<Server>) {
    if silent_images(server).is_empty() {
        return;
    }
    let server = server.clone();
    thread::spawn(move || {
        loop {
            thread::sleep(RETRY_INTERVAL);
            let names = silent_images(&server);
            if names.is_empty() {
                return;
            }
            // The server logs each failure.
            for name in names.iter().filter(|name| server.rescan(name).is_ok()) {
                tracing::info!("disk {name:?} is online");
            }
        }
    });
}

fn silent_images(server: &Server) -> Vec<String> {
    let current = server.current();
    let silent = current.model.disks().filter(|disk| {
        let error = current.offline.get(&Key::Disk(disk.name.clone()));
        matches!(disk.storage, Storage::Rbd(_))
            && error.is_some_and(|error| error.kind == ErrorKind::System(io::ErrorKind::TimedOut))
    });
    silent.map(|disk| disk.name.clone()).collect()
}
